"""The fields that each stored JSON file must have, so that an incomplete one is named instead of causing a crash.

A schema is a type, a list with the schema of its items, or a dict of fields. A field that ends in "?" is optional, and
the field "*" stands for every value.
"""

from types import NoneType
from typing import Any

_NUMBER = int | float
_ATTENTION = {"name": str}
_TRAINED = {"task": str, "attention": _ATTENTION, "model": dict}

STATUS = {"state": str, "error": str | NoneType, "step": int, "total_steps": int, "seed": int, "settings": _TRAINED}
_TRAINING = {
    **dict.fromkeys(("step", "total_steps", "samples"), int),
    **dict.fromkeys(("seconds", "validation_seconds", "peak_memory_mib"), _NUMBER),
    "hardware": str,
    "history": [{"step": int, "epoch": _NUMBER}],
}
_WEIGHTS = {"hash": str, "kind": str, "checkpoint": str, "chosen_on_scored_split": bool}
_RESULTS = {
    "task": str,
    "seed": int | NoneType,
    "cost": {"parameters": int, "macs": int},
    "training?": _TRAINING,
    "changed_attention?": [str],
    "suites": {"*": {"weights": _WEIGHTS}},
}
# What an attack's record keeps of each sample, by its main metric.
_ANSWERS: dict[str, Any] = {"top1": {"correct": str}, "miou": {"correct_pixels": list}}
_CODE = {**dict.fromkeys(("id", "plugins", "source", "machine"), str), "values": {"*": [_NUMBER | str]}}
IDENTITY = {"data": [str], "code": [_CODE], "edits": [_CODE], "swap": dict | NoneType, "taken_later": [str]}
CELL = {"outcome": dict, "environment": {"time": str}}
PREPARED = {
    "complete": bool,
    "shorter_side": int | NoneType,
    "shard_images": int,
    "splits": {"*": {"classes": [str], "shards": int}},
}
SLURM_JOB = dict.fromkeys(("name", "id", "command", "title"), str)
SLURM_OUTCOME = {"state": str, "detail": str}


def results_schema(results: dict[str, Any]) -> dict[str, Any]:
    settings = results.get("settings")
    is_pretrained = isinstance(settings, dict) and "pretrained" in settings
    return _RESULTS | {"settings": dict if is_pretrained else _TRAINED}


def main_metric(record: dict[str, Any]) -> str:
    """The metric that a record's plots and attacks are about. Older records do not name it."""
    if isinstance(record.get("main_metric"), str):
        return record["main_metric"]
    names = list(record["metrics"]) if isinstance(record.get("metrics"), dict) else []
    return next((name for name in ("top1", "miou", "perplexity") if name in names), names[0] if names else "")


def record_schema(record: dict[str, Any]) -> dict[str, Any]:
    """What a record needs depends on whether it is of an attack, and on its main metric."""
    main, protocol = main_metric(record), record.get("protocol")
    cell: dict[str, Any] = {"samples": int}
    if main in _ANSWERS and isinstance(record.get("metrics"), dict) and main in record["metrics"]:
        cell[main] = _NUMBER
    schema: dict[str, Any] = {
        "suite": str,
        "metrics": {"*": _NUMBER | str},
        "samples": int,
        "protocol": dict,
        "partial": bool,
        **{key: [str] for key in ("missing", "notes", "warnings")},
        "weights": _WEIGHTS,
        "cells": {"*": cell},
        "per_sample": dict,
        "requested": str,
        "environment": dict,
        "declared_metrics?": {"*": {"title": str, "lower_is_better": bool, "headline": bool}},
    }
    if isinstance(protocol, dict) and "threat" in protocol:
        per_sample = {"population": str, "indices": list | NoneType, **_ANSWERS.get(main, _ANSWERS["top1"])}
        schema["metrics"] = {main if main in _ANSWERS else "top1": _NUMBER}
        schema["cells"] = {"attacked": cell, "clean": cell}
        schema["per_sample"] = {"attacked": per_sample, "clean": per_sample}
    return schema


def first_misfit(value: Any, schema: Any, path: str = "") -> str | None:
    """The path of the first field that is missing or has the wrong type, such as `weights.hash`."""
    kind: Any = type(schema) if isinstance(schema, dict | list) else schema
    if not isinstance(value, kind):
        return path
    children = []
    if isinstance(schema, list):
        children = [(index, item, schema[0]) for index, item in enumerate(value)]
    elif isinstance(schema, dict):
        for field, inner in schema.items():
            name = field.removesuffix("?")
            if name == "*":
                children += [(key, item, inner) for key, item in value.items()]
            elif name in value:
                children.append((name, value[name], inner))
            elif name == field:
                return f"{path}.{name}".removeprefix(".")
    for name, item, inner in children:
        if misfit := first_misfit(item, inner, f"{path}.{name}".removeprefix(".")):
            return misfit
    return None
