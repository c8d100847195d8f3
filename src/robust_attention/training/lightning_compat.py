"""Every use of a private name or format of Lightning's. `tests/training/test_lightning_compat.py` checks each."""

from collections.abc import Mapping
from typing import Any

import torch
from lightning import Trainer
from lightning.pytorch.strategies import DDPStrategy
from torch import nn
from torch.nn.parallel import DistributedDataParallel


class SameStreamDDP(DDPStrategy):
    """Lightning wraps the model on a side stream, which only the capture of a whole step in a CUDA graph needs.

    The gradients are then accumulated on that stream, so every backward pass synchronises with it, and PyTorch warns.
    """

    def _setup_model(self, model: nn.Module) -> DistributedDataParallel:
        return DistributedDataParallel(model, device_ids=self.determine_ddp_device_ids(), **self._ddp_kwargs)


def leave_signals_alone(trainer: Trainer) -> None:
    """Switches Lightning's handling of SIGTERM off, since the run has its own."""
    # Lightning's handler talks to the other ranks from wherever it interrupts this one, which hangs them.
    trainer._signal_connector.register_signal_handlers = lambda: None  # type: ignore[method-assign]
    # It would also broadcast its own flag before each batch, which makes the host wait for the GPU.
    trainer.fit_loop.epoch_loop._broadcast_sigterm_tensor = lambda: None  # type: ignore[method-assign]


def publish_metrics(trainer: Trainer, metrics: Mapping[str, float]) -> None:
    """Puts values into `trainer.callback_metrics`. `self.log` would also log them, at a step of Lightning's choice."""
    trainer.callback_metrics.update({name: torch.tensor(value, dtype=torch.float64) for name, value in metrics.items()})


def show_in_progress_bar(trainer: Trainer, name: str, value: float) -> None:
    trainer.progress_bar_metrics[name] = value


def set_loop_state(checkpoint: dict[str, Any], steps_per_epoch: int, accumulation: int) -> None:
    """Gives a checkpoint that is being loaded the counters of Lightning's loop, from its step."""
    checkpoint["loops"] = {"fit_loop": _loop_state(checkpoint["global_step"], steps_per_epoch, accumulation)}


def _loop_state(step: int, steps_per_epoch: int, accumulation: int) -> dict[str, Any]:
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
        "epoch_loop.state_dict": {"_batches_that_stepped": step},  # the step at which `self.log` logs
        "epoch_loop.batch_progress": batches,
        "epoch_loop.automatic_optimization.optim_progress": {"optimizer": optimiser},
    }
