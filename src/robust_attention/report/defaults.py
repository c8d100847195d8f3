"""What a setting is when nobody sets it, read from `conf/` without Hydra."""

import re
from collections.abc import Mapping
from contextlib import suppress
from fractions import Fraction
from functools import cache
from typing import Any

from robust_attention.runs.settings import flatten, spell
from robust_attention.version import group_choices, read_shipped_config

# What `null` stands for in the config.
IMPLIED = {
    "data.contamination": 0,
    "data.contamination_type": "patches",
    "data.contamination_severity": 3,
    "data.label_noise": 0,
    "data.seed": 0,
    "adversarial.eps": 0,
    "adversarial.steps": 2,
    "adversarial.val_steps": 10,
    "adversarial.monitor": "val/robust_top1",
}
GROUPS = ("model", "augment", "optim")


def is_same(value: Any, other: Any) -> bool:
    """Either may be text as a person types it: 4 is 4.0, 1e-3 is 0.001, and 4/255 is that share."""
    texts = [spell(one).replace(" ", "") for one in (value, other)]
    if any(text.startswith("[") for text in texts):  # One value may stand for a list of one.
        own, theirs = (re.sub(r"[\[\]]", "", text).split(",") for text in texts)
        return len(own) == len(theirs) and all(map(is_same, own, theirs))
    with suppress(ValueError, ZeroDivisionError, OverflowError):
        return _number(texts[0]) == _number(texts[1])
    return texts[0] == texts[1]


def _number(text: str) -> float:
    above, slash, below = text.partition("/")
    return float(Fraction(above) / Fraction(below)) if slash else float(text)


@cache
def group_config(group: str, choice: str) -> dict[str, Any]:
    """A shipped file with those that it extends, under keys such as `model.width`."""
    content, found = read_shipped_config(f"{group}/{choice}.yaml"), dict[str, Any]()
    for parent in content.pop("defaults", []):
        if isinstance(parent, str) and parent != "_self_":
            found |= group_config(group, parent)
    return found | flatten(content, f"{group}.")


def has_choice(settings: Mapping[str, Any], group: str, choice: str) -> bool:
    """Whether flat settings are those of a shipped file, such as `model=deit_small`."""
    if choice not in group_choices(group):
        return False
    wanted = group_config(group, choice).items()
    return all(is_same(settings.get(key), value) for key, value in wanted if key in settings or value)


@cache
def task_defaults(task: str) -> dict[str, Any]:
    """Of a plug-in's task, only those that all tasks share."""
    base = read_shipped_config("train.yaml")
    own = read_shipped_config(f"task/{task}.yaml") if task in group_choices("task") else {}
    choices: dict[str, Any] = {}
    for entry in (*base.pop("defaults"), *own.pop("defaults", [])):
        if isinstance(entry, dict):
            choices |= {key.removeprefix("override /"): choice for key, choice in entry.items()}
    found = flatten(base)
    for group in (*GROUPS, "data", "trainer"):
        if own and choices.get(group):
            found |= group_config(group, choices[group])
    return found | flatten(own) | IMPLIED
