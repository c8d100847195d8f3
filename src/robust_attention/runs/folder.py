"""Where things lie in a run's folder, and how to find such folders."""

import glob
import inspect
import logging
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from filelock import FileLock, Timeout

from robust_attention.errors import DamagedFile, UserError, some_of
from robust_attention.files import read_json, write_json
from robust_attention.runs import schemas
from robust_attention.runs.settings import differences

log = logging.getLogger(__name__)

_SWAPS = "swaps"

T = TypeVar("T")

FORMAT_VERSION = 1


def require_format_version(file: Path, found: object, readable: int) -> None:
    if found != readable:
        raise UserError(
            f"{file} has format version {found}, and this release reads {readable}; upgrade robust-attention."
        )


def read_versioned(file: Path, schema: Any = dict) -> dict[str, Any]:
    """Reads one of our JSON files. `schema` is one of those in `schemas`, or a function that returns one."""
    content = read_json(file)
    if not isinstance(content.get("format_version"), int):
        raise DamagedFile(f"{file} was not written by robust-attention; move it away, or choose another folder.")
    require_format_version(file, content["format_version"], FORMAT_VERSION)
    if field := schemas.first_misfit(content, schema(content) if inspect.isfunction(schema) else schema):
        raise DamagedFile(f"{file} is incomplete (it has no valid '{field}'); restore or delete it.")
    return content


def write_versioned(file: Path, content: dict[str, Any]) -> None:
    write_json(file, {"format_version": FORMAT_VERSION, **content})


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
    def results_file(self) -> Path:
        return self.path / "results.json"

    @property
    def status_file(self) -> Path:
        return self.path / "status.json"

    @property
    def identity_file(self) -> Path:
        return self.path / "identity.json"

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

    def require_same_run(self, owner: dict[str, Any], run: dict[str, Any], shown: int = 3, advice: str = "") -> None:
        """Two runs never share a folder. Both are given by their `seed` and `settings`."""
        old, new = ({"seed": entry.get("seed"), **entry.get("settings", {})} for entry in (owner, run))
        if changes := differences(old, new):
            raise UserError(f"{self.path} holds another run: {some_of(changes, shown)}. Give another run_dir{advice}.")

    def status(self) -> dict[str, Any] | None:
        """How far training got. A folder that only holds scores has none."""
        return read_versioned(self.status_file, schemas.STATUS) if self.status_file.is_file() else None

    def results(self) -> dict[str, Any] | None:
        return read_versioned(self.results_file, schemas.results_schema) if self.results_file.is_file() else None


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


def absolute(path: Any) -> str | None:
    """As a checkpoint stores it, to be of use from any folder. Hub and timm names stay as they are."""
    if path is None:
        return None
    place = Path(str(path)).expanduser()
    return str(path) if str(path).startswith(("hf:", "hf/", "timm/")) and not place.exists() else str(place.absolute())
