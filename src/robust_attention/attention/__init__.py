"""Attention variants, and the layer that hosts them. A variant is one file; `rpc.py` shows how."""

from robust_attention.attention import (  # noqa: F401  (to register)
    diff,
    elliptical,
    fourier,
    gate,
    identity,
    neutreno,
    pid,
    primal,
    pro,
    qk_norm,
    quest,
    rkde,
    rpc,
    scaled,
    sink,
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
