"""ProAttention (arXiv:2410.23182), with the published defaults. It has no parameters, so it fits a trained model."""

from torch import Tensor

from robust_attention.attention.interface import Attended, Context, Site, Variant
from robust_attention.attention.registry import register
from robust_attention.ops import pro
from robust_attention.ops.softmax import visible_keys


@register("pro")
class Pro(Variant):
    works_with_cache = True

    def __init__(
        self,
        site: Site,
        penalty: str = "mcp",
        iterations: int = 3,
        gamma: float = 4.0,
        delta: float = 4.0,
        eps: float = 0.01,
        step: float = 1.0,
        detach: bool = False,
    ) -> None:
        super().__init__(site)
        self.options = pro.ProOptions(penalty, iterations, gamma, delta, eps, step, detach)
        self.options.check("attention.")
        if detach:
            self.detached_inputs = ("q", "k", "v")

    def forward(self, q: Tensor, k: Tensor, v: Tensor, context: Context) -> Attended:
        output, share = pro.attend(q, k, v, self.options, **self.masks(context))
        return Attended(output, {"clipped_share": share})

    def attention_map(self, q: Tensor, k: Tensor, v: Tensor, context: Context) -> Tensor:
        visible = visible_keys(q, k, causal=self.site.causal, key_padding_mask=context.key_padding_mask)
        return pro.final_weights(q, k, v, visible, self.options)[0].to(v.dtype)
