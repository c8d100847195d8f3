"""Scores as a pandas DataFrame."""

import logging
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from robust_attention.errors import UserError
from robust_attention.report.load import collect, weights_name
from robust_attention.runs.metrics import metric_of
from robust_attention.runs.records import Record, protocol_hash
from robust_attention.runs.settings import flatten
from robust_attention.runs.titles import score_title

log = logging.getLogger(__name__)

_COLUMNS = "run seed suite metric value samples score protocol weights partial lower_is_better warnings".split()  # noqa: SIM905


def load_results(*runs: str | os.PathLike[str]) -> pd.DataFrame:
    """The scores that `report` would compare, with a row for each run, suite and metric. It imports no torch.

    Runs that are unfinished or damaged, and scores of superseded weights, are named in warnings and left out.

    Args:
        runs: run folders, folders that hold some, or globs. By default `runs`.

    Returns:
        The columns `run` (its folder), `seed`, `suite`, `metric`, `value` and `samples`. A suite has a row for each
        protocol, such as each budget of an attack: `score` is its title, and `protocol` its hash. `weights` is `last`,
        `best`, `EMA` or the like. `partial`, `lower_is_better` and `warnings` follow, and then the run's settings
        under their keys, such as `attention.name`; `swap.name` is the variant that `eval` put in its place.
    """
    if not all(isinstance(run, str | os.PathLike) for run in runs):
        raise UserError('load_results takes folders or globs; write load_results("runs"), or load_results(*folders).')
    found, _, left_out = collect([os.fspath(run) for run in runs or ["runs"]])
    for text in left_out:
        log.warning("Left out: %s", text)
    return as_frame((run.path, run.results, run.records) for run in found)


def as_frame(runs: Iterable[tuple[Path, Mapping[str, Any], Iterable[Record]]]) -> pd.DataFrame:
    """From each run's folder, its `results.json`, and some of its records."""
    rows = []
    for path, results, records in runs:
        settings = {"task": results["task"], **flatten(results["settings"])}
        for record in records:
            for name, value in record["metrics"].items():
                row = {
                    "run": str(path),
                    "seed": results["seed"],
                    "suite": record["suite"],
                    "metric": name,
                    "value": float(value),
                    "samples": record["samples"],
                    "score": score_title(record),
                    "protocol": protocol_hash(record),
                    "weights": weights_name(record) or "last",
                    "partial": record["partial"],
                    "lower_is_better": metric_of(record, name).lower_is_better,
                    "warnings": " ".join(record["warnings"]),
                }
                # Lists become tuples, so that a frame can be grouped by any setting.
                rows.append(row | {key: tuple(one) if isinstance(one, list) else one for key, one in settings.items()})
    return pd.DataFrame(rows) if rows else pd.DataFrame(columns=_COLUMNS)
