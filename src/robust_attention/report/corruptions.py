"""The parts of a score whose cells are named `<corruption>/<severity>`, or `<fill>/<share>` for patches."""

import re
from collections.abc import Collection, Sequence
from statistics import fmean
from typing import NamedTuple

from robust_attention.runs.metrics import ALEXNET_ERRORS
from robust_attention.runs.records import Record

_STANDARD = tuple(ALEXNET_ERRORS)
# As Hendrycks and Dietterich group them.
CORRUPTION_GROUPS = {
    "noise": _STANDARD[:3],
    "blur": _STANDARD[3:7],
    "weather": _STANDARD[7:11],
    "digital": _STANDARD[11:],
    "standard": _STANDARD,
    "extra": ("speckle_noise", "gaussian_blur", "spatter", "saturate"),
}


class GridCell(NamedTuple):
    name: str
    corruption: str
    severity: float


def grid_of(record: Record) -> list[GridCell]:
    """Empty for any other score."""
    names = [name for name, cell in record["cells"].items() if not cell.get("reference")]
    found = [re.fullmatch(r"(.+)/(\d+(?:\.\d+)?(?:e-\d+)?)", name) for name in names]
    return [GridCell(one[0], one[1], float(one[2])) for one in found if one] if all(found) else []


def choose_cells(record: Record, corruptions: Sequence[str], severities: Collection[float]) -> list[GridCell]:
    """Those corruptions or groups at those severities; by default all. Empty if the record lacks one of them."""
    grid = grid_of(record)
    present = dict.fromkeys(cell.corruption for cell in grid)
    wanted = {
        name for one in corruptions for name in ([one] if one in present else CORRUPTION_GROUPS.get(one, [one]))
    } or present
    chosen = [cell for cell in grid if cell.corruption in wanted and (not severities or cell.severity in severities)]
    is_whole = len(chosen) == len(wanted) * len(set(severities)) if severities else set(wanted) <= present.keys()
    return chosen if is_whole else []


def part_of(record: Record, cells: Sequence[GridCell]) -> Record:
    """The record as if only those cells had been scored. It has the metrics that each of them has, and perhaps mCE."""
    own = {cell.name: record["cells"][cell.name] for cell in cells}
    shared = [name for name in record["metrics"] if all(name in cell for cell in own.values())]
    metrics = {name: fmean(float(cell[name]) for cell in own.values()) for name in shared}
    corruptions = {cell.corruption for cell in cells}
    # AlexNet's errors are known only as means over all five severities.
    if "mce" in record["metrics"] and corruptions <= ALEXNET_ERRORS.keys() and len(cells) == 5 * len(corruptions):
        metrics["mce"] = 100 * fmean((100 - own[one.name]["top1"]) / ALEXNET_ERRORS[one.corruption] for one in cells)
    return record | {"cells": own, "metrics": metrics, "samples": sum(cell["samples"] for cell in own.values())}


def corruptions_of(record: Record) -> list[str]:
    """Those that each have the record's main metric."""
    grid = grid_of(record)
    has_metric = all(record["main_metric"] in record["cells"][cell.name] for cell in grid)
    return list(dict.fromkeys(cell.corruption for cell in grid)) if has_metric else []


def by_corruption(record: Record) -> dict[str, Record]:
    """Each corruption's part, under the name of its score, such as `top1/fog`."""
    return {
        f"{record['main_metric']}/{name}": part_of(record, choose_cells(record, [name], []))
        for name in corruptions_of(record)
    }
