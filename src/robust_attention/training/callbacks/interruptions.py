"""Saves between two steps: at a signal, the time limit or a loader's failure, or when the last save is old.

All ranks decide together.
"""

import logging
import time
from typing import Any, NoReturn

from lightning import Callback, LightningModule, Trainer

from robust_attention.data.loading import FailedBatch
from robust_attention.distributed import signals
from robust_attention.distributed.collectives import Ranks
from robust_attention.errors import ReportedElsewhere
from robust_attention.training.callbacks.checkpointing import Checkpoints
from robust_attention.training.callbacks.monitor import Monitor
from robust_attention.training.lightning_compat import leave_signals_alone
from robust_attention.training.module import TaskModule

log = logging.getLogger(__name__)


class StoppedTogether(signals.Stopped):
    """Every rank raises it at the same point."""


class OutOfTime(BaseException):
    """Lightning's own timer would validate first, which an unbroken run does not do there."""


def raise_on_all_ranks(error: Exception | None, step: int) -> NoReturn:
    """Ends every rank after a loader's failure on one of them. `error` is None on the others."""
    if step:
        log.info("The data could not be loaded. The run has saved step %s, and resumes from there.", f"{step:,}")
    Ranks.of_job().all_reduce_max(0)  # No rank leaves while rank 0 still writes.
    raise error or ReportedElsewhere("Another rank could not load its data.")


class Interruptions(Callback):
    """Must come before the monitor."""

    def __init__(self, module: TaskModule, monitor: Monitor, checkpoints: Checkpoints) -> None:
        self._module, self._monitor, self._checkpoints = module, monitor, checkpoints

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        leave_signals_alone(trainer)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        signals.defer(True)
        self._deadline = time.monotonic() + self._module.config.max_seconds

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        """Here, and not at a batch's end, any validation of the last step is over."""
        error = batch.error if isinstance(batch, FailedBatch) else None
        failed, signal, overdue, late = Ranks.current(pl_module.device).all_reduce_max(
            error is not None, signals.received(), self._checkpoints.overdue(), time.monotonic() >= self._deadline
        )
        starts_step = batch_idx % trainer.accumulate_grad_batches == 0
        if not starts_step and not failed:
            return
        if not starts_step:
            self._monitor.drop_unfinished_step()
        # Saving logs a row, so a timed save waits for a step that has one anyway.
        timed = overdue and trainer.global_step % self._module.config.log_every_n_steps == 0
        if (failed or signal or timed or late) and trainer.global_step != self._checkpoints.saved_step:
            self._checkpoints.save_last(trainer)
        if signal:
            raise StoppedTogether(signal)
        if failed:
            raise_on_all_ranks(error, trainer.global_step)
        if late:
            raise OutOfTime

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """A signal or a loader's error cuts validation short, so a resumed run does it first."""
        error = self._module.data.validation_error()
        failed, signal = Ranks.current(pl_module.device).all_reduce_max(
            error is not None, signals.received() if self._module.data.signals_end_validation else 0
        )
        if (failed or signal) and not trainer.sanity_checking:
            self._monitor.progress.validation_due = True
            self._checkpoints.save_last(trainer)
        if signal:
            raise StoppedTogether(signal)
        if failed:
            raise_on_all_ranks(error, trainer.global_step)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        (signal,) = Ranks.current(pl_module.device).all_reduce_max(signals.received())
        if signal:
            raise StoppedTogether(signal)
        signals.defer(False)
        if signals.received():  # It came just now.
            raise signals.Stopped(signals.received())
