"""Softmax attention with 2-D rotary positions: the axial form of Heo et al., arXiv:2403.13298.

robust-attention check examples/rope.py
python train.py plugins=examples/rope.py attention=rope
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from robust_attention import UserError, register
from robust_attention.attention import Context, Site, Variant
from robust_attention.ops import softmax_attention


@register("rope")
class Rope(Variant):
    def __init__(self, site: Site, base: float = 100.0) -> None:
        super().__init__(site)
        if site.grid is None or site.head_dim % 4:
            raise UserError("rope needs an image's patches, and heads whose width is a multiple of 4.")
        rows, columns = torch.cartesian_prod(*map(torch.arange, site.grid)).T
        rates = base ** -(torch.arange(0, site.head_dim, 4) / site.head_dim)
        angles = torch.cat([columns[:, None] * rates, rows[:, None] * rates], 1)  # [patches, pairs of features]
        # Other tokens, such as the class token, are not rotated.
        angles = pad(angles, (0, 0, site.prefix_tokens, site.tokens - site.prefix_tokens - len(angles)))
        self.register_buffer("angles", angles, persistent=False)

    def rotated(self, x: Tensor) -> Tensor:
        even, odd, cos, sin = x[..., 0::2], x[..., 1::2], self.angles.cos(), self.angles.sin()
        return torch.stack([even * cos - odd * sin, even * sin + odd * cos], -1).flatten(-2).to(x.dtype)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, context: Context) -> Tensor:
        return softmax_attention(self.rotated(q), self.rotated(k), v, **self.masks(context))
