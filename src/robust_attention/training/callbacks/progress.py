"""Takes the progress bar's place when the output is not a terminal."""

import logging
import math
import time
from typing import Any

from lightning import Callback, LightningModule, Trainer

from robust_attention import printing
from robust_attention.training.callbacks.monitor import Monitor
from robust_attention.training.module import TaskModule

log = logging.getLogger(__name__)


class ProgressLines(Callback):
    """Prints a line after each epoch and every few minutes, with the time left for the whole run."""

    def __init__(self, module: TaskModule, monitor: Monitor) -> None:
        self._module, self._monitor = module, monitor

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._last_line = time.monotonic()
        self._first_step = trainer.global_step
        self._timed_from = self._last_line, trainer.global_step

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        now, step = time.monotonic(), trainer.global_step
        if step == self._first_step + 1 and self._timed_from[1] != step:
            self._timed_from = now, step  # The first step includes compiling, which says nothing about the others.
        ends_epoch = step % self._module.data.steps_per_epoch == 0
        if now - self._last_line >= printing.SECONDS_BETWEEN_LINES and not ends_epoch:
            self._print(trainer)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._print(trainer)

    def _print(self, trainer: Trainer) -> None:
        module, step, history = self._module, trainer.global_step, self._monitor.progress.history
        self._last_line, (since, since_step) = time.monotonic(), self._timed_from
        epoch, epochs = (math.ceil(steps / module.data.steps_per_epoch) for steps in (step, module.total_steps))
        parts = [f"Epoch {epoch:,} of {epochs:,}", f"step {step:,} of {module.total_steps:,}"]
        if "loss" in trainer.progress_bar_metrics:
            parts.append(f"loss {trainer.progress_bar_metrics['loss']:.4g}")
        if history and history[-1]["step"] == step:
            parts.append(f"{module.monitored} {history[-1][module.monitored]:.2f}")
        if since_step < step < module.total_steps:
            left = printing.time_left(self._last_line - since, step - since_step, module.total_steps - step)
            parts.append(f"{left} left")
        log.info("%s", ", ".join(parts))
