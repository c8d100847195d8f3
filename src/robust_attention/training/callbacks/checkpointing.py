"""Writes a run's checkpoints, and puts Lightning's loop back where one left it.

Lightning's own callback leaves `last.ckpt` stale while the metric does not improve, and its writes are not
atomic across file systems.
"""

import io
import pickle
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.plugins.io import TorchCheckpointIO

from robust_attention.errors import UserError
from robust_attention.runs.checkpoints import read_checkpoint, write_checkpoint_file
from robust_attention.runs.folder import RunFolder
from robust_attention.training.callbacks.monitor import Diverged, Monitor, Progress
from robust_attention.training.lightning_compat import set_loop_state
from robust_attention.training.module import TaskModule


def write_checkpoint(file: Path, checkpoint: dict[str, Any]) -> None:
    # The step says all that Lightning's counters do, and `set_loop_state` rebuilds them from it.
    content = {key: value for key, value in checkpoint.items() if key != "loops"}
    for name, state in content.setdefault("callbacks", {}).items():
        require_plain_state(name, state)
    write_checkpoint_file(file, content)


def require_plain_state(callback: str, state: Any) -> None:
    """Checkpoints are loaded without running code, so one with any other object could never be read again."""
    try:
        torch.save(state, buffer := io.BytesIO())
        torch.load(io.BytesIO(buffer.getvalue()), map_location="cpu", weights_only=True)
    except (pickle.PickleError, TypeError, AttributeError) as error:
        raise UserError(
            f"The state_dict of the callback {callback} holds an object that cannot be loaded safely; "
            "return only tensors, numbers, strings, lists and dicts."
        ) from error


class AtomicCheckpointIO(TorchCheckpointIO):
    """Writes every checkpoint of a run, those of a user's `ModelCheckpoint` too.

    Args:
        run: says how the weights were made, which a checkpoint must do outside its folder too.
        start: is loaded in place of any file.
    """

    def __init__(self, run: dict[str, Any], start: dict[str, Any] | None = None) -> None:
        self._run, self._start = run, start

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        write_checkpoint(Path(path), {"chosen_by": None} | checkpoint | {"run": self._run})

    def load_checkpoint(self, path: Any, *_: Any, **__: Any) -> dict[str, Any]:
        start, self._start = self._start, None
        return start or read_checkpoint(Path(path))


def is_best(progress: Progress, module: TaskModule) -> bool:
    """Whether the latest validation beats all before it."""
    scores = [row[module.monitored] for row in progress.history]
    return scores.index((min if module.lower_is_better else max)(scores)) == len(scores) - 1


def snapshot_due(step: int, module: TaskModule, folder: RunFolder) -> Path | None:
    epochs, rest = divmod(step, module.data.steps_per_epoch)
    every = module.config.keep_every
    return folder.epoch_checkpoint(epochs) if every and not rest and epochs % every == 0 else None


class Checkpoints(Checkpoint):
    """Saves at each epoch's end, and whenever asked. As a `Checkpoint`, it runs after EarlyStopping."""

    def __init__(
        self,
        folder: RunFolder,
        module: TaskModule,
        monitor: Monitor,
        on_saved: Callable[[], None],
    ) -> None:
        self._folder, self._module, self._monitor = folder, module, monitor
        self._on_saved = on_saved
        self._saved_at, self.saved_step = time.monotonic(), 0
        self._chosen_by: str | None = None

    def overdue(self) -> bool:
        return time.monotonic() - self._saved_at >= 60 * self._module.config.checkpoint_minutes

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._saved_at, self.saved_step = time.monotonic(), trainer.global_step
        for callback in trainer.callbacks:  # type: ignore[attr-defined]
            require_plain_state(callback.state_key, callback.state_dict())

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        if trainer.should_stop or trainer.global_step == self._module.total_steps:
            # Whatever the validation period, the final weights are validated.
            trainer.check_val_every_n_epoch, trainer.should_stop = 1, True

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.should_stop:
            self._monitor.progress.end_at(trainer.global_step)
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
        self._chosen_by = None

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        checkpoint["chosen_by"] = self._chosen_by

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        set_loop_state(checkpoint, self._module.data.steps_per_epoch, trainer.accumulate_grad_batches)
