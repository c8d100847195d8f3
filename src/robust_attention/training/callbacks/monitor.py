"""Logs a run's curves, counts its cost, and stops it when its loss is no longer finite."""

import logging
import math
import time
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer
from torch import Tensor

from robust_attention.distributed.collectives import Ranks
from robust_attention.errors import UserError
from robust_attention.hardware import hardware_name
from robust_attention.training.callbacks.cost import PeakMemory, Throughput
from robust_attention.training.lightning_compat import publish_metrics, show_in_progress_bar
from robust_attention.training.module import TaskModule
from robust_attention.version import code_version

log = logging.getLogger(__name__)


_NOT_RESUMED = ("hardware", "division", "step_kind", "pipeline")


class Diverged(UserError):
    def __init__(self, what: str, step: int) -> None:
        super().__init__(
            f"The {what} became non-finite by step {step}, so the run stopped; what it had saved is untouched. "
            "Lower optim.lr, or clip harder with trainer.gradient_clip_val."
        )


@dataclass
class Progress:
    """Totals over a run and its restarts. `history` has a row for each validation."""

    step: int = 0
    total_steps: int = 0
    samples: int = 0
    seconds: float = 0.0
    validation_seconds: float = 0.0
    peak_memory_mib: float = 0.0
    hardware: str = ""
    history: list[dict[str, float]] = field(default_factory=list)
    # Sums of the training scalars since the last validation, and the number of batches in them.
    sums: dict[str, float] = field(default_factory=dict)
    batches: int = 0
    validation_due: bool = False  # a signal cut this step's validation short
    division: str = ""  # how the batch was last shared among the devices
    step_kind: str = ""  # whether the step was last compiled
    pipeline: str | None = None
    waiting_seconds: float = 0.0  # for data
    code: list[str] = field(default_factory=list)  # the hash of the source, each time that it changed
    replaced_images: list[str] = field(default_factory=list)  # broken ones, under `data.replace_broken`
    planned_steps: int | None = None  # if a callback ended the run before them; `total_steps` is then where it ended

    @property
    def finished(self) -> bool:
        return self.step >= self.total_steps and not self.validation_due

    def end_at(self, step: int) -> None:
        """Makes a run that a callback has stopped a finished one."""
        if step < self.total_steps:
            self.planned_steps, self.total_steps = self.total_steps, step

    def add_validation(self, epoch: float, metrics: dict[str, float]) -> None:
        if not math.isfinite(metrics["val/loss"]):
            raise Diverged("validation loss", self.step)
        means = {name: value / self.batches for name, value in self.sums.items()}
        self.history.append({"step": self.step, "epoch": epoch, **means, **metrics})
        self.sums, self.batches, self.validation_due = {}, 0, False


class Monitor(Callback):
    """Scalars are summed on the device and read at the logging interval, so a step does not wait for it."""

    def __init__(self, module: TaskModule) -> None:
        self._module = module
        devices = module.config.devices
        self.progress = Progress(
            total_steps=module.total_steps,
            hardware=f"{devices.ranks} × {hardware_name(devices.device)}",
            division=f"a batch of {module.config.batch}",
            step_kind=f"{'a compiled' if module.config.compilation.enabled else 'an eager'} step",
            pipeline=module.data.pipeline_name,
            code=[code_version().source],
        )
        self._pending: dict[str, Tensor] = {}
        self._pending_batches = 0
        self._memory = PeakMemory(module, module.device, 0)
        self._throughput = Throughput(module.data.advice)
        self._clock = self._validation_start = time.monotonic()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        compiled = self._module.config.compilation.enabled
        self._memory = PeakMemory(pl_module, pl_module.device, trainer.global_step, compiled)
        self._throughput.restart()
        self._clock = time.monotonic()
        if self.progress.history:  # After a resume, callbacks still see the last validation.
            publish_metrics(trainer, {key: value for key, value in self.progress.history[-1].items() if "/" in key})

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        self._memory.start_batch(trainer.global_step)
        if batch_idx % trainer.accumulate_grad_batches == 0:
            self._before_step = dict(self._pending), self._pending_batches

    def drop_unfinished_step(self) -> None:
        """Forgets the micro-batches since the last optimiser step, which a resumed run takes again."""
        self._pending, self._pending_batches = self._before_step

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._memory.end_batch()

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self._memory.end_batch()
        for name, value in outputs["scalars"].items():
            self._pending[name] = self._pending.get(name, 0) + value.float().mean()
        self._pending_batches += 1
        if self.at_logging_step(trainer, batch_idx):
            self.flush(trainer)

    def at_logging_step(self, trainer: Trainer, batch_idx: int) -> bool:
        stepped = (batch_idx + 1) % trainer.accumulate_grad_batches == 0
        return stepped and trainer.global_step % self._module.config.log_every_n_steps == 0

    def flush(self, trainer: Trainer) -> None:
        """Every rank must call this at the same step. They then agree on whether the run diverged."""
        if not self._pending:
            return
        names, batches, progress = sorted(self._pending), self._pending_batches, self.progress
        reduced = trainer.strategy.reduce(torch.stack([self._pending[name] for name in names]), reduce_op="mean")
        sums = dict(zip((f"train/{name}" for name in names), reduced.tolist(), strict=True))
        self._pending, self._pending_batches = {}, 0
        if not math.isfinite(sums["train/loss"] + sums.get("train/auxiliary_loss", 0)):
            raise Diverged("loss", trainer.global_step)

        progress.sums = {name: progress.sums.get(name, 0) + value for name, value in sums.items()}
        progress.batches += batches
        self._count_cost(trainer)
        means = {name: value / batches for name, value in sums.items()}
        self._log(trainer, means | {"lr": trainer.optimizers[0].param_groups[0]["lr"]} | self._speed(batches))
        show_in_progress_bar(trainer, "loss", means["train/loss"])

    def _speed(self, batches: int) -> dict[str, float]:
        """The rank that waited longest has held the others up."""
        module = self._module
        (microseconds,) = Ranks.current(module.device).all_reduce_max(round(1e6 * module.data.take_waited_seconds()))
        self.progress.waiting_seconds += microseconds / 1e6
        samples = batches * module.config.batch.size // module.config.batch.accumulation
        return self._throughput.read(samples, microseconds / 1e6)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.flush(trainer)
        self._validation_start = time.monotonic()

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        metrics, progress = self._module.validation_figures(), self.progress
        if trainer.sanity_checking:
            return
        progress.validation_seconds += time.monotonic() - self._validation_start
        self._count_cost(trainer)
        self._throughput.restart()
        progress.add_validation(self._epoch(trainer), metrics)
        self._log(trainer, metrics)
        show_in_progress_bar(trainer, self._module.monitored, metrics[self._module.monitored])

    def _count_cost(self, trainer: Trainer) -> None:
        progress, now = self.progress, time.monotonic()
        progress.seconds, self._clock = progress.seconds + now - self._clock, now
        progress.samples += (trainer.global_step - progress.step) * self._module.config.batch.size
        progress.step = trainer.global_step
        progress.peak_memory_mib = max(self._memory.mib, progress.peak_memory_mib)

    def _epoch(self, trainer: Trainer) -> float:
        return trainer.global_step / self._module.data.steps_per_epoch

    def _log(self, trainer: Trainer, scalars: dict[str, float]) -> None:
        publish_metrics(trainer, scalars)
        for logger in trainer.loggers:
            logger.log_metrics(scalars | {"epoch": self._epoch(trainer)}, step=trainer.global_step)
            logger.save()

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        known = set(self.progress.replaced_images)
        for name in sorted(set().union(*Ranks.of_job().all_gather(lambda: self._module.data.replaced_samples)) - known):
            log.warning("%s is broken, so another image of its class has taken its place.", name)
            self.progress.replaced_images.append(name)
        self.progress.replaced_images.sort()
        checkpoint["progress"] = asdict(self.progress) | {"step": trainer.global_step}

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        saved, now = Progress(**checkpoint["progress"]), self.progress
        code = saved.code if saved.code[-1:] == now.code else saved.code + now.code
        self.progress = replace(saved, code=code, **{name: getattr(now, name) for name in _NOT_RESUMED})
