"""NeuTRENO (Nguyen, Nguyen and Baraniuk, NeurIPS 2023): each layer is pulled back toward the first one's values."""

from torch import Tensor

from robust_attention.attention.interface import Context, Site, Variant, require_earlier
from robust_attention.attention.registry import register
from robust_attention.ops import attention_weights, softmax_attention
from robust_attention.options import NonNegative, require


@register("neutreno")
class NeuTRENO(Variant):
    works_with_cache = True
    first_layer = 1

    def __init__(self, site: Site, lam: float = 0.6) -> None:
        super().__init__(site)
        self.lam = require("attention.lam", lam, NonNegative)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, context: Context) -> Tensor:
        first = require_earlier(context.first_values, "neutreno")
        return softmax_attention(q, k, v, **self.masks(context)).add(first - v, alpha=self.lam)

    def attention_map(self, q: Tensor, k: Tensor, v: Tensor, context: Context) -> Tensor:
        """Softmax's. The terms that are added to its output have no weights."""
        return attention_weights(q, k, **self.masks(context))
