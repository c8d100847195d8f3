"""Turns the `trainer.*` options that concern hardware into a device, a precision and a rank."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from lightning import Trainer
from lightning.fabric.utilities.exceptions import MisconfigurationException

from robust_attention.distributed.process_group import cluster_plugins
from robust_attention.errors import UserError, first_line
from robust_attention.hardware import PRECISIONS, architecture_problem, driver_problem
from robust_attention.options import require_choice

_PRECISION_ALIASES = {"32": "32-true", "bf16": "bf16-mixed", "16": "16-mixed"}


@dataclass(frozen=True)
class Devices:
    device: torch.device
    rank: int
    ranks: int
    per_node: int
    precision: str

    @property
    def dtype(self) -> torch.dtype:
        return PRECISIONS[self.precision]

    @property
    def tf32(self) -> bool:
        return self.precision == "tf32"

    def make_current(self) -> None:
        """NCCL, pinned memory and Triton's compiler all use the current GPU, which is GPU 0 until it is set."""
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)


def find_devices(options: Mapping[str, Any]) -> Devices:
    """Asks a Trainer that never runs, so that Lightning also checks the options."""
    settings = {**options, "precision": "32-true", "logger": False, "enable_checkpointing": False}
    try:
        trainer = Trainer(**settings, plugins=cluster_plugins())
    except (MisconfigurationException, ValueError, TypeError, RuntimeError) as error:
        if options.get("accelerator") in ("gpu", "cuda") and (problem := driver_problem()):
            raise UserError(problem) from error
        raise UserError(f"Lightning refuses the trainer.* options: {first_line(error)}.") from error
    device = trainer.strategy.root_device
    if device.type == "cuda" and (problem := driver_problem() or architecture_problem(device)):
        raise UserError(problem)
    precision = choose_precision(options.get("precision", "auto"), device)
    return Devices(device, trainer.global_rank, trainer.world_size, trainer.num_devices, precision)


def choose_precision(wanted: object, device: torch.device, key: str = "trainer.precision") -> str:
    """The device is `meta` for a GPU of another machine."""
    name = require_choice(key, _PRECISION_ALIASES.get(str(wanted), wanted), ["auto", *PRECISIONS])
    if name in ("16-mixed", "tf32") and device.type == "cpu":
        raise UserError(f"{key}={name} needs a GPU; on a CPU use bf16-mixed or 32-true.")
    if name == "tf32" and device.type != "meta" and not _is_ampere_or_later(device):
        raise UserError(f"{key}=tf32 needs an NVIDIA GPU of compute capability 8.0 or later; use 32-true.")
    if name != "auto":
        return name
    if device.type not in ("cuda", "meta"):
        return "32-true"
    # Older GPUs only emulate bfloat16. Lightning scales the loss in float16.
    return "bf16-mixed" if device.type == "meta" or _is_ampere_or_later(device) else "16-mixed"


def _is_ampere_or_later(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_properties(device).major >= 8
