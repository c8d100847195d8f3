"""Runs one model on one sample of a cell, and keeps what its attention layers did."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import default_collate

from robust_attention.analysis.recording import Layer, recording
from robust_attention.distributed.collectives import Ranks
from robust_attention.hashing import derive_seed
from robust_attention.models import Model
from robust_attention.robustness.scoring import distorted_sample
from robust_attention.robustness.trials import Cell, EvalContext
from robust_attention.seeding import seeded

_CPU = torch.device("cpu")


class Look(NamedTuple):
    """One sample, as a model saw it."""

    index: Any
    cell: Cell  # one without an attack, since `inputs` are attacked already
    inputs: Any
    layers: list[Layer]
    values: dict[str, Any]  # what the cell's `step` returned


@dataclass(frozen=True, eq=False)
class Viewer:
    """One model under one condition, such as clean input or an attack."""

    model: Model
    cell: Cell
    seed: int

    @cached_property
    def _context(self) -> EvalContext:
        return EvalContext(Ranks(_CPU))

    @cached_property
    def _samples(self) -> Any:
        return self.cell.samples(self.model)

    @cached_property
    def _wrapped(self) -> Any:
        return self.cell.wrap(self.model, self._context)

    @torch.no_grad()
    def look(self, index: Any) -> Look:
        batch = default_collate([distorted_sample(self._samples[index], self.cell.distort)])
        with seeded(derive_seed("inspection", self.seed, index)):
            inputs = self.cell.inputs(self.cell.to_device(batch, _CPU))
            cell, inputs = self.cell.attacked_inputs(self._wrapped, inputs, self._context)
            with recording(self.model) as layers:
                values = dict(cell.step(self._wrapped, inputs, self._context))
        return Look(index, cell, inputs, layers, values)


def on_the_grid(layer: Layer, values: Tensor) -> Tensor | None:
    """From one value for each token to [rows, columns] of the patches. None for text."""
    site = layer.variant.site if layer.variant else None
    if site is None or site.grid is None:
        return None
    rows, columns = site.grid
    return values[site.prefix_tokens : site.prefix_tokens + rows * columns].view(rows, columns)
