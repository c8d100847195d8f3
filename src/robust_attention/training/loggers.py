"""Opens the loggers that a config asks for."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from lightning.pytorch.loggers import Logger

from robust_attention.runs.records import Record
from robust_attention.runs.titles import score_title
from robust_attention.training.config import LoggerConfig
from robust_attention.training.instantiate import build_logger
from robust_attention.training.run_logs import CsvLog, RunLog, TensorBoardLog


@dataclass(frozen=True)
class Loggers:
    """The run's own logger, and on rank 0 those that the config names by `_target_`."""

    own: RunLog
    others: Sequence[Logger] = ()

    @property
    def all(self) -> list[Logger]:
        """The user's come first, so that a callback finds theirs as `trainer.logger`."""
        return [*self.others, self.own]

    def log_metrics(self, metrics: dict[str, float], step: int) -> None:
        for logger in self.all:
            logger.log_metrics(metrics, step)

    def log_scores(self, records: Sequence[Record]) -> None:
        self.own.log_scores(records)
        scores = {f"{score_title(one)}/{name}": value for one in records for name, value in one["metrics"].items()}
        for logger in self.others:
            # MLflow refuses other characters in a name.
            named = {re.sub(r"[^\w ./-]", "", title): value for title, value in scores.items()}
            logger.log_metrics(named, records[0]["weights"].get("step", 0))


@contextmanager
def open_loggers(config: LoggerConfig, folder: Path, rank: int = 0) -> Iterator[Loggers]:
    if rank:
        yield Loggers(RunLog(folder))
        return
    others = [build_logger(key, options, folder) for key, options in config.others.items()]
    loggers, failed = Loggers(_own_logger(config, folder), others), True
    try:
        yield loggers
        failed = False
    finally:
        loggers.own.close(failed)
        for logger in others:
            logger.finalize("failed" if failed else "success")


def _own_logger(config: LoggerConfig, folder: Path) -> RunLog:
    if config.name == "wandb":
        from robust_attention.training.wandb_log import WandbLog

        return WandbLog(
            folder,
            offline=config.offline,
            project=config.project or os.environ.get("WANDB_PROJECT") or "robust-attention",
            entity=config.entity or os.environ.get("WANDB_ENTITY") or None,
            group=config.group or os.environ.get("WANDB_RUN_GROUP") or None,
        )
    return CsvLog(folder) if config.name == "csv" else TensorBoardLog(folder)
