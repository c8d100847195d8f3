"""Writes `last.ckpt` and `best.ckpt`, and puts Lightning's loop back where a checkpoint left it.

Lightning's own callback leaves `last.ckpt` stale while the metric does not improve, and its writes are not
atomic across file systems.
"""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.plugins.io import TorchCheckpointIO

from robust_attention.files import atomic_write
from robust_attention.models.checkpoints import read_checkpoint
from robust_attention.runs import RunFolder
from robust_attention.training.module import TaskModule
from robust_attention.training.monitor import Diverged, Monitor


class AtomicCheckpointIO(TorchCheckpointIO):
    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        # The step says all that Lightning's counters do, and `loop_state` rebuilds them from it.
        content = {key: value for key, value in checkpoint.items() if key != "loops"}
        # With its timer restored, a run that `trainer.max_time` stopped would stop again at once.
        content["callbacks"] = {}
        with atomic_write(Path(path)) as stream:
            torch.save(content, stream)

    def load_checkpoint(self, path: Any, *_: Any, **__: Any) -> dict[str, Any]:
        return read_checkpoint(Path(path))


class Checkpoints(Callback):
    """Saves at each epoch's end, and every so many minutes. Must come after the monitor."""

    def __init__(
        self,
        folder: RunFolder,
        module: TaskModule,
        monitor: Monitor,
        run_entry: dict[str, Any],
        on_saved: Callable[[], None],
    ) -> None:
        self._folder, self._module, self._monitor = folder, module, monitor
        self._run_entry, self._on_saved = run_entry, on_saved
        self._saved_at = time.monotonic()
        self._chosen_by: str | None = None

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        # After an epoch's last batch comes validation, which a resume from here would skip.
        ending = trainer.is_last_batch or trainer.should_stop
        if self._monitor.at_logging_step(trainer, batch_idx) and not ending:
            due = time.monotonic() - self._saved_at >= 60 * self._module.launch.checkpoint_minutes
            if trainer.strategy.broadcast(due):
                self._save_last(trainer)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._save_last(trainer)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        scores = [row[self._module.monitored] for row in self._monitor.progress.history]
        best = min if self._module.lower_is_better else max
        if not trainer.sanity_checking and scores.index(best(scores)) == len(scores) - 1:
            self._save(trainer, self._folder.best_checkpoint, chosen_by=self._module.monitored)

    def _save_last(self, trainer: Trainer) -> None:
        self._save(trainer, self._folder.last_checkpoint)
        self._saved_at = time.monotonic()
        self._on_saved()

    def _save(self, trainer: Trainer, file: Path, chosen_by: str | None = None) -> None:
        self._monitor.flush(trainer)
        if not torch.stack([weight.isfinite().all() for weight in self._module.parameters()]).all():
            raise Diverged("weights", trainer.global_step)
        self._chosen_by = chosen_by
        trainer.save_checkpoint(file, weights_only=False)

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        checkpoint |= {"run": self._run_entry, "chosen_by": self._chosen_by}

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        module = self._module
        state = loop_state(checkpoint["global_step"], module.order.steps_per_epoch, trainer.accumulate_grad_batches)
        checkpoint["loops"] = {"fit_loop": state}


def loop_state(step: int, steps_per_epoch: int, accumulation: int) -> dict[str, Any]:
    """Lightning's counters between two steps. They fit any number of devices, as saved ones would not."""
    epoch, in_epoch = divmod(step, steps_per_epoch)

    def counters(total: int, current: int, stages: str = "ready started processed completed") -> dict[str, Any]:
        return {
            "total": dict.fromkeys(stages.split(), total),
            "current": dict.fromkeys(stages.split(), current),
        }

    # An epoch that is ready but not started: Lightning then keeps the batch count, and calls the epoch's hooks.
    epochs = {part: counts | {"ready": epoch + 1} for part, counts in counters(epoch, epoch).items()}
    batches = counters(step * accumulation, in_epoch * accumulation) | {"is_last_batch": False}
    optimiser = {
        "step": counters(step, in_epoch, "ready completed"),
        "zero_grad": counters(step, in_epoch, "ready started completed"),
    }
    return {
        "epoch_progress": epochs,
        "epoch_loop.batch_progress": batches,
        "epoch_loop.automatic_optimization.optim_progress": {"optimizer": optimiser},
    }
