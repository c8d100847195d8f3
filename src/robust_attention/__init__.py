"""Attention under corrupted and adversarial input."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from robust_attention.attention import register
    from robust_attention.models import load_model
    from robust_attention.models.swap import swap_attention
    from robust_attention.robustness.suites import register_suite

__all__ = ["load_model", "register", "register_suite", "swap_attention"]

# Loaded on first use, because importing torch would make `--help` take seconds.
_HOMES = {
    "load_model": "robust_attention.models",
    "register": "robust_attention.attention",
    "register_suite": "robust_attention.robustness.suites",
    "swap_attention": "robust_attention.models.swap",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)
