"""The fields of each stored JSON file. Pydantic checks them, so that an incomplete file gets a clear error."""

from collections.abc import Mapping, Sequence
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Any, NotRequired

from pydantic import ValidationError
from typing_extensions import TypedDict  # Pydantic needs this one before Python 3.12.

from robust_attention.errors import DamagedFile
from robust_attention.options import type_adapter


class _Attention(TypedDict):
    name: str


class _Settings(TypedDict):
    task: str
    attention: _Attention
    model: dict[str, Any]


class _PretrainedSettings(TypedDict):
    pretrained: Any


class Status(TypedDict):
    """`status.json`: how far training has got."""

    state: str
    error: str | None
    step: int
    total_steps: int
    seconds: NotRequired[float]
    seed: int
    settings: _Settings


class _Validation(TypedDict):
    step: int
    epoch: float


class _Progress(TypedDict):
    step: int
    total_steps: int
    samples: int
    seconds: float
    validation_seconds: float
    peak_memory_mib: float
    hardware: str
    history: list[_Validation]


class _Cost(TypedDict):
    parameters: int
    macs: int


class _Weights(TypedDict):
    hash: str
    kind: str
    checkpoint: str
    chosen_on_scored_split: bool


class _Summary(TypedDict):
    weights: _Weights


class Results(TypedDict):
    """`results.json`: the model, and each suite's latest score."""

    task: str
    seed: int | None
    settings: _Settings | _PretrainedSettings
    cost: _Cost
    training: NotRequired[_Progress]
    changed_attention: NotRequired[list[str]]
    suites: dict[str, _Summary]


class _DeclaredMetric(TypedDict):
    title: str
    lower_is_better: bool
    headline: bool


class _CellSummary(TypedDict):
    samples: int


class StoredRecord(TypedDict):
    """A file in `records/`."""

    suite: str
    metrics: dict[str, float | str]  # JSON holds an infinity as text.
    declared_metrics: NotRequired[dict[str, _DeclaredMetric]]
    samples: int
    protocol: dict[str, Any]
    partial: bool
    missing: list[str]
    notes: list[str]
    warnings: list[str]
    weights: _Weights
    cells: dict[str, _CellSummary]
    per_sample: dict[str, Any]
    requested: str
    environment: dict[str, Any]


def fields_for_metric(record: Mapping[str, Any], metric: str) -> dict[tuple[str, ...], Any]:
    """The further fields that a record needs for its main metric, with their types."""
    needed: dict[tuple[str, ...], Any] = {}
    if metric in ("top1", "miou") and metric in record["metrics"]:
        needed = {("cells", name, metric): float for name in record["cells"]}
    if "threat" in record["protocol"]:
        metric, answers = ("miou", {"correct_pixels": list}) if metric == "miou" else ("top1", {"correct": str})
        needed["metrics", metric] = float
        for cell in ("attacked", "clean"):
            needed["cells", cell, metric] = float
            for name, kind in {"population": str, "indices": list | None, **answers}.items():
                needed["per_sample", cell, name] = kind
    return needed


class _Fate(TypedDict):
    broken_by: str | None
    prediction: int
    no_gradient: bool | None
    clean_margin: float
    lowest_margin: float
    forward_passes: int
    backward_passes: int


class StoredFates(TypedDict):
    """What an unfinished attack has found, in a folder under `cells/`."""

    fates: dict[str, _Fate]


class _Environment(TypedDict):
    time: str


class StoredCell(TypedDict):
    """A file in `cells/`."""

    outcome: dict[str, Any]
    environment: _Environment


class _Code(TypedDict):
    id: str
    plugins: str
    source: str
    machine: str
    values: dict[str, list[float | str]]


class StoredIdentity(TypedDict):
    """`identity.json`."""

    data: list[str]
    code: list[_Code]
    edits: list[_Code]
    swap: dict[str, Any] | None
    taken_later: list[str]


class Tuning(TypedDict):
    """How `tune` chose the settings of a final run."""

    name: str  # under `variants` in its file
    trials: int  # with those of earlier searches in the same folder
    is_exhaustive: bool  # whether those were all the settings that there are
    keys: list[str]  # that were searched
    own_keys: list[str]  # those, and the attention's options that its entry fixes


class _Command(TypedDict):
    name: str
    line: list[str]
    overrides: list[str]
    suites: list[str]
    tunings: list[Tuning]
    trial_of: list[str]
    files: dict[str, str]
    cwd: str
    time: str


class Commands(TypedDict):
    """`commands.json`."""

    commands: list[_Command]


class StoredWaitingJob(TypedDict):
    command: _Command
    run: str | None
    error: str | None


class _PreparedSplit(TypedDict):
    classes: list[str]
    shards: int


class PreparedManifest(TypedDict):
    complete: bool
    shorter_side: int | None
    shard_images: int
    splits: dict[str, _PreparedSplit]


class SlurmJob(TypedDict):
    name: str
    id: str
    command: str
    title: str


class SlurmOutcome(TypedDict):
    state: str
    detail: str


def require_fields(file: Path, content: Any, schema: Any, place: Sequence[str] = ()) -> None:
    """`place` is the path of keys to the part of `content` that `schema` describes."""
    try:
        type_adapter(schema).validate_python(reduce(getitem, place, content), strict=True)
    except ValidationError as error:
        # Pydantic also names the member of a union that it has tried.
        inner = [part for part in error.errors()[0]["loc"] if part not in ("float", "str", "_Settings")]
        raise _incomplete(file, [*place, *inner]) from error
    except (KeyError, TypeError) as error:
        raise _incomplete(file, place) from error


def _incomplete(file: Path, place: Sequence[Any]) -> DamagedFile:
    return DamagedFile(f"{file} is incomplete (it has no valid '{'.'.join(map(str, place))}'); restore or delete it.")
