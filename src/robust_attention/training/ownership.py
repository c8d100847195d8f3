"""Makes sure that a run folder holds one run, trained by one job at a time."""

import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from robust_attention.errors import UserError, some_of
from robust_attention.models.checkpoints import read_checkpoint
from robust_attention.runs import RunFolder
from robust_attention.settings import differences

_OWN_NAMES = ("config.yaml", "checkpoints", "records", "results.json")
# `status` holds the lock for a moment, and a killed job's ranks take one to notice.
_LOCK_WAIT_SECONDS = 1.5


@contextmanager
def claim(
    folder: RunFolder, seed: int, settings: dict[str, Any], parent: dict[str, Any] | None = None
) -> Iterator[None]:
    """The operating system holds the lock, so a dead job's lock blocks nobody."""
    folder.path.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder.lock_file, timeout=_LOCK_WAIT_SECONDS)
    try:
        lock.acquire()
    except Timeout as error:
        raise UserError(
            f"Another job is training in {folder.path}; wait for it, or give another run_dir. "
            f"If none is, the file system has no flock, and a killed job has left {folder.lock_file}; delete that."
        ) from error
    try:
        require_own_folder(folder, seed, settings, parent)
        for leftover in folder.last_checkpoint.parent.glob(".*.partial"):  # of a job that was killed as it saved
            leftover.unlink()
        yield
    finally:
        lock.release()


class DivergedBefore(UserError):
    pass


def require_own_folder(folder: RunFolder, seed: int, settings: dict[str, Any], parent: dict[str, Any] | None) -> None:
    status = folder.status()
    saved = [file for file in (folder.last_checkpoint, folder.best_checkpoint) if file.is_file()]
    if not saved and not folder.results_file.exists():
        if status is None and (found := _taken_names(folder.path)):
            raise UserError(f"{folder.path} already holds {some_of(found)}; give another run_dir.")
        owner = None  # Nothing was saved, so a run that failed at its start may be mended in place.
    else:
        owner = status or (read_checkpoint(saved[0])["run"] if saved else folder.results())

    if owner is not None:
        branch = f"; to go on from it with these settings, add {shlex.quote(f'init_from={folder.path}')}"
        finished = status and status["state"] == "finished"
        branch += ", and init_state=all only to lengthen its schedule" if finished else " init_state=all"
        folder.require_same_run(owner, {"seed": seed, "settings": settings}, shown=20, advice=branch * bool(saved))
        if parent and (first := owner.get("parent") or parent)["weights"] != parent["weights"]:
            raise UserError(
                f"The run in {folder.path} started from other weights, those of {first['source']}; "
                "give that init_from, or another run_dir."
            )
        if not saved:
            raise UserError(f"{folder.path} has scores, but its checkpoints are gone; give another run_dir.")
    if (
        status
        and (status["state"], status["seed"]) == ("diverged", seed)
        and not differences(status["settings"], settings)
    ):
        raise DivergedBefore(
            f"The run in {folder.path} diverged, and would again; lower optim.lr, or delete it to start afresh."
        )


def _taken_names(path: Path) -> list[str]:
    return [name for name in _OWN_NAMES if (path / name).exists()]
