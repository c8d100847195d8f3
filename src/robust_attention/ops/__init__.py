"""Attention as pure functions of tensors.

Dimensions: B batch, H heads, N tokens, D head width. Inputs and outputs are [B, H, N, D];
`key_padding_mask` is [B, N] and true at padding.
"""

from robust_attention.ops.rpc import rpc_attention, rpc_attention_with_shrinkage
from robust_attention.ops.softmax import softmax_attention

__all__ = ["rpc_attention", "rpc_attention_with_shrinkage", "softmax_attention"]
