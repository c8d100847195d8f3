"""Elliptical Attention (arXiv:2406.13770), without its language model's view of the future."""

from torch import Tensor

from robust_attention.attention.interface import Context, Site, Variant
from robust_attention.attention.registry import register
from robust_attention.core.validation import require_number
from robust_attention.ops import elliptical_attention


@register("elliptical")
class Elliptical(Variant):
    first_layer = 1
    detached_inputs = ("v", "previous_values")

    def __init__(self, site: Site, scale: float | None = None) -> None:
        super().__init__(site)
        self.scale = None if scale is None else require_number("attention.scale", scale, "(0, inf)")

    def forward(self, q: Tensor, k: Tensor, v: Tensor, context: Context) -> Tensor:
        return elliptical_attention(q, k, v, context.previous_values, scale=self.scale, **self.masks(context))
