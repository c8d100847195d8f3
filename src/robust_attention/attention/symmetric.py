"""Softmax attention with the keys as queries: the baseline that differs from RPC in its iterations alone."""

from robust_attention.attention.registry import register
from robust_attention.attention.softmax import Softmax


@register("symmetric")
class Symmetric(Softmax):
    default_share_qk = True
    uses_queries = False
