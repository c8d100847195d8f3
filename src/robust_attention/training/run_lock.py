"""Makes sure that a run folder holds one run, trained by one job at a time."""

import shlex
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from robust_attention.errors import DamagedFile, UserError, some_of
from robust_attention.files import ABANDONED_SECONDS, remove_partial_files
from robust_attention.models.checkpoints import read_checkpoint
from robust_attention.runs.folder import RunFolder, unless_damaged
from robust_attention.runs.settings import differences

_OWN_NAMES = ("config.yaml", "checkpoints", "records", "results.json")
# `status` holds the lock for a moment, and a killed job's ranks take one to notice.
_LOCK_WAIT_SECONDS = 1.5


@contextmanager
def run_lock(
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
        remove_partial_files(folder.last_checkpoint.parent)
        for shared_with_eval in (folder.path, folder.path / "logs/version_0"):
            remove_partial_files(shared_with_eval, ABANDONED_SECONDS)
        yield
    finally:
        lock.release()


class DivergedBefore(UserError):
    pass


def require_own_folder(folder: RunFolder, seed: int, settings: dict[str, Any], parent: dict[str, Any] | None) -> None:
    saved = folder.checkpoints()
    status = unless_damaged(folder.status) if saved else folder.status()
    if saved or folder.results_file.exists() or (status is not None and has_saved(status)):
        owner = status or saved_run(saved) or folder.results()
    elif status is None and (found := _taken_names(folder.path)):
        raise UserError(f"{folder.path} already holds {some_of(found)}; give another run_dir.")
    else:
        owner = None  # Nothing was saved, so a run that failed at its start may be mended in place.

    if owner is not None:
        branch = f"; to go on from it with these settings, add {shlex.quote(f'init_from={folder.path}')}"
        finished = status and status["state"] == "finished"
        branch += ", and init_state=all only to lengthen its schedule" if finished else " init_state=all"
        folder.require_same_run(owner, {"seed": seed, "settings": settings}, shown=20, advice=branch if saved else "")
        if parent and (first := owner.get("parent") or parent)["weights"] != parent["weights"]:
            raise UserError(
                f"The run in {folder.path} started from other weights, those of {first['source']}; "
                "give that init_from, or another run_dir."
            )
    if (
        status
        and (status["state"], status["seed"]) == ("diverged", seed)
        and not differences(status["settings"], settings)
    ):
        raise DivergedBefore(
            f"The run in {folder.path} diverged, and would again; lower optim.lr, or delete it to start afresh."
        )


def has_saved(status: dict[str, Any]) -> bool:
    """Whether the run has ever written a `last.ckpt`. One that takes its parent's whole state starts at its step."""
    takes_state = status["settings"].get("init_from", {}).get("state") == "all"
    return status["step"] > (status["parent"]["step"] if takes_state else 0)


def saved_run(checkpoints: list[Path]) -> dict[str, Any] | None:
    for file in checkpoints:
        with suppress(DamagedFile):
            return read_checkpoint(file)["run"]
    return None


def _taken_names(path: Path) -> list[str]:
    return [name for name in _OWN_NAMES if (path / name).exists()]
