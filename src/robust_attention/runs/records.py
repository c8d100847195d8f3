"""A run's scores on disk: finished cells, one record for each score, and the summary in `results.json`."""

import base64
import json
import logging
import re
import shutil
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NotRequired, TypedDict, cast

from filelock import FileLock
from PIL import Image

from robust_attention.errors import DamagedFile
from robust_attention.files import ABANDONED_SECONDS, atomic_write, remove_partial_files
from robust_attention.hashing import digest
from robust_attention.runs import schemas
from robust_attention.runs.folder import RunFolder, read_versioned, unless_damaged, write_versioned
from robust_attention.runs.identity import Identity
from robust_attention.runs.migrations import main_metric
from robust_attention.runs.settings import canonical

log = logging.getLogger(__name__)

# Each of these is part of a kind of warning in a record.
HIDDEN_GRADIENTS = "Gradients may be hidden: "
RANDOM_MODEL = "The model gives different outputs for one input"
MISLED_QUERIES = "misleads an attack that goes by its answers"
AT_CHANCE = "no better than chance"
SEEN_IMAGES = "The model was trained on some or all of the scored images, which flatters it."
_FLATTERING = (HIDDEN_GRADIENTS, MISLED_QUERIES, "The scored split is the training", SEEN_IMAGES)

_STOP_AT_FIRST_ERROR = ("spsa", "square", "autoattack", "cw", "patch_fool")


class Record(TypedDict):
    """One score: some weights on one suite, under one protocol. A trial may add fields of its own."""

    suite: str
    metrics: dict[str, float]
    main_metric: str
    declared_metrics: NotRequired[dict[str, dict[str, Any]]]  # the title and direction of a plug-in's metrics
    samples: int
    protocol: dict[str, Any]
    partial: bool
    missing: list[str]
    notes: list[str]
    warnings: list[str]
    class_guess: NotRequired[str]
    population: NotRequired[str]  # of an attack: a digest of the whole split
    weights: dict[str, Any]
    cells: dict[str, dict[str, Any]]
    class_iou: NotRequired[dict[str, float | None]]
    per_sample: dict[str, dict[str, Any]]
    requested: str
    environment: dict[str, Any]


def protocol_hash(record: Mapping[str, Any]) -> str:
    return digest(canonical(record["protocol"]), 8)


def has_warning(record: Record, *kinds: str) -> bool:
    return any(kind in text for text in record["warnings"] for kind in kinds)


def is_flattered(record: Record) -> bool:
    """Whether the score is likely better than the model, so that it must win nothing."""
    return has_warning(record, *_FLATTERING)


def with_meaningful_metrics(record: Record) -> Record:
    """Without top-5 of five classes or fewer, and without what an attack that stops early leaves to chance."""
    protocol, dropped = record["protocol"], set()
    if isinstance(protocol.get("classes"), int) and protocol["classes"] <= 5:
        dropped = {"top5"}
    if record["suite"] in _STOP_AT_FIRST_ERROR and "plugin" not in protocol:
        dropped = {"top5", "ece"}

    def kept(values: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in values.items() if name not in dropped or name == record["main_metric"]}

    return record | {"metrics": kept(record["metrics"]), "cells": {k: kept(one) for k, one in record["cells"].items()}}


def pack_predictions(classes: Sequence[str], labels: Iterable[int], predictions: Iterable[int]) -> str:
    """As zlib-compressed JSON in base64, which keeps ImageNet-C's 3,750,000 in a few megabytes.

    `labels` and `predictions` count among `classes`. A prediction is -1 where the logits were not finite.
    """
    content = {"classes": list(classes), "labels": [*map(int, labels)], "predictions": [*map(int, predictions)]}
    return base64.b64encode(zlib.compress(json.dumps(content, separators=(",", ":")).encode())).decode()


def unpack_predictions(packed: str) -> dict[str, list[Any]]:
    return json.loads(zlib.decompress(base64.b64decode(packed)))


def kept_as(weights: dict[str, Any]) -> str:
    """Either "best", an epoch's snapshot such as "epoch10", or nothing for the latest weights."""
    snapshot = re.fullmatch(r"(epoch\d+)\.ckpt", weights["checkpoint"])
    return "best" if weights.get("chosen_by") else snapshot[1] if snapshot else ""


@dataclass(frozen=True)
class ResultStore:
    folder: RunFolder

    def require_owner(self, run: dict[str, Any]) -> None:
        """Two models' scores never share a folder."""
        # Either file tells whose folder it is, so only the last one left must be whole.
        status = unless_damaged(self.folder.status) if self.folder.results_file.is_file() else self.folder.status()
        owner = status or self.folder.results()
        if owner is not None:
            self.folder.require_same_run(owner, run)

    def add_identity(self, identity: Identity) -> None:
        """Stores what the folder does not know yet."""
        self.folder.path.mkdir(parents=True, exist_ok=True)
        with FileLock(self.folder.results_lock):
            stored = unless_damaged(partial(Identity.read, self.folder))
            if (merged := identity if stored is None else stored.merged(identity)) != stored:
                merged.write(self.folder)

    def read_cell(self, key: str) -> dict[str, Any] | None:
        file = self.cell_file(key)
        return unless_damaged(partial(read_versioned, file, schemas.StoredCell)) if file.is_file() else None

    def write_cell(self, key: str, content: dict[str, Any]) -> None:
        write_versioned(self.cell_file(key), content)
        shutil.rmtree(self.progress_folder(key), ignore_errors=True)

    def write_picture(self, name: str, picture: Image.Image) -> str:
        """Its path within the run's folder."""
        path = f"pictures/{name}.png"
        with atomic_write(self.folder.path / path) as stream:
            picture.save(stream, "PNG")
        return path

    def cell_file(self, key: str) -> Path:
        return self.folder.path / "cells" / f"{key}.json"

    def progress_folder(self, key: str) -> Path:
        return self.folder.path / "cells" / key

    def records(self, left_out: list[str] | None = None) -> list[Record]:
        """The one that was last asked for comes last. Damaged files are named in `left_out`, or else in a warning."""
        records = []
        for file in sorted((self.folder.path / "records").glob("[!.]*.json")):
            try:
                records.append(self._read_record(file))
            except DamagedFile as error:
                if left_out is None:
                    log.warning("Left out: %s", error)
                else:
                    left_out.append(str(error))
        return sorted(records, key=lambda record: record["requested"])

    def has_random_model(self) -> bool:
        return any(has_warning(record, RANDOM_MODEL) for record in self.records())

    def _read_record(self, file: Path) -> Record:
        record = read_versioned(file, schemas.StoredRecord)
        for place, kind in schemas.fields_for_metric(record, main_metric(record)).items():
            schemas.require_fields(file, record, kind, place)
        if not record["metrics"] or not record["cells"] or protocol_hash(record) not in file.name:
            raise DamagedFile(f"{file} is incomplete, or was edited or renamed; restore or delete it.")
        return with_meaningful_metrics(cast(Record, record | {"main_metric": main_metric(record)}))

    def write_record(self, record: Record) -> None:
        write_versioned(self.folder.path / self.record_name(record), dict(record))

    def add_record(self, record: Record) -> None:
        """The same score asked for again becomes the latest, and loses no metric that it had.

        For example, relative mCE needs the validation split, which may since have been moved.
        """
        file = self.folder.path / self.record_name(record)
        earlier = unless_damaged(partial(self._read_record, file)) if file.is_file() else None
        if earlier is not None and earlier["metrics"].keys() > record["metrics"].keys():
            record = earlier | {"requested": record["requested"]}
        self.write_record(record)

    @staticmethod
    def record_name(record: Record) -> str:
        weights = record["weights"]
        # best.ckpt or a snapshot may hold the final weights, and is still a score of its own.
        chosen = f"-{kept_as(weights)}" if kept_as(weights) else ""
        return f"records/{record['suite']}-{weights['hash']}{chosen}-{protocol_hash(record)}.json"

    @contextmanager
    def updating(self, head: dict[str, Any]) -> Iterator[None]:
        """Change records under a lock; `results.json` is then made anew from all of them."""
        self.folder.path.mkdir(parents=True, exist_ok=True)
        with FileLock(self.folder.results_lock):
            self.require_owner(head)
            for folder in (self.folder.path / name for name in (".", "records", "cells")):
                remove_partial_files(folder, ABANDONED_SECONDS)
            yield
            earlier = (unless_damaged(self.folder.results) or {}).get("training")
            if earlier and earlier["step"] > head.get("training", earlier)["step"]:
                head = head | {"training": earlier}
            suites = {record["suite"]: self._summary(record) for record in self.records()}
            write_versioned(self.folder.results_file, {**head, "suites": suites})

    def _summary(self, record: Record) -> dict[str, Any]:
        kept = {key: value for key, value in record.items() if key not in ("format_version", "suite", "per_sample")}
        return kept | {"record": self.record_name(record)}
