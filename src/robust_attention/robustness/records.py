"""A run's scores on disk: finished cells, one record for each score, and the summary in `results.json`."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock
from PIL import Image

from robust_attention.files import atomic_write
from robust_attention.hashing import digest
from robust_attention.runs import RunFolder, read_versioned, write_versioned
from robust_attention.settings import canonical

Record = dict[str, Any]


def protocol_hash(record: Record) -> str:
    return digest(canonical(record["protocol"]), 8)


def kept_as(weights: dict[str, Any]) -> str:
    """Either "best", an epoch's snapshot such as "epoch10", or nothing for the latest weights."""
    snapshot = re.fullmatch(r"(epoch\d+)\.ckpt", weights["checkpoint"])
    return "best" if weights.get("chosen_by") else snapshot[1] if snapshot else ""


@dataclass(frozen=True)
class ScoreBook:
    folder: RunFolder

    def require_owner(self, run: dict[str, Any]) -> None:
        """Two models' scores never share a folder."""
        owner = self.folder.status() or self.folder.results()
        if owner is not None:
            self.folder.require_same_run(owner, run)

    def read_cell(self, key: str) -> dict[str, Any] | None:
        file = self._cell_file(key)
        return read_versioned(file) if file.is_file() else None

    def write_cell(self, key: str, content: dict[str, Any]) -> None:
        write_versioned(self._cell_file(key), content)

    def write_picture(self, name: str, picture: Image.Image) -> str:
        """Its path within the run's folder."""
        path = f"pictures/{name}.png"
        with atomic_write(self.folder.path / path) as stream:
            picture.save(stream, "PNG")
        return path

    def _cell_file(self, key: str) -> Path:
        return self.folder.path / "cells" / f"{key}.json"

    def records(self) -> list[Record]:
        """The one that was last asked for comes last."""
        files = sorted((self.folder.path / "records").glob("[!.]*.json"))
        return sorted(map(read_versioned, files), key=lambda record: record["requested"])

    def write_record(self, record: Record) -> None:
        write_versioned(self.folder.path / self._record_name(record), record)

    def add_record(self, record: Record) -> None:
        """The same score asked for again becomes the latest, and loses no metric that it had."""
        file = self.folder.path / self._record_name(record)
        earlier = read_versioned(file) if file.is_file() else record
        if earlier["metrics"].keys() > record["metrics"].keys():
            record = earlier | {"requested": record["requested"]}
        self.write_record(record)

    @staticmethod
    def _record_name(record: Record) -> str:
        weights = record["weights"]
        # best.ckpt or a snapshot may hold the final weights, and is still a score of its own.
        chosen = kept_as(weights) and f"-{kept_as(weights)}"
        return f"records/{record['suite']}-{weights['hash']}{chosen}-{protocol_hash(record)}.json"

    @contextmanager
    def updating(self, head: dict[str, Any]) -> Iterator[None]:
        """Change records under a lock; `results.json` is then made anew from all of them."""
        self.folder.path.mkdir(parents=True, exist_ok=True)
        with FileLock(self.folder.path / ".results.lock"):
            self.require_owner(head)
            yield
            earlier = (self.folder.results() or {}).get("training")
            if earlier and earlier["step"] > head.get("training", earlier)["step"]:
                head = head | {"training": earlier}
            suites = {record["suite"]: self._summary(record) for record in self.records()}
            write_versioned(self.folder.results_file, {**head, "suites": suites})

    def _summary(self, record: Record) -> Record:
        kept = {key: value for key, value in record.items() if key not in ("format_version", "suite", "per_sample")}
        return kept | {"record": self._record_name(record)}
