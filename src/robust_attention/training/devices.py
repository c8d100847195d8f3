"""Turns the `trainer.*` options that concern hardware into a device, a precision and a rank."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from lightning import Trainer
from lightning.fabric.utilities.exceptions import MisconfigurationException

from robust_attention.errors import UserError, first_line
from robust_attention.options import require_choice
from robust_attention.training.process_group import cluster_plugins

PRECISIONS = {"32-true": torch.float32, "bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}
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


def find_devices(options: Mapping[str, Any]) -> Devices:
    """Asks a Trainer that never runs, so that Lightning also checks the options."""
    settings = {**options, "precision": "32-true", "logger": False, "enable_checkpointing": False}
    try:
        trainer = Trainer(**settings, plugins=cluster_plugins())
    except (MisconfigurationException, ValueError, TypeError, RuntimeError) as error:
        raise UserError(f"Lightning refuses the trainer.* options: {first_line(error)}.") from error
    device = trainer.strategy.root_device
    precision = choose_precision(options.get("precision", "auto"), device)
    return Devices(device, trainer.global_rank, trainer.world_size, trainer.num_devices, precision)


def choose_precision(wanted: object, device: torch.device) -> str:
    name = _PRECISION_ALIASES.get(str(wanted), wanted)
    name = require_choice("trainer.precision", name, ["auto", *PRECISIONS])
    if name == "16-mixed" and device.type == "cpu":
        raise UserError("trainer.precision=16-mixed needs a GPU; on a CPU use bf16-mixed or 32-true.")
    if name != "auto":
        return name
    if device.type != "cuda":
        return "32-true"
    # Older GPUs only emulate bfloat16. Lightning scales the loss in float16.
    return "bf16-mixed" if torch.cuda.get_device_properties(device).major >= 8 else "16-mixed"
