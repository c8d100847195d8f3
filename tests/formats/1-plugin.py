"""A variant in one file: softmax attention at a learnt temperature, with a gate that each query opens for itself.

robust-attention check examples/gated.py
python train.py plugins=examples/gated.py attention=gated attention.temperature=2
"""

import math

import torch
from torch import Tensor, nn

from robust_attention import register
from robust_attention.attention import Attended, Context, Site, Variant
from robust_attention.ops import softmax_attention


@register("gated")
class Gated(Variant):
    def __init__(self, site: Site, temperature: float = 1.0) -> None:
        super().__init__(site)
        self.log_temperature = nn.Parameter(torch.full((site.heads,), math.log(temperature)))
        self.gate = nn.Linear(site.head_dim, 1)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, context: Context) -> Attended:
        cooled = q / self.log_temperature.exp()[:, None, None]
        openness = self.gate(q).sigmoid()
        output = openness * softmax_attention(cooled, k, v, **self.masks(context))
        return Attended(output, statistics={"openness": openness.mean()})
