"""What a report knows of the final runs of `tune`: their names, their budgets, and which keys were chosen for them."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from robust_attention.errors import UserError
from robust_attention.runs.commands import read_commands
from robust_attention.runs.folder import RunFolder
from robust_attention.runs.migrations import changed_attention
from robust_attention.runs.schemas import Tuning
from robust_attention.runs.settings import flatten

Tunings = dict[str, tuple[str, Tuning]]  # by name, each after the time at which `tune` last chose it


def read_tunings(folder: RunFolder) -> Tunings:
    commands = read_commands(folder.trained_run)
    return {one["name"]: (command.time, one) for command in commands for one in command.tunings}


def is_trial(folder: RunFolder) -> bool:
    try:
        return any(command.trial_of for command in read_commands(folder.trained_run))
    except (UserError, OSError):  # `read_tunings` says so.
        return False


def is_tuned(key: str, tunings: Iterable[Tuning]) -> bool:
    """Whether a setting was searched, or is an attention's option that its entry fixes. A group covers its keys."""
    own = (name.lstrip("+") for one in tunings for name in one["own_keys"])
    return any(f"{key}.".startswith(f"{name}.") for name in own)


def under_its_name(results: Mapping[str, Any], tunings: Sequence[Tuning]) -> Mapping[str, Any]:
    """For labels: a run's results with the name from its tuning file in place of all that the name stands for."""
    if not tunings:
        return results
    settings = results["settings"]
    groups = {"attention": settings["attention"] | {"name": " = ".join(one["name"] for one in tunings)}}
    groups |= {"swap": settings["swap"]} if "swap" in settings else {}
    others = flatten({key: value for key, value in settings.items() if key not in groups})
    return {
        **results,
        "settings": {key: value for key, value in others.items() if not is_tuned(key, tunings)}
        | groups
        | {"tuned": True},
        "changed_attention": [key for key in changed_attention(results) if not is_tuned(f"attention.{key}", tunings)],
    }


def superseded_names(runs: Sequence[tuple[Mapping[str, Any], Tunings]]) -> list[set[str]]:
    """For each run of one `final` folder, given with its settings, the names for which later trials chose others."""
    by_name = defaultdict(list)
    for place, (settings, tunings) in enumerate(runs):
        for name, (time, tuning) in tunings.items():
            by_name[name].append((time, place, flatten(settings), tuning))
    superseded: list[set[str]] = [set() for _ in runs]
    for name, members in by_name.items():
        searched = [tuning for *_, tuning in members]
        latest: dict[str, dict[str, Any]] = {}
        for _, place, settings, _ in sorted(members, key=lambda member: member[0], reverse=True):
            rest = sorted((key, value) for key, value in settings.items() if not is_tuned(key, searched))
            if latest.setdefault(repr(rest), settings) != settings:
                superseded[place].add(name)
    return superseded


def budget_notes(rows: Mapping[str, Sequence[Tuning]]) -> list[str]:
    """For under a table. `rows` has each row's tunings, by its name."""
    by_budget = defaultdict(list)
    for name, tunings in rows.items():
        for one in tunings:
            count = f"{one['trials']} trial{'s' * (one['trials'] > 1)}"
            by_budget[one["trials"], f"all {count} of the search" if one["is_exhaustive"] else count].append(name)
    if not by_budget:
        return []
    untuned = [name for name, tunings in rows.items() if not tunings]
    budgets = {trials for trials, _ in by_budget}
    if len(budgets) == 1:
        trials = budgets.pop()
        text = f"{trials} trial{'s' * (trials > 1)} for each {'other ' if untuned else ''}row"
    else:
        text = "; ".join(f"{count} for {', '.join(dict.fromkeys(names))}" for (_, count), names in by_budget.items())
    return [f"Not tuned: {', '.join(untuned)}."] * bool(untuned) + [f"Tuned on held-out data, with {text}."]
