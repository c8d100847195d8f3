"""Where a run's curves, scores and pictures go."""

import importlib.util
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from robust_attention.errors import UserError
from robust_attention.options import require_choice, require_flag
from robust_attention.training.run_log import CsvLog, RunLog, TensorBoardLog
from robust_attention.training.wandb_log import WandbLog


@dataclass(frozen=True, kw_only=True)
class LoggerOptions:
    """The `logger.*` options. All but `name` are W&B's."""

    name: str = "csv"
    project: str | None = None
    entity: str | None = None
    group: str | None = None
    offline: bool = False

    def __post_init__(self) -> None:
        require_choice("logger", self.name, ("csv", "tensorboard", "wandb"))
        require_flag("logger.offline", self.offline)
        if self.name != "csv" and importlib.util.find_spec(self.name) is None:
            raise UserError(f"logger={self.name} is not installed; pip install 'robust-attention[{self.name}]'.")

    @contextmanager
    def open(self, folder: Path, rank: int = 0) -> Iterator[RunLog]:
        destination, failed = RunLog(folder) if rank else self._build(folder), False
        try:
            yield destination
        except BaseException:
            failed = True
            raise
        finally:
            destination.close(failed)

    def _build(self, folder: Path) -> RunLog:
        if self.name == "wandb":
            return WandbLog(
                folder,
                offline=self.offline,
                project=self.project or os.environ.get("WANDB_PROJECT") or "robust-attention",
                entity=self.entity or os.environ.get("WANDB_ENTITY") or None,
                group=self.group or os.environ.get("WANDB_RUN_GROUP") or None,
            )
        return (CsvLog if self.name == "csv" else TensorBoardLog)(folder)
