"""A run's settings: all that affects its training, the seed aside, as plain nested data."""

import re
from collections.abc import Mapping
from typing import Any

from robust_attention.hashing import digest


def canonical(value: Any) -> Any:
    """One spelling of equal settings. Unset ones are dropped, so a new option leaves old hashes alone."""
    if isinstance(value, Mapping):
        return {key: canonical(inner) for key, inner in value.items() if inner is not None}
    if isinstance(value, list | tuple):
        return [canonical(inner) for inner in value]
    if isinstance(value, float) and value.is_integer():
        return int(value)
    # As JSON files hold it.
    return str(value) if isinstance(value, float) and abs(value) == float("inf") else value


def rounded(value: Any) -> Any:
    """With floats cut to 15 digits, which drops the error of a sum such as 0.1 + 0.2."""
    if isinstance(value, Mapping):
        return {key: rounded(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [rounded(inner) for inner in value]
    return float(f"{value:.15g}") if isinstance(value, float) else value


def settings_hash(settings: Mapping[str, Any]) -> str:
    return digest(canonical(settings), length=10)


def flatten(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Keys as on the command line: `optim.base_lr`."""
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {prefix + key: value}
    return flat


def spell(value: Any) -> str:
    """A value as it is typed on the command line."""
    if isinstance(value, list | tuple):
        return f"[{','.join(map(spell, value))}]"
    if value is None or isinstance(value, bool):
        return {None: "null", True: "true", False: "false"}[value]
    return str(value)


def differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    before, after = flatten(canonical(old)), flatten(canonical(new))
    return [
        f"{key} was {spell(before.get(key))} and is {spell(after.get(key))}"
        for key in before | after
        if rounded(before.get(key)) != rounded(after.get(key))
    ]


def run_differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    """Of two runs, each given by its `seed` and `settings`."""
    return differences(*({"seed": run.get("seed"), **run.get("settings", {})} for run in (old, new)))


def folder_name(words: list[str], settings: Mapping[str, Any]) -> str:
    readable = re.sub(r"[^A-Za-z0-9_.-]+", "_", "-".join(words)).replace("_-", "-").strip("_")
    return f"{readable[:100]}-{settings_hash(settings)}"
