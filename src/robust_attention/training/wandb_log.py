"""One W&B run for each run folder, beside the CSV file. Nothing that goes wrong in W&B stops a job."""

import logging
import os
import uuid
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from robust_attention.errors import first_line
from robust_attention.files import read_json, write_json
from robust_attention.runs.records import Record
from robust_attention.runs.titles import score_title
from robust_attention.training.run_logs import CsvLog

log = logging.getLogger(__name__)

# W&B's own step cannot go back, and drops whatever comes late.
_STEP = "trainer/global_step"
_PATIENCE_SECONDS = 60
_COLUMNS: list[str | int] = ["suite", "cell", "metric", "value", "samples", "partial"]


class WandbLog(CsvLog):
    def __init__(self, folder: Path, *, offline: bool, **place: str | None) -> None:
        super().__init__(folder)
        self._state_file = folder / "wandb.json"
        self._offline, self._place = offline, place
        self._run: Any = None
        self._broken = False
        self._state: dict[str, Any] = {}
        self._sent_before = -1, True

    def log_hyperparams(self, params: Any, *_: Any, **__: Any) -> None:
        self._send(lambda run: run.config.update(params, allow_val_change=True))

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        super().log_metrics(metrics, step)

        def send(run: Any) -> None:
            # Steps that a killed job had sent cannot be taken back, so they are not sent again.
            # A step's validation comes after its loss, and may be left to the next start.
            validated = "val/loss" in metrics
            if (step or 0, validated) > self._sent_before:
                run.log({**metrics, _STEP: step})
                write_json(self._state_file, self._state | {"step": step, "validated": validated})

        self._send(send)

    def log_scores(self, records: Sequence[Record]) -> None:
        def send(run: Any) -> None:
            import wandb

            shown: dict[str, Any] = {title: wandb.Image(str(file)) for title, file in self.pictures(records).items()}
            for record in records:
                title = score_title(record)
                run.summary.update({f"{title}/{name}": value for name, value in record["metrics"].items()})
                shown[f"{title}/table"] = wandb.Table(columns=_COLUMNS, data=_table_rows(title, record))
            run.log(shown | {_STEP: records[0]["weights"].get("step", 0)})

        self._send(send)

    def close(self, failed: bool) -> None:
        """Left open, the run would also take in the next job of a sweep."""
        if self._run is not None:
            self._broken = False
            self._send(lambda run: run.finish(exit_code=int(failed)))

    def _send(self, action: Callable[[Any], None]) -> None:
        try:
            if not self._broken:
                action(self._run or self._start())
        except Exception as error:  # The client's errors share no base class.
            self._broken = True
            log.warning("W&B failed (%s); the run goes on, with its curves in %s.", first_line(error), self.log_dir)

    def _start(self) -> Any:
        import wandb

        if not self._state_file.is_file():
            write_json(
                self._state_file,
                {"id": os.environ.get("WANDB_RUN_ID") or uuid.uuid4().hex[:12], "step": -1, **self._place},
            )
        self._state = read_json(self._state_file)
        self._sent_before = self._state["step"], self._state.get("validated", True)
        patience = {f"{stage}_timeout": _PATIENCE_SECONDS for stage in ("init", "login", "finish")}
        settings = _unless_in_environment(patience | {"quiet": True})
        known = {key: value for key, value in settings.items() if key in wandb.Settings.model_fields}
        defaults = {
            "name": "/".join(self.folder.resolve().parts[-2:]),
            "dir": self.folder.resolve(),  # W&B's service may have started in another folder.
            # Offline too: `wandb sync` then appends each restart's file to the run, instead of replacing it.
            "resume": "allow",
        }
        # A resumed run stays where it began.
        place = {key: self._state.get(key) for key in ("id", *self._place)}
        arguments: dict[str, Any] = _unless_in_environment(defaults) | place | {"settings": wandb.Settings(**known)}
        if not self._offline:
            try:
                self._run = wandb.init(**arguments)
            except Exception as error:
                log.warning("W&B cannot be reached (%s); it logs offline, for `wandb sync`.", first_line(error))
        self._run = self._run or wandb.init(mode="offline", **arguments)
        self._run.define_metric(_STEP)
        self._run.define_metric("*", step_metric=_STEP)
        return self._run


def _unless_in_environment(defaults: Mapping[str, Any]) -> dict[str, Any]:
    """An argument would win over W&B's variable of the same name, and our defaults must not."""
    return {key: value for key, value in defaults.items() if not os.environ.get(f"WANDB_{key.upper()}")}


def _table_rows(title: str, record: Record) -> list[list[Any]]:
    parts = {"all": {"samples": record["samples"], **record["metrics"]}, **record["cells"]}
    return [
        [title, name, metric, part[metric], part["samples"], record["partial"]]
        for name, part in parts.items()
        for metric in record["metrics"]
        if metric in part
    ]
