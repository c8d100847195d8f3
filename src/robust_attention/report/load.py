"""Reads the scores in run folders, for a report or as a DataFrame, and says which of them must be left out."""

import logging
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any, Literal

from robust_attention.errors import DamagedFile, UserError, explain, some_of
from robust_attention.hashing import digest
from robust_attention.options import require
from robust_attention.report.corruptions import by_corruption
from robust_attention.report.tunings import Tunings, is_trial, read_tunings, superseded_names
from robust_attention.runs.folder import RunFolder, expand, find_runs
from robust_attention.runs.identity import Identity, code_names
from robust_attention.runs.metrics import metric_of
from robust_attention.runs.migrations import checkpoint_hashes
from robust_attention.runs.records import Record, ResultStore, kept_as, protocol_hash, unpack_predictions
from robust_attention.runs.settings import flatten, rounded, settings_hash
from robust_attention.runs.titles import score_title

if TYPE_CHECKING:
    import pandas as pd

log = logging.getLogger(__name__)

_COLUMNS = "run seed suite metric value samples score protocol weights partial lower_is_better warnings".split()  # noqa: SIM905


@dataclass(frozen=True)
class ScoredRun:
    name: str
    path: Path
    results: dict[str, Any]
    records: list[Record]  # of its current weights, oldest first
    edits: dict[str, str] = field(default_factory=dict)  # the name that all runs share for each `edited_variant`
    lost: str | None = None  # "diverged" or "failed", for a run that has no scores because of that
    tunings: Tunings = field(default_factory=dict)


class _Lost(UserError):
    def __init__(self, status: dict[str, Any]) -> None:
        super().__init__(f"failed at step {status['step']:,}. {status['error']}")
        self.status = status


def weights_name(record: Record) -> str:
    """Empty for the final raw weights."""
    weights = record["weights"]
    return f"{kept_as(weights)} EMA".strip() if weights["kind"] == "ema" else kept_as(weights)


def load_results(*runs: str | os.PathLike[str], by: Literal["class", "sample"] | None = None) -> "pd.DataFrame":
    """The scores that `report` would compare, with a row for each run, suite and metric. It imports no torch.

    Runs that are unfinished or damaged, and scores of superseded weights, are named in warnings and left out.

    Args:
        runs: run folders, folders that hold some, or globs. By default `runs`.
        by: gives a classifier's top-1 for each `cell` and `label`. With "sample" there is a row for each `sample`, with
            its `prediction`, and `value` is 100 or 0.

    Returns:
        The columns `run` (its folder), `seed`, `suite`, `metric`, `value` and `samples`. Each corruption has a metric
        of its own, such as `top1/fog`. A suite has a row for each protocol, such as each budget of an attack: `score`
        is its title, and `protocol` its hash. `weights` is `last`, `best`, `EMA` or the like. `partial`,
        `lower_is_better` and `warnings` follow, and then the run's settings under their keys, such as
        `attention.name`; `swap.name` is the variant that `eval` put in its place.
    """
    if not all(isinstance(run, str | os.PathLike) for run in runs):
        raise UserError('load_results takes folders or globs; write load_results("runs"), or load_results(*folders).')
    require("by", by, Literal["class", "sample"] | None)
    found, left_out = collect([os.fspath(run) for run in runs or ["runs"]])
    for text in left_out:
        log.warning("Left out: %s", text)
    return as_frame([(run.path, run.results, run.records) for run in found if not run.lost], by)


def as_frame(runs: Iterable[tuple[Path, Mapping[str, Any], Iterable[Record]]], by: str | None = None) -> "pd.DataFrame":
    """From each run's folder, its `results.json`, and some of its records."""
    import pandas as pd  # `report` starts faster without it.

    rows = []
    for path, results, records in runs:
        settings = {"task": results["task"], **flatten(results["settings"])}
        for record in records:
            for name, value, details in _values(record) if by is None else _accuracies(record, by, path):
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
                    "lower_is_better": metric_of(
                        record, name if name in record["metrics"] else name.partition("/")[0]
                    ).lower_is_better,
                    "warnings": " ".join(record["warnings"]),
                    **details,
                }
                # Lists become tuples, so that a frame can be grouped by any setting.
                rows.append(row | {key: tuple(one) if isinstance(one, list) else one for key, one in settings.items()})
    return pd.DataFrame(rows) if rows else pd.DataFrame(columns=_COLUMNS)


def _values(record: Record) -> Iterator[tuple[str, float, dict[str, Any]]]:
    """Each row's metric, value and further columns."""
    for name, value in record["metrics"].items():
        yield name, value, {}
    for name, part in by_corruption(record).items():
        yield name, part["metrics"][record["main_metric"]], {"samples": part["samples"]}


def _accuracies(record: Record, by: str, path: Path) -> Iterator[tuple[str, float, dict[str, Any]]]:
    for cell, stored in record["per_sample"].items():
        if "correct" not in stored or record["cells"][cell].get("reference") or record["suite"] == "worst_case":
            continue
        if "predictions" not in stored:
            log.warning(
                "Left out: %s of %s has no predictions, as in a bundle or an older run; run eval on the run.",
                score_title(record),
                path,
            )
            return
        found = unpack_predictions(stored["predictions"])
        labels, predictions = (
            [[*found["classes"], None][one] for one in found[key]] for key in ("labels", "predictions")
        )
        values = [100.0 * (one == "1") for one in stored["correct"]]
        if by == "sample":
            for place, index in enumerate(stored["indices"] or range(len(values))):
                sample = {"sample": index, "label": labels[place], "prediction": predictions[place]}
                yield "top1", values[place], {"samples": 1, "cell": cell, **sample}
            continue
        by_label = defaultdict(list)
        for label, value in zip(labels, values, strict=True):
            by_label[label].append(value)
        for label, own in sorted(by_label.items()):
            yield "top1", fmean(own), {"samples": len(own), "cell": cell, "label": label}


def collect(patterns: Sequence[str]) -> tuple[list[ScoredRun], list[str]]:
    """The runs that have scores or were lost, and a sentence on everything that gives no score."""
    for pattern in patterns:
        if not find_runs(expand(pattern), with_swaps=True):
            raise UserError(f"There is no run in {pattern}; give run folders, or a folder or glob that has some.")
    folders = find_runs((path for pattern in patterns for path in expand(pattern)), with_swaps=True)
    trials = 0
    if any(_tunings_of(folder, []) for folder in folders):  # The final runs are the result.
        others = [folder for folder in folders if not is_trial(folder)]
        folders, trials = others, len(folders) - len(others)
    paths = [os.path.abspath(folder.path) for folder in folders]  # noqa: PTH100  (links keep their names)
    top = os.path.commonpath([Path(path).parent for path in paths])
    runs, left_out = [], []
    for folder, path in zip(folders, paths, strict=True):
        name = os.path.relpath(path, top)
        damaged: list[str] = []
        tunings = _tunings_of(folder, damaged)
        try:
            results = _finished_results(folder, damaged)
            records, superseded = _split_by_weights(folder, ResultStore(folder).records(damaged), damaged)
        except (UserError, OSError) as error:
            left_out += [f"{name}: {text}" for text in (*damaged, explain(error))]
            if isinstance(error, _Lost):
                head = error.status | {"task": error.status["settings"]["task"]}
                runs.append(ScoredRun(name, folder.path.resolve(), head, [], lost=head["state"], tunings=tunings))
            continue
        left_out += [f"{name}: {text}" for text in damaged]
        if superseded:
            titles = sorted({score_title(record) for record in superseded})
            left_out.append(f"{name}: scores of superseded weights ({some_of(titles, 6)}); evaluate it again.")
        if records:
            runs.append(ScoredRun(name, folder.path.resolve(), results, records, tunings=tunings))
        elif not superseded and not damaged:
            left_out.append(f"{name}: its records/ folder is missing or empty; evaluate it again.")
    runs = _without_superseded(runs, left_out)
    if trials:
        left_out.append(f"{trials:,} trial(s) of tune; to compare those, give only their folder.")
    if all(run.lost for run in runs):
        raise UserError(f"No run has scores to compare. {some_of(left_out)}")
    _tell_apart(runs, left_out)
    return runs, left_out


def _tunings_of(folder: RunFolder, damaged: list[str]) -> Tunings:
    try:
        return read_tunings(folder)
    except (UserError, OSError) as error:
        damaged.append(explain(error))
        return {}


def _without_superseded(runs: list[ScoredRun], left_out: list[str]) -> list[ScoredRun]:
    """A larger budget may choose other settings, and leave the earlier final runs in the same `final` folder."""
    by_root, dropped = defaultdict(list), []
    for run in (run for run in runs if run.tunings):
        by_root[RunFolder(run.path).trained_run.path.parent.parent].append(run)
    for own in by_root.values():
        for run, names in zip(
            own, superseded_names([(one.results["settings"], one.tunings) for one in own]), strict=True
        ):
            for name in names:
                del run.tunings[name]
            if not run.tunings:
                left_out.append(f"{run.name}: tune has since chosen other settings for {' and '.join(sorted(names))}.")
                dropped.append(run.path)
    return [run for run in runs if run.path not in dropped]


def _tell_apart(runs: list[ScoredRun], left_out: list[str]) -> None:
    """Adds `data.digest`, `code` and `swap_code` to the settings of runs that only those set apart.

    A run that has not stored one of them is taken for the others, as long as they all agree.
    """
    identities = [_identity_of(run, left_out) for run in runs]
    by_data, by_settings = defaultdict(list), defaultdict(list)
    for run, identity in zip(runs, identities, strict=True):
        settings = run.results["settings"]
        by_data[settings.get("data", {}).get("fingerprint")].append((settings, identity))
        by_settings[settings_hash(rounded(settings))].append((run, identity))
    for members in by_data.values():
        digests = ["+".join(one[:8] for one in identity.data) or None for _, identity in members]
        # Before runs stored a digest, they turned no image unless their settings say so.
        turns = any(one.turns_images and not settings["data"].get("exif_rotation") for settings, one in members)
        if len(set(digests) if turns else set(digests) - {None}) > 1:
            for (settings, _), name in zip(members, digests, strict=True):
                if name is not None:
                    settings["data"]["digest"] = name
    for alike in by_settings.values():
        trained, swapped = [one.code for _, one in alike], [[one.swap] if one.swap else [] for _, one in alike]
        for key, names in {"code": code_names(trained), "swap_code": code_names(swapped)}.items():
            if len(set(names) - {None}) > 1:
                for (run, _), name in zip(alike, names, strict=True):
                    run.results["settings"][key] = name
        edits = [(run, edit) for run, identity in alike for edit in identity.edits]
        for (run, edit), name in zip(edits, code_names([[edit] for _, edit in edits]), strict=True):
            run.edits[edit["id"]] = str(name)


def _identity_of(run: ScoredRun, left_out: list[str]) -> Identity:
    try:
        return Identity.read(RunFolder(run.path)) or Identity()
    except (UserError, OSError) as error:
        left_out.append(f"{run.name}: {explain(error)}")
        return Identity()


def _finished_results(folder: RunFolder, damaged: list[str]) -> dict[str, Any]:
    try:
        status = folder.status()
    except DamagedFile as error:  # The results also say how far training got.
        status = None
        damaged.append(str(error))
    try:
        results = folder.results()
    except DamagedFile as error:
        raise UserError(f"{error} `eval` then writes it again, from the records.") from error
    if results is not None and results.get("plugin_helpers"):
        # Seeds that were trained with other helpers share a folder's hash, and must not share a row.
        results["settings"]["plugin_helpers"] = digest(results["plugin_helpers"], 10)
    if status is not None and status["state"] in ("failed", "diverged"):
        raise _Lost(status)
    progress = status or (results or {}).get("training")
    if progress and progress["step"] < progress["total_steps"] and (status or not _only_best(results)):
        raise UserError(f"unfinished, at step {progress['step']:,} of {progress['total_steps']:,}.")
    if results is None and status is None and not folder.last_checkpoint.is_file():
        raise UserError("its job has not started; see `robust-attention status`.")
    if results is None:
        raise UserError("not scored yet; run eval on it.")
    return results


def _only_best(results: dict[str, Any] | None) -> bool:
    """A folder with the scores of a lone best.ckpt or snapshot cannot tell how its run went on."""
    return all(kept_as(summary["weights"]) for summary in (results or {})["suites"].values())


def _split_by_weights(
    folder: RunFolder, records: list[Record], damaged: list[str]
) -> tuple[list[Record], list[Record]]:
    """Current scores, and superseded ones. Where the checkpoint is absent, the latest weights are current."""
    latest = {weights_name(one): one["weights"] for one in sorted(records, key=lambda r: r["weights"].get("step", 0))}
    hashes: dict[str, str | None] = {}
    for name, weights in latest.items():
        file = folder.trained_run.last_checkpoint.with_stem(kept_as(weights) or "last")
        hashes[name] = _trained_hash(weights)
        if file.is_file():
            try:
                hashes[name] = checkpoint_hashes(file).get(weights["kind"])
            except DamagedFile as error:
                damaged.append(str(error))
    current = [one for one in records if _trained_hash(one["weights"]) == hashes[weights_name(one)]]
    return current, [one for one in records if _trained_hash(one["weights"]) != hashes[weights_name(one)]]


def _trained_hash(weights: dict[str, Any]) -> str:
    """That of the checkpoint's weights, whatever attention they were scored with."""
    return weights.get("trained_hash", weights["hash"])
