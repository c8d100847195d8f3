"""Primal-Attention (arXiv:2305.19798): attention as a kernel SVD, which an auxiliary loss enforces.

With X′ the layer's input at n evenly spaced tokens, e = Q̂X′ᵀWₑ and r = K̂X′ᵀWᵣ. The output is a linear map of [e, r].
"""

import torch
from torch import Tensor, nn

from robust_attention.attention.interface import Attended, Context, Site, Variant
from robust_attention.attention.registry import register
from robust_attention.ops.arguments import at_least_float32, prepare, unit_length
from robust_attention.options import Count, NonNegative, require


@register("primal")
class Primal(Variant):
    default_layers = "last"
    position_bound = ("w_e", "w_r")
    positions: Tensor

    def __init__(self, site: Site, rank: int = 96, eta: float = 0.05) -> None:
        super().__init__(site)
        require("attention.rank", rank, Count)
        self.eta = require("attention.eta", eta, NonNegative)
        count = min(site.tokens, 10 * rank)
        self.register_buffer("positions", torch.linspace(0, site.tokens - 1, count).long(), persistent=False)
        self.w_e, self.w_r = (
            nn.Parameter(torch.stack([nn.init.orthogonal_(torch.empty(count, rank)) for _ in range(site.heads)]))
            for _ in range(2)
        )
        self.lam = nn.Parameter(torch.rand(site.heads, 1, rank))
        self.out = nn.Linear(2 * rank, site.head_dim)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, context: Context) -> tuple[Attended, Tensor]:
        assert context.layer_input is not None
        padding, x = context.key_padding_mask, context.layer_input.unflatten(2, (self.site.heads, -1)).transpose(1, 2)
        q, k, v, x = prepare(padding, q=q, k=k, v=v, layer_input=x)  # Padding is 0 in each, and so in e and r.
        e, r = self._scores(q, x, self.w_e), self._scores(k, x, self.w_r)
        output = self.out(torch.cat([e, r], 3)) + 0 * v  # DistributedDataParallel refuses an unused projection.

        tokens = len(q) * q.shape[2] if padding is None else (~padding).sum().clamp(min=1)
        variance = sum((self.lam * at_least_float32(one)).square().sum() for one in (e, r)) / (2 * tokens)
        objective = (variance - (self.w_e * self.w_r).sum()) / self.site.heads
        # The model adds up its layers' losses, so each gives the change in the mean over the layers so far.
        losses = self.eta * objective.square()[None]
        if context.state is not None:
            losses = torch.cat([context.state, losses])
        change = losses.mean() - (0 if context.state is None else context.state.mean())
        return Attended(output, {"objective": objective}, change), losses

    def _scores(self, features: Tensor, x: Tensor, weight: Tensor) -> Tensor:
        """In a causal layer, each token uses those of the n tokens that are not after it."""
        tokens = x.shape[2]
        chosen = x[:, :, self.positions.clamp(max=tokens - 1)] * (self.positions < tokens)[:, None]
        if not self.site.causal:
            return unit_length(features) @ (chosen.mT @ weight)
        is_visible = self.positions <= torch.arange(tokens, device=x.device)[:, None]
        return ((unit_length(features) @ chosen.mT) * is_visible) @ weight
