"""Attention with a sink, as in gpt-oss: wᵢⱼ = exp(sᵢⱼ) / (exp(b) + Σₘ exp(sᵢₘ)), with a learnt b for each head."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from robust_attention.attention.interface import Context, Site, Variant
from robust_attention.attention.registry import register
from robust_attention.ops import attention_weights, softmax_attention
from robust_attention.options import require

# One token in front, and features behind. The fused kernels want a multiple of 8 features.
_ROOM = (0, 8, 1, 0)


@register("sink")
class Sink(Variant):
    works_with_cache = True

    def __init__(self, site: Site, start_as_softmax: bool = False) -> None:
        super().__init__(site)
        self.logit = nn.Parameter(torch.zeros(site.heads))
        # b = −∞ would give softmax too, and could never learn. This mixes the two outputs, at twice the work.
        starts_off = require("attention.start_as_softmax", start_as_softmax, bool)
        self.strength = nn.Parameter(torch.zeros(site.heads)) if starts_off else None

    def forward(self, q: Tensor, k: Tensor, v: Tensor, context: Context) -> Tensor:
        q_sink, k_sink, options = self._with_sink(q, k, context)
        output = softmax_attention(q_sink, k_sink, pad(v, _ROOM), **options)[:, :, 1:, : v.shape[3]]
        if self.strength is None:
            return output
        return self._mixed(softmax_attention(q, k, v, **self.masks(context)), output)

    def attention_map(self, q: Tensor, k: Tensor, v: Tensor, context: Context) -> Tensor:
        """A row sums to less than 1, since the rest goes to the sink."""
        q_sink, k_sink, options = self._with_sink(q, k, context)
        weights = attention_weights(q_sink, k_sink, **options)[:, :, 1:, 1:]
        return (
            weights if self.strength is None else self._mixed(attention_weights(q, k, **self.masks(context)), weights)
        )

    def _with_sink(self, q: Tensor, k: Tensor, context: Context) -> tuple[Tensor, Tensor, dict[str, Any]]:
        """Puts one more token in front. Its key is b in a new feature, in which every query is 1."""
        scale, width, padding = q.shape[3] ** -0.5, q.shape[3], context.key_padding_mask
        q, k = pad(q, _ROOM, value=1), pad(k, _ROOM)
        k[:, :, 0, width] = (self.logit / scale).to(k.dtype)
        padding = None if padding is None else pad(padding, (1, 0))
        return q, k, self.masks(context) | {"key_padding_mask": padding, "scale": scale}

    def _mixed(self, plain: Tensor, with_sink: Tensor) -> Tensor:
        assert self.strength is not None
        return plain.lerp(with_sink, self.strength.to(plain.dtype)[:, None, None])
