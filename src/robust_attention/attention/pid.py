"""PIDformer (Nguyen, Uribe, Nguyen and Baraniuk, ICML 2024): a PID controller steers the values across the layers."""

from torch import Tensor

from robust_attention.attention.interface import Context, Site, Variant, require_earlier
from robust_attention.attention.registry import register
from robust_attention.ops import attention_weights, softmax_attention
from robust_attention.options import NonNegative, require


@register("pid")
class PID(Variant):
    works_with_cache = True
    first_layer = 1

    def __init__(self, site: Site, p: float = 0.8, i: float = 0.5, d: float = 0.05, beta: float = 0.1) -> None:
        super().__init__(site)
        self.p = require("attention.p", p, NonNegative)
        self.i = require("attention.i", i, NonNegative)
        self.d = require("attention.d", d, NonNegative)
        self.beta = require("attention.beta", beta, NonNegative)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, context: Context) -> tuple[Tensor, Tensor]:
        error = self.beta * require_earlier(context.first_values, "pid") - v
        integral = error if context.state is None else context.state + error
        derivative = require_earlier(context.previous_values, "pid") - v  # The reference cancels.
        output = softmax_attention(q, k, v, **self.masks(context))
        return output.add(error, alpha=self.p).add(integral, alpha=self.i).add(derivative, alpha=self.d), integral

    def attention_map(self, q: Tensor, k: Tensor, v: Tensor, context: Context) -> Tensor:
        """Softmax's. The terms that are added to its output have no weights."""
        return attention_weights(q, k, **self.masks(context))
