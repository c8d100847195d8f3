"""Reads what earlier releases stored. Only a run that lacks what is worked out here makes `report` import torch."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from robust_attention.errors import UserError
from robust_attention.runs.folder import read_summary


def main_metric(record: dict[str, Any]) -> str:
    """The metric that a record's plots and attacks are about. Older records do not name it."""
    if isinstance(record.get("main_metric"), str):
        return record["main_metric"]
    names = list(record["metrics"]) if isinstance(record.get("metrics"), dict) else []
    return next((name for name in ("top1", "miou", "perplexity") if name in names), names[0] if names else "")


def checkpoint_hashes(file: Path) -> dict[str, str]:
    if (summary := read_summary(file)) is not None:
        return summary["hashes"]
    from robust_attention.runs.checkpoints import stored_hashes

    return stored_hashes(file)


def changed_attention(results: Mapping[str, Any]) -> list[str]:
    """The `attention.*` options of a run that differ from its variant's defaults."""
    settings = results["settings"]
    if "changed_attention" in results or "pretrained" in settings:
        return results.get("changed_attention", [])
    from robust_attention.attention.plan import AttentionPlan, EncoderDecoderPlan

    attention = settings["attention"]
    depths = [settings["model"][key] for key in ("depth", "decoder_depth") if key in settings["model"]]
    try:
        plan: Any = EncoderDecoderPlan if len(depths) == 2 else AttentionPlan
        return list(plan(*depths, **attention).changed_settings())
    except (UserError, TypeError):  # The variant is not installed here, so its defaults are unknown.
        return [key for key in attention if key != "name"]
