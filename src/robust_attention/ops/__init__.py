"""Attention as pure functions of tensors.

Dimensions: B batch, H heads, N tokens, D head width. Inputs and outputs are [B, H, N, D];
`key_padding_mask` is [B, N] and true at padding.
"""

from robust_attention.ops.elliptical import elliptical_attention
from robust_attention.ops.fourier import fourier_attention
from robust_attention.ops.pro import pro_attention
from robust_attention.ops.rpc import rpc_attention, rpc_attention_with_shrinkage
from robust_attention.ops.scaled import scaled_attention
from robust_attention.ops.softmax import attention_weights, softmax_attention, visible_keys
from robust_attention.ops.twicing import twicing_attention

__all__ = [
    "attention_weights",
    "elliptical_attention",
    "fourier_attention",
    "pro_attention",
    "rpc_attention",
    "rpc_attention_with_shrinkage",
    "scaled_attention",
    "softmax_attention",
    "twicing_attention",
    "visible_keys",
]
