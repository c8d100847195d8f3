"""Attention under corrupted and adversarial input."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from robust_attention.attention import register
    from robust_attention.models import load_model

__all__ = ["load_model", "register"]

# Loaded on first use, because importing torch would make `--help` take seconds.
_HOMES = {"load_model": "robust_attention.models", "register": "robust_attention.attention"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)
