"""The options of a training run that every task shares: its devices, batches, compilation and Lightning's arguments."""

import importlib.util
import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch
from lightning import Trainer
from lightning.pytorch.callbacks import Timer

from robust_attention.caching import once
from robust_attention.data.loading import count_workers
from robust_attention.errors import UserError
from robust_attention.options import Count, require, require_known
from robust_attention.training.config import NOT_OFFERED, checked_trainer_options
from robust_attention.training.devices import Devices, find_devices
from robust_attention.training.lightning_compat import SameStreamDDP


@dataclass(frozen=True)
class BatchPlan:
    size: int
    ranks: int
    accumulation: int

    @classmethod
    def fit(cls, size: int, ranks: int, most_per_device: int, accumulation: int | None = None) -> Self:
        """Unless it is given, the least accumulation that keeps a device's batch within its limit."""
        parts, cause = ranks, f"{ranks} devices"
        if accumulation is not None:
            parts *= require("trainer.accumulate_grad_batches", accumulation, Count)
            cause = f"{ranks} device(s) × {accumulation} accumulation steps"
        if size % parts:
            below = size // parts * parts
            near = f"{below} or {below + parts}" if below else str(parts)
            raise UserError(f"batch_size={size} cannot be divided among {cause}; use {near}.")
        share = size // ranks
        fitting = (n for n in range(1, share + 1) if share % n == 0 and share // n <= most_per_device)
        return cls(size, ranks, accumulation or next(fitting))

    @property
    def per_device(self) -> int:
        return self.size // (self.ranks * self.accumulation)

    def __str__(self) -> str:
        return f"{self.size} = {self.ranks} device(s) × {self.per_device} × {self.accumulation} accumulation step(s)"


class Compilation(NamedTuple):
    mode: str  # "off", "on" or "graphs"
    reason: str = "asked for"

    @property
    def enabled(self) -> bool:
        return self.mode != "off"

    def __str__(self) -> str:
        names = {"off": "eager", "on": "compiled", "graphs": "compiled, with CUDA graphs"}
        return f"{names[self.mode]} ({self.reason})"


def choose_compilation(wanted: object, device: torch.device) -> Compilation:
    """`wanted` is the `compile` option. The device is `meta` for a job that is only checked here."""
    if wanted == "graphs":
        if device.type not in ("cuda", "meta"):
            raise UserError(f"compile=graphs needs CUDA, and the device is {device.type}; use compile=true or auto.")
        return Compilation("graphs")
    if isinstance(wanted, bool):
        return Compilation("on" if wanted else "off")
    if device.type != "cuda":
        return Compilation("off", f"the device is {device.type}")
    if importlib.util.find_spec("triton") is None or torch.cuda.get_device_properties(device).major < 8:
        return Compilation("off", "compiling needs Triton, and a GPU of compute capability 8.0 or later")
    return Compilation("on", "the default on CUDA; the first step takes a while")


_last_compiled: list[Any] = [None]


def start_compiling(settings: Any) -> None:
    """Empties the compiler's cache, unless the last run had the same settings and so differs only in its seed.

    Otherwise a sweep fills that cache, and its ninth model runs eagerly.
    """
    if _last_compiled[0] != settings:
        torch.compiler.reset()
    _last_compiled[0] = settings


def compiled(function: Callable[..., Any], compilation: Compilation) -> Callable[..., Any]:
    """A plug-in that breaks the graph still runs, in pieces; `check` says so."""
    if compilation.mode != "graphs":
        return torch.compile(function) if compilation.enabled else function
    replayed = torch.compile(function, mode="reduce-overhead")

    def step(*arguments: Any) -> Any:
        torch.compiler.cudagraph_mark_step_begin()
        return replayed(*arguments)

    return step


_AFFECT_TRAINING = ("max_epochs", "max_steps", "gradient_clip_val", "gradient_clip_algorithm")


class TrainerConfig:
    """`trainer` holds Lightning's arguments. Those that count batches count global ones."""

    def __init__(
        self,
        trainer: Mapping[str, Any],
        *,
        seed: int,
        batch_size: int,
        max_device_batch: int = 256,
        workers: int | str = "auto",
        checkpoint_minutes: float = 30,
        keep_every: int | None = None,
        activation_checkpointing: bool = False,
        devices: Devices | None = None,
        compile: bool | str = "auto",
        diagnostics: bool = False,
    ) -> None:
        self.seed, self.checkpoint_minutes, self.keep_every = seed, checkpoint_minutes, keep_every
        self.activation_checkpointing, self.diagnostics = activation_checkpointing, diagnostics
        require_known(
            "trainer", trainer, [key for key in inspect.signature(Trainer).parameters if key not in NOT_OFFERED]
        )
        self._options = options = checked_trainer_options(trainer)
        accumulation = options.pop("accumulate_grad_batches", None)
        self.step_limit = options.pop("limit_train_batches", None)
        self.log_every_n_steps = options.setdefault("log_every_n_steps", 50)
        if devices is None:
            self.devices = find_devices(options)
        else:  # For another machine's devices, Lightning still checks the other options.
            on_cpu = options | {"accelerator": "cpu", "devices": 1, "num_nodes": 1, "precision": "auto"}
            once(repr(on_cpu), lambda: find_devices(on_cpu))
            self.devices = devices
        remaining = Timer(options.pop("max_time", None)).time_remaining()
        self.max_seconds = math.inf if remaining is None else remaining
        self.compilation = choose_compilation(compile, self.devices.device)
        self.batch = BatchPlan.fit(batch_size, self.devices.ranks, max_device_batch, accumulation)
        self.workers = count_workers(workers, self.devices.device, self.devices.per_node)

    @property
    def fuses_optimizer(self) -> bool:
        """A fused optimiser undoes float16's loss scaling itself, which is too late for clipping."""
        devices = self.devices
        return self.compilation.enabled and devices.device.type in ("cpu", "cuda") and devices.precision != "16-mixed"

    def total_steps(self, steps_per_epoch: int) -> int:
        interval = self._options.get("val_check_interval")
        if type(interval) is int and interval > steps_per_epoch and self._options.get("check_val_every_n_epoch", 1):
            raise UserError(
                f"trainer.val_check_interval={interval} is more than an epoch's {steps_per_epoch} steps; "
                "lower it, or add trainer.check_val_every_n_epoch=null."
            )
        limits = {"max_steps": 1, "max_epochs": steps_per_epoch}
        return min(self._options[name] * steps for name, steps in limits.items() if name in self._options)

    def settings(self, steps_per_epoch: int) -> dict[str, Any]:
        """The part that affects the weights."""
        trainer = {name: self._options.get(name) for name in _AFFECT_TRAINING}
        trainer["precision"] = self.devices.precision
        trainer["limit_train_batches"] = None if self.step_limit is None else steps_per_epoch
        return {"batch_size": self.batch.size, "trainer": trainer}

    def trainer_arguments(self) -> dict[str, Any]:
        arguments = {
            "max_epochs": -1,
            "num_sanity_val_steps": 0,
            "enable_model_summary": False,
            **self._options,
            "precision": "32-true" if self.devices.tf32 else self.devices.precision,
            "accumulate_grad_batches": self.batch.accumulation,
            "use_distributed_sampler": False,
            "enable_checkpointing": False,
        }
        if type(arguments.get("val_check_interval")) is int:
            arguments["val_check_interval"] *= self.batch.accumulation
        if self.devices.ranks > 1 and arguments.get("strategy", "auto") in ("auto", "ddp"):
            # Ranks validate on unequal numbers of batches, so a forward pass must not communicate.
            arguments["strategy"] = SameStreamDDP(broadcast_buffers=False)
        return arguments
