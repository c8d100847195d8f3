"""A run's folder: where things lie in it, what state it is in, and how to find such folders. It needs no torch."""

import glob
import json
import logging
import os
import zipfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

from filelock import FileLock, Timeout

from robust_attention.errors import DamagedFile, UserError, some_of
from robust_attention.files import read_json, write_json
from robust_attention.runs import schemas
from robust_attention.runs.settings import run_differences

log = logging.getLogger(__name__)

_SWAPS = "swaps"

T = TypeVar("T")

FORMAT_VERSION = 1
_SUMMARY_NAME = "robust_attention_summary.json"


def require_format_version(file: Path, found: object, readable: int) -> None:
    if found != readable:
        raise UserError(
            f"{file} has format version {found}, and this release reads {readable}; upgrade robust-attention."
        )


def read_versioned(file: Path, schema: Any = dict) -> dict[str, Any]:
    """Reads one of our JSON files. `schema` is one of those in `schemas`."""
    content = read_json(file)
    if not isinstance(content.get("format_version"), int):
        raise DamagedFile(f"{file} was not written by robust-attention; move it away, or choose another folder.")
    require_format_version(file, content["format_version"], FORMAT_VERSION)
    schemas.require_fields(file, content, schema)
    return content


def write_versioned(file: Path, content: dict[str, Any]) -> None:
    write_json(file, {"format_version": FORMAT_VERSION, **content})


class RunState(Enum):
    NEW = "new"  # Nothing has been saved, so a run that failed at its start may be mended in place.
    RESUMABLE = "resumable"
    FINISHED = "finished"
    DAMAGED = "damaged"  # It has saved or scored, and its `last.ckpt` is missing or cut short.
    FOREIGN = "foreign"  # It is no run, and has files that a run would overwrite.


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def config(self) -> Path:
        return self.path / "config.yaml"

    @property
    def last_checkpoint(self) -> Path:
        return self.path / "checkpoints" / "last.ckpt"

    @property
    def best_checkpoint(self) -> Path:
        return self.path / "checkpoints" / "best.ckpt"

    @property
    def exported_weights(self) -> Path:
        """Only in a folder that `export` wrote."""
        return self.path / "model.safetensors"

    @property
    def results_file(self) -> Path:
        return self.path / "results.json"

    @property
    def status_file(self) -> Path:
        return self.path / "status.json"

    @property
    def identity_file(self) -> Path:
        return self.path / "identity.json"

    @property
    def commands_file(self) -> Path:
        return self.path / "commands.json"

    @property
    def console_log(self) -> Path:
        return self.path / "console.log"

    @property
    def results_lock(self) -> Path:
        return self.path / ".results.lock"

    @property
    def lock_file(self) -> Path:
        return self.path / ".training.lock"

    @property
    def first_error(self) -> Path:
        """Written by the first rank to fail."""
        return self.path / ".first_error"

    @property
    def slurm_folder(self) -> Path:
        return self.path / "slurm"

    def epoch_checkpoint(self, epoch: int) -> Path:
        return self.last_checkpoint.with_name(f"epoch{epoch}.ckpt")

    def checkpoints(self) -> list[Path]:
        """The ones that training has written and that are still there, `last.ckpt` first."""
        snapshots = sorted(
            self.last_checkpoint.parent.glob("epoch[0-9]*.ckpt"), key=lambda file: (len(file.name), file)
        )
        return [file for file in (self.last_checkpoint, self.best_checkpoint, *snapshots) if file.is_file()]

    def exists(self) -> bool:
        files = self.status_file, self.results_file, self.last_checkpoint, *self.slurm_folder.glob("*.job.json")
        return any(file.is_file() for file in files)

    def state(self) -> RunState:
        """This reads no weights, so a `last.ckpt` may still turn out to be damaged when it is loaded."""
        try:
            status = self.status()
        except DamagedFile:  # The checkpoints have all that it had. Those who need it will name it.
            status = None
        with suppress(FileNotFoundError, NotADirectoryError, DamagedFile):
            read_summary(self.last_checkpoint)
            return RunState.FINISHED if status and status["state"] == "finished" else RunState.RESUMABLE
        has_saved = bool(self.checkpoints()) if status is None else _has_saved(status)
        if has_saved or self.last_checkpoint.exists() or self.results_file.exists():
            return RunState.DAMAGED
        return RunState.FOREIGN if not self.status_file.exists() and self.taken_names() else RunState.NEW

    def taken_names(self) -> list[str]:
        return [name for name in ("config.yaml", "checkpoints", "records") if (self.path / name).exists()]

    def is_being_trained(self) -> bool:
        if not self.lock_file.is_file():
            return False
        try:
            with FileLock(self.lock_file, blocking=False):
                return False
        except Timeout:
            return True
        except OSError:  # Somebody else's folder: its own word must do.
            return (unless_damaged(self.status) or {}).get("state") == "running"

    def swap(self, name: str) -> "RunFolder":
        """Holds its scores with another attention."""
        return RunFolder(self.path / _SWAPS / f"to-{name}")

    @property
    def is_swap(self) -> bool:
        path = self.path.absolute()
        return path.parent.name == _SWAPS and path.name.startswith("to-") and not self.status_file.is_file()

    @property
    def trained_run(self) -> "RunFolder":
        """The run that a swap's folder belongs to, or else this one."""
        return RunFolder(self.path.absolute().parents[1]) if self.is_swap else self

    def require_same_run(self, owner: dict[str, Any], run: dict[str, Any], shown: int = 3, advice: str = "") -> None:
        """Two runs never share a folder. Both are given by their `seed` and `settings`."""
        if changes := run_differences(owner, run):
            raise UserError(f"{self.path} holds another run: {some_of(changes, shown)}. Give another run_dir{advice}.")

    def status(self) -> dict[str, Any] | None:
        """How far training got. A folder that only holds scores has none."""
        return read_versioned(self.status_file, schemas.Status) if self.status_file.is_file() else None

    def results(self) -> dict[str, Any] | None:
        return read_versioned(self.results_file, schemas.Results) if self.results_file.is_file() else None


def _has_saved(status: dict[str, Any]) -> bool:
    """Whether the run has ever written a `last.ckpt`. One that takes its parent's whole state starts at its step."""
    takes_state = status["settings"].get("init_from", {}).get("state") == "all"
    return status["step"] > (status["parent"]["step"] if takes_state else 0)


def add_summary(checkpoint: BinaryIO, summary: dict[str, Any]) -> None:
    """Adds a few facts to the zip archive that `torch.save` wrote, which can then be read without loading it."""
    with zipfile.ZipFile(checkpoint, "a") as archive:
        folder = archive.namelist()[0].partition("/")[0]
        archive.writestr(zipfile.ZipInfo(f"{folder}/{_SUMMARY_NAME}"), json.dumps(summary))


def read_summary(file: Path) -> dict[str, Any] | None:
    """`hashes` has the hash of the raw weights, and of any EMA. None for a checkpoint that has no summary."""
    try:
        with zipfile.ZipFile(file) as archive:
            name = next((name for name in archive.namelist() if name.endswith(f"/{_SUMMARY_NAME}")), None)
            return None if name is None else json.loads(archive.read(name))
    except (zipfile.BadZipFile, EOFError, ValueError) as error:
        raise DamagedFile(f"{file} is cut short or damaged; copy it again, or delete it.") from error


def unless_damaged(read: Callable[[], T]) -> T | None:
    """For a file that the caller can do without. A damaged one is named in a warning, and gives None."""
    try:
        return read()
    except DamagedFile as error:
        log.warning("Left out: %s", error)
        return None


def expand(pattern: str) -> list[Path]:
    """The path itself if it exists, whatever characters it has, or else what it matches as a glob."""
    path = Path(pattern).expanduser()
    return [path] if path.exists() else sorted(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207


def find_runs(paths: Iterable[Path], *, with_swaps: bool = False) -> list[RunFolder]:
    """Every run at or below those paths, once. `with_swaps` adds the folders of their scores with other attention."""
    runs = (run for path in paths for run in _runs_below(path))
    found = {run.path.resolve(): run for run in runs if with_swaps or not run.is_swap}
    return list(found.values())


def _runs_below(path: Path) -> Iterator[RunFolder]:
    seen = set()
    for folder, inner, _ in os.walk(path, followlinks=True):
        run = RunFolder(Path(folder))
        inner[:] = [] if run.path.resolve() in seen else sorted(n for n in inner if not n.startswith("."))
        seen.add(run.path.resolve())
        if run.exists():
            inner[:] = [name for name in inner if name != "logs"]  # A callback may keep checkpoints there.
            yield run


def default_root(name: str) -> str | None:
    parent = os.environ.get("DATA_ROOT")
    return str(Path(parent) / name) if parent else None
