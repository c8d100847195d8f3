"""Scores against a setting that was swept, such as λ."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from robust_attention.errors import UserError
from robust_attention.report.defaults import IMPLIED
from robust_attention.report.document import Report
from robust_attention.report.experiments import Comparison, Row
from robust_attention.report.labels import differing_keys, is_hash
from robust_attention.report.statistics import Estimate
from robust_attention.runs.settings import flatten, spell


class SweepCurves(NamedTuple):
    title: str
    setting: str
    lines: dict[str, list[tuple[Any, Estimate]]]  # each model's score at each value of the setting


def is_number(value: Any) -> bool:
    return value == "inf" or (isinstance(value, int | float) and not isinstance(value, bool))


def families(comparison: Comparison, key: str) -> list[list[Row]]:
    """The groups of rows that differ in that setting alone."""
    groups = defaultdict(list)
    for row in comparison.rows:
        # A setting brings hashes and counts of its own with it, and a swap's options have two names.
        own = (key, key.replace("attention.", "swap.", 1), "data.classes")
        rest = {name: value for name, value in row.facts.items() if name not in own and not is_hash(name)}
        if key in row.facts or key.startswith("attention."):
            groups[repr(sorted(rest.items()))].append(row)
    return [rows for rows in groups.values() if len({spell(row.facts.get(key)) for row in rows}) == len(rows) > 1]


def swept_settings(report: Report, comparison: Comparison) -> list[str]:
    """`against`, or else each number that some rows differ in alone."""
    keys = [key for key in differing_keys([row.facts for row in comparison.rows]) if _is_setting(comparison, key)]
    if report.against is not None:
        return [key for key in keys if key == report.against]
    return [key for key in keys if all(is_number(row.facts.get(key, 0)) for row in comparison.rows)]


def _is_setting(comparison: Comparison, key: str) -> bool:
    is_stored = key in IMPLIED or any(
        key in flatten(row.settings) or key.startswith("attention.") for row in comparison.rows
    )
    return is_stored and not is_hash(key) and not key.startswith("swap.") and bool(families(comparison, key))


def require_swept(report: Report) -> None:
    if report.against is None or any(swept_settings(report, one) for one in report.comparisons):
        return
    keys = {
        key
        for one in report.comparisons
        for key in differing_keys([row.facts for row in one.rows])
        if _is_setting(one, key)
    }
    fix = f"choose from {', '.join(sorted(keys))}" if keys else f"sweep it, as in -m {report.against}=a,b"
    raise UserError(f"No two rows differ in {report.against} alone; {fix}.")


def sweep_curves(report: Report, comparison: Comparison) -> Iterator[SweepCurves]:
    grid = report.grids[comparison]
    for key in swept_settings(report, comparison):
        groups = families(comparison, key)
        for place, column in enumerate(grid.columns):
            lines = {}
            for rows in groups:
                found = [(row.facts.get(key), grid.entries[comparison.rows.index(row)][place]) for row in rows]
                points = [(value, entry.mean) for value, entry in found if entry]
                if len(points) > 1:
                    lines[_shared_label(rows)] = points
            if lines:
                yield SweepCurves(column.title, key, lines)


def _shared_label(rows: list[Row]) -> str:
    return " ".join(word for word in rows[0].label.split() if all(word in row.label.split() for row in rows))
