"""Attention variants, and the layer that hosts them. A variant is one file; `rpc.py` shows how."""

from robust_attention.attention import elliptical, fourier, rpc, scaled, softmax, symmetric  # noqa: F401  (to register)
from robust_attention.attention.interface import Attended, Context, Site, Variant
from robust_attention.attention.layer import AttentionLayer
from robust_attention.attention.plan import AttentionPlan
from robust_attention.attention.registry import register, variant_class, variant_names

__all__ = [
    "Attended",
    "AttentionLayer",
    "AttentionPlan",
    "Context",
    "Site",
    "Variant",
    "register",
    "variant_class",
    "variant_names",
]
