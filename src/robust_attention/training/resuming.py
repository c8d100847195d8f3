"""The state that a run resumes from: the run's own, or the whole state of its parent."""

import logging
from collections.abc import Collection
from dataclasses import asdict
from typing import Any

from lightning import Callback, LightningModule, Trainer

from robust_attention.distributed.collectives import Ranks
from robust_attention.distributed.process_group import cluster_plugins
from robust_attention.errors import UserError, some_of
from robust_attention.runs.checkpoints import WEIGHTS_KEYS
from robust_attention.runs.folder import RunFolder
from robust_attention.runs.identity import require_allowed
from robust_attention.runs.run import SavedState
from robust_attention.training.callbacks.checkpointing import is_best, snapshot_due, write_checkpoint
from robust_attention.training.callbacks.interruptions import raise_on_all_ranks
from robust_attention.training.callbacks.monitor import Progress
from robust_attention.training.lightning_compat import leave_signals_alone
from robust_attention.training.loggers import Loggers
from robust_attention.training.module import TaskModule

log = logging.getLogger(__name__)


def branch_state(module: TaskModule) -> dict[str, Any] | None:
    """The parent's weights, averages, moments and step, under this run's settings."""
    parent, record = module.parent_state, module.parent_record
    if parent is None or record is None:
        return None
    advice = "use init_state=weights"
    if "optimizer_states" not in parent:
        raise UserError(f"{record['source']} holds weights, but no optimiser; {advice}.")
    if parent["run"]["settings"]["task"] != module.settings["task"] or any(
        record[key] for key in ("dropped", "added", "changes")
    ):
        raise UserError(
            f"init_state=all needs the parent's task and exactly its tensors, and has {module.start}; {advice}."
        )
    if parent["run"]["settings"]["optim"].get("name") != module.settings["optim"].get("name"):
        raise UserError(f"init_state=all needs the parent's kind of optimiser; {advice}.")
    progress = Progress(**parent["progress"])
    if progress.step >= module.total_steps:
        raise UserError(
            f"The parent is at step {progress.step:,}, and this schedule ends at {module.total_steps:,}; "
            f"raise trainer.max_epochs or trainer.max_steps, or {advice}."
        )
    # Its cost counts; its validations do not compete for this run's `best.ckpt`.
    progress.total_steps, progress.history, progress.validation_due = module.total_steps, [], False
    progress.planned_steps = None
    fresh = module.build_optimizer()
    return {
        WEIGHTS_KEYS["ema"]: parent["state_dict"],
        **parent,
        "optimizer_states": [fresh.state_dict() | {"state": parent["optimizer_states"][0]["state"]}],
        "progress": asdict(progress),
        "callbacks": {},
    }


def restore_last(saved: SavedState, folder: RunFolder, module: TaskModule) -> None:
    """Makes that checkpoint the run's `last.ckpt`. A damaged one is kept beside it."""
    last, content = folder.last_checkpoint, saved.content | {"chosen_by": None}
    if last.exists():
        last.replace(last.with_suffix(".damaged"))
    if (snapshot := snapshot_due(saved.step, module, folder)) and not snapshot.exists():
        write_checkpoint(snapshot, content)
    write_checkpoint(last, content)
    log.info("last.ckpt is restored from %s, at step %s.", saved.file, f"{saved.step:,}")


def require_same_helpers(saved: SavedState, module: TaskModule, folder: RunFolder, allowed: Collection[str]) -> None:
    """A helper may also serve the data, the loss or a callback, where `measure_code` would not see an edit."""
    before, now = saved.content["run"].get("plugin_helpers"), module.plugin_helpers
    if before is not None and before != now:
        changed = sorted(name for name in before | now if before.get(name) != now.get(name))
        cause = f"The plug-in's helper {some_of(changed)} has changed since {folder.path} was trained"
        require_allowed("code", allowed, cause)


def warn_if_not_bitwise(saved: Progress, now: Progress) -> None:
    for before, after in ((getattr(saved, name), getattr(now, name)) for name in ("division", "hardware", "step_kind")):
        if before and before != after:
            log.warning(
                "The run resumes with %s, in place of %s. The global batch and the schedule stay, "
                "but the result will not be bitwise identical to an unbroken run's.",
                after,
                before,
            )
            break
    if saved.code and saved.code[-1] != now.code[-1]:
        log.warning("The code has changed since this run last saved; `report` will say so.")


class _Metrics(Callback):
    def __init__(self, module: TaskModule) -> None:
        self._module = module
        self.found: dict[str, float] = {}

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        leave_signals_alone(trainer)

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        error = self._module.data.validation_error()
        if Ranks.of_job().all_reduce_max(error is not None) == [True]:
            raise_on_all_ranks(error, 0)
        self.found = self._module.validation_figures()


def catch_up_on_validation(checkpoint: dict[str, Any], module: TaskModule, folder: RunFolder, loggers: Loggers) -> None:
    """Does the validation that a signal cut short, and what follows it. Lightning's loop cannot start there."""
    progress, metrics = Progress(**checkpoint["progress"]), _Metrics(module)
    log.info("Validating step %s, which the last start did not finish.", f"{progress.step:,}")
    module.network.load_state_dict(checkpoint["state_dict"])
    arguments: dict[str, Any] = module.config.trainer_arguments() | {
        "inference_mode": False,
        "enable_progress_bar": False,
    }
    Trainer(**arguments, logger=False, callbacks=[metrics], plugins=cluster_plugins()).validate(
        module, datamodule=module.data, verbose=False
    )
    epoch = progress.step / module.data.steps_per_epoch
    progress.add_validation(epoch, metrics.found)
    loggers.log_metrics(metrics.found | {"epoch": epoch}, progress.step)
    checkpoint["progress"] = asdict(progress)

    def save() -> None:
        if is_best(progress, module):
            write_checkpoint(folder.best_checkpoint, checkpoint | {"chosen_by": module.monitored})
        for file in filter(None, (snapshot_due(progress.step, module, folder), folder.last_checkpoint)):
            write_checkpoint(file, checkpoint)

    Ranks.current(module.config.devices.device).broadcast(save)
