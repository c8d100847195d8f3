"""Writes a run's checkpoints, and puts Lightning's loop back where one left it.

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

from robust_attention.core.runs import RunFolder
from robust_attention.models.checkpoints import read_checkpoint, write_checkpoint_file
from robust_attention.training.callbacks.monitor import Diverged, Monitor, Progress
from robust_attention.training.module import TaskModule


def write_checkpoint(file: Path, checkpoint: dict[str, Any]) -> None:
    # The step says all that Lightning's counters do, and `loop_state` rebuilds them from it.
    content = {key: value for key, value in checkpoint.items() if key != "loops"}
    write_checkpoint_file(file, content | {"callbacks": {}})


class AtomicCheckpointIO(TorchCheckpointIO):
    """`start`, if given, is loaded in place of any file."""

    def __init__(self, start: dict[str, Any] | None = None) -> None:
        self._start = start

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        write_checkpoint(Path(path), checkpoint)

    def load_checkpoint(self, path: Any, *_: Any, **__: Any) -> dict[str, Any]:
        start, self._start = self._start, None
        return start or read_checkpoint(Path(path))


def is_best(progress: Progress, module: TaskModule) -> bool:
    """Whether the latest validation beats all before it."""
    scores = [row[module.monitored] for row in progress.history]
    return scores.index((min if module.lower_is_better else max)(scores)) == len(scores) - 1


def snapshot_due(step: int, module: TaskModule, folder: RunFolder) -> Path | None:
    epochs, rest = divmod(step, module.order.steps_per_epoch)
    every = module.launch.keep_every
    return folder.epoch_checkpoint(epochs) if every and not rest and epochs % every == 0 else None


class Checkpoints(Callback):
    """Saves at each epoch's end, and whenever asked. Must come after the monitor."""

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
        self._saved_at, self.saved_step = time.monotonic(), 0
        self._chosen_by: str | None = None

    def overdue(self) -> bool:
        return time.monotonic() - self._saved_at >= 60 * self._module.launch.checkpoint_minutes

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._saved_at, self.saved_step = time.monotonic(), trainer.global_step

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # `last.ckpt` comes last, so that whatever a kill interrupts is done again.
        if snapshot := snapshot_due(trainer.global_step, self._module, self._folder):
            self._save(trainer, snapshot)
        self.save_last(trainer)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.sanity_checking and is_best(self._monitor.progress, self._module):
            self._save(trainer, self._folder.best_checkpoint, chosen_by=self._module.monitored)

    def save_last(self, trainer: Trainer) -> None:
        self._save(trainer, self._folder.last_checkpoint)
        self._saved_at, self.saved_step = time.monotonic(), trainer.global_step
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
