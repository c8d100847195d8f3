"""Attention under corrupted and adversarial input."""

import importlib
from typing import TYPE_CHECKING, Any

from robust_attention.version import CONF

if TYPE_CHECKING:
    from robust_attention.analysis.layer_statistics import layer_statistics
    from robust_attention.api import evaluate, train
    from robust_attention.attention import register
    from robust_attention.attention.maps import attention_maps
    from robust_attention.errors import UserError
    from robust_attention.models import load_model, register_backbone
    from robust_attention.models.hf.loading import from_pretrained
    from robust_attention.models.swap import swap_attention
    from robust_attention.report.load import load_results
    from robust_attention.robustness.suites import register_suite
    from robust_attention.runs.metrics import register_metric
    from robust_attention.tasks import register_task

__all__ = [
    "CONFIG_DIR",
    "UserError",
    "attention_maps",
    "evaluate",
    "from_pretrained",
    "layer_statistics",
    "load_model",
    "load_results",
    "register",
    "register_backbone",
    "register_metric",
    "register_suite",
    "register_task",
    "swap_attention",
    "train",
]

CONFIG_DIR = str(CONF)  # for `hydra.initialize_config_dir`

# Loaded on first use, because importing torch would make `--help` take seconds.
_HOMES = {
    "UserError": "errors",
    "attention_maps": "attention.maps",
    "evaluate": "api",
    "from_pretrained": "models.hf.loading",
    "layer_statistics": "analysis.layer_statistics",
    "load_model": "models",
    "load_results": "report.load",
    "register": "attention",
    "register_backbone": "models",
    "register_metric": "runs.metrics",
    "register_suite": "robustness.suites",
    "register_task": "tasks",
    "swap_attention": "models.swap",
    "train": "api",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
