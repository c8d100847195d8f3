"""Attention variants, and the layer that hosts them. A variant is one file; `rpc.py` shows how."""

from robust_attention.attention import (  # noqa: F401  (to register)
    elliptical,
    fourier,
    neutreno,
    pid,
    pro,
    quest,
    rkde,
    rpc,
    scaled,
    softmax,
    symmetric,
    twicing,
)
from robust_attention.attention.interface import Attended, Carry, Context, Site, Variant
from robust_attention.attention.layer import AttentionLayer
from robust_attention.attention.plan import AttentionPlan
from robust_attention.attention.registry import register, variant_class, variant_names

__all__ = [
    "Attended",
    "AttentionLayer",
    "AttentionPlan",
    "Carry",
    "Context",
    "Site",
    "Variant",
    "register",
    "variant_class",
    "variant_names",
]
