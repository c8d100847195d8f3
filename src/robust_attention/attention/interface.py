"""What a variant is given, and what it gives back."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn


@dataclass(frozen=True)
class Site:
    """Where in a model a variant sits. `tokens` is the longest sequence; layers count from 0."""

    heads: int
    head_dim: int
    tokens: int
    layer: int
    causal: bool = False


class Context(NamedTuple):
    """What changes from call to call, beside q, k and v."""

    key_padding_mask: Tensor | None = None  # [B, N], true at padding
    dropout: float = 0.0  # on attention weights; 0 outside training
    previous_values: Tensor | None = None  # [B, H, N, D]; None in layer 0


class Attended(NamedTuple):
    """A variant's output with scalars to log, and a scalar to add to the training loss."""

    output: Tensor
    statistics: dict[str, Tensor] | None = None
    auxiliary_loss: Tensor | None = None


class Variant(nn.Module):
    """The q/k/v mathematics of one layer. Arguments of `__init__` after `site` become config options."""

    default_layers: ClassVar[Sequence[int] | str] = "all"
    default_share_qk: ClassVar[bool] = False
    # If false, the host builds no query projection here, since it would never get a gradient.
    uses_queries: ClassVar[bool] = True
    # 1 for a variant that needs `context.previous_values`; `layers=all` starts here.
    first_layer: ClassVar[int] = 0
    # Parameters that belong to particular tokens. They start afresh in a model that has others.
    position_bound: ClassVar[Sequence[str]] = ()
    # Those of q, k, v and previous_values whose gradient is cut on purpose. `check` reports them, and passes.
    detached_inputs: ClassVar[Sequence[str]] = ()

    def __init__(self, site: Site) -> None:
        super().__init__()
        self.site = site

    def forward(self, q: Tensor, k: Tensor, v: Tensor, context: Context) -> Tensor | Attended:
        """q, k, v and the output are [B, H, N, D]."""
        raise NotImplementedError

    def masks(self, context: Context) -> dict[str, Any]:
        """The arguments that every function in `ops` takes to hide attention weights."""
        return {"causal": self.site.causal, "key_padding_mask": context.key_padding_mask, "dropout": context.dropout}

    def describe(self, device: torch.device, dtype: torch.dtype) -> str | None:
        """A line that a run prints once, such as the backend in use."""
        return None
