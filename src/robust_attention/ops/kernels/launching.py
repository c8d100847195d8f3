"""What the launchers of all Triton kernels share."""

from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from robust_attention.ops.kernels.calls import case_of, uses_tf32
from robust_attention.ops.kernels.schedules import Schedule, schedule_for


class Masks(NamedTuple):
    """What hides attention weights. `seed` is a tensor, so that a CUDA graph draws anew at each replay."""

    causal: bool
    padding: Tensor | None
    dropout: float
    seed: Tensor | None

    def arguments(self, last: bool = True) -> tuple[Tensor | None, Tensor | None]:
        """Of several attention products, only the `last` has dropout."""
        padding = None if self.padding is None else self.padding.contiguous().view(torch.int8)
        return padding, self.seed if last else None

    def settings(self, last: bool = True) -> dict[str, Any]:
        return {"CAUSAL": self.causal, "DROPOUT": self.dropout if last else 0.0}


def launch(kernel: Any, like: Tensor, *arguments: Any, ROWS: int = 32, per_head: bool = False, **settings: Any) -> None:
    """One program for each tile of each head's rows or, if `per_head`, for each head."""
    batch, heads, tokens, width = like.shape
    grid = (batch * heads * (1 if per_head else triton.cdiv(tokens, ROWS)),)
    padded = max(16, triton.next_power_of_2(width))
    with torch.cuda.device_of(like):
        kernel[grid](*arguments, heads, tokens, WIDTH=width, PADDED=padded, ROWS=ROWS, **settings)


def schedule_of(operator: str, like: Tensor, masks: Masks) -> Schedule:
    _, _, tokens, width = like.shape
    return schedule_for(case_of(operator, like.dtype, width, tokens, masks.causal))


def product_precision(like: Tensor) -> str:
    return "tf32" if uses_tf32(like.dtype) else "ieee"
