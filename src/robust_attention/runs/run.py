"""A run that is about to be trained: whether its folder is its own, and what it goes on from.

A folder holds one run, which one job trains at a time. A run never starts again from step 0 over its own work.
"""

import logging
import shlex
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from filelock import FileLock, Timeout

from robust_attention.errors import DamagedFile, UserError, some_of
from robust_attention.files import ABANDONED_SECONDS, remove_partial_files
from robust_attention.runs.checkpoints import read_checkpoint
from robust_attention.runs.folder import RunFolder, RunState, unless_damaged
from robust_attention.runs.identity import CodeVersion, Identity, data_digest
from robust_attention.runs.settings import run_differences

log = logging.getLogger(__name__)

# `status` holds the lock for a moment, and a killed job's ranks take one to notice.
_LOCK_WAIT_SECONDS = 1.5


class DivergedBefore(UserError):
    pass


class FinalWeightsLost(UserError):
    """The run has finished, but its `last.ckpt` is missing or damaged."""


class SavedState(NamedTuple):
    file: Path
    content: dict[str, Any]

    @property
    def step(self) -> int:
        return self.content["progress"]["step"]


@dataclass(frozen=True)
class Run:
    folder: RunFolder
    seed: int
    settings: dict[str, Any]  # all else that affects its weights, in their `canonical` form
    parent: dict[str, Any] | None = None  # the record of the weights that it starts from

    @property
    def entry(self) -> dict[str, Any]:
        """What its status and its checkpoints store, to say whose they are."""
        return {"seed": self.seed, "settings": self.settings, "parent": self.parent}

    @contextmanager
    def lock(self) -> Iterator[None]:
        """The operating system holds the lock, so a dead job's lock blocks nobody."""
        folder = self.folder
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
            self.require_own_folder()
            remove_partial_files(folder.last_checkpoint.parent)
            for shared_with_eval in (folder.path, folder.path / "logs/version_0"):
                remove_partial_files(shared_with_eval, ABANDONED_SECONDS)
            yield
        finally:
            lock.release()

    def require_own_folder(self) -> None:
        folder, state, checkpoints = self.folder, self.folder.state(), self.folder.checkpoints()
        if state is RunState.FOREIGN:
            raise UserError(f"{folder.path} already holds {some_of(folder.taken_names())}; give another run_dir.")
        status = unless_damaged(folder.status) if checkpoints else folder.status()
        if (checkpoints or state is not RunState.NEW) and (owner := status or saved_entry(folder) or folder.results()):
            advice = f"; to go on from it with these settings, add {shlex.quote(f'init_from={folder.path}')}"
            finished = status and status["state"] == "finished"
            advice += ", and init_state=all only to lengthen its schedule" if finished else " init_state=all"
            folder.require_same_run(owner, self.entry, shown=20, advice=advice if checkpoints else "")
            if self.parent and (first := owner.get("parent") or self.parent)["weights"] != self.parent["weights"]:
                raise UserError(
                    f"The run in {folder.path} started from other weights, those of {first['source']}; "
                    "give that init_from, or another run_dir."
                )
        if status and status["state"] == "diverged" and not run_differences(status, self.entry):
            raise DivergedBefore(
                f"The run in {folder.path} diverged, and would again; lower optim.lr, or delete it to start afresh."
            )

    def identify(
        self, code: CodeVersion, hashes: np.ndarray | None, turns_images: Callable[[], bool], allowed: Collection[str]
    ) -> Identity:
        """The identity to train under. Raises if the folder holds a run of other data or code. Writes nothing.

        Args:
            code, hashes: what its model computes now, and its training samples as they are now.
            turns_images: is asked only of a new run, since it reads the images.
            allowed: "code" or "data", if the run may go on although that has changed.
        """
        folder = self.folder
        if not folder.checkpoints() and not folder.results_file.exists():
            data = [] if hashes is None else [data_digest(hashes)]
            return Identity(data=data, code=[code], turns_images=turns_images())
        stored = unless_damaged(lambda: Identity.read(folder))
        if stored is None:
            stored = Identity.from_stored((saved_entry(folder) or {}).get("identity")) or Identity()
        identity = stored.continued(hashes, code, folder, allowed)
        if (unless_damaged(folder.status) or {}).get("state") == "finished":  # No change can reach its weights.
            return replace(identity, data=stored.data or identity.data, code=stored.code or identity.code)
        return identity

    def find_checkpoint(self, resume_from: str | None = None) -> SavedState | None:
        """`last.ckpt` if it is whole, and otherwise `resume_from`. None if the run has never saved. Writes nothing."""
        folder, state = self.folder, self.folder.state()
        if folder.last_checkpoint.is_file():
            with suppress(DamagedFile):
                last = self._read(folder.last_checkpoint)
                if resume_from is not None:  # No error, because a requeued job repeats its command.
                    log.warning("resume_from is not used, since last.ckpt is whole. To branch off, use init_from.")
                return last
        newest = self._newest_whole()
        if resume_from is not None:
            return self._chosen(Path(resume_from).expanduser(), newest)
        if state is RunState.NEW:
            return newest  # If there is one, the run was killed between its first two files.

        problem = f"{folder.last_checkpoint} is {'damaged' if folder.last_checkpoint.is_file() else 'missing'}"
        if newest is None:
            advice = (
                "no other checkpoint is whole. Give a copy as resume_from=<file>, or another run_dir to start afresh"
            )
        else:
            option = shlex.quote(f"resume_from={newest.file}")
            advice = f"the newest whole one is {newest.file.name}, of step {newest.step:,}. To resume, add {option}"
        if (unless_damaged(folder.status) or {}).get("state") == "finished":
            raise FinalWeightsLost(f"The run has finished, but {problem}; {advice}")
        raise UserError(f"{problem}; {advice}")

    def _read(self, file: Path) -> SavedState:
        content = read_checkpoint(file)
        if "optimizer_states" not in content:
            raise UserError(
                f"{file} holds weights, but no optimiser; start from it with init_from and another run_dir."
            )
        if changes := run_differences(content["run"], self.entry):
            raise UserError(f"{file} is of another run: {some_of(changes)}. Use one of this run's own checkpoints.")
        return SavedState(file, content)

    def _newest_whole(self) -> SavedState | None:
        """The newer of `best.ckpt` and the last whole snapshot."""
        found = []
        snapshots = [file for file in reversed(self.folder.checkpoints()) if file.name.startswith("epoch")]
        for candidates in (snapshots, [self.folder.best_checkpoint]):
            for file in filter(Path.is_file, candidates):
                with suppress(DamagedFile):
                    found.append(self._read(file))
                    break
        return max(found, key=lambda saved: saved.step, default=None)

    def _chosen(self, file: Path, newest: SavedState | None) -> SavedState:
        if not file.is_file():
            raise UserError(f"resume_from={file} is no file; give one of this run's checkpoints.")
        chosen = self._read(file)
        if newest is not None and newest.step > chosen.step:
            raise UserError(
                f"Resuming from step {chosen.step:,} would overwrite {newest.file}, of step {newest.step:,}; "
                "give that as resume_from, or branch off with init_from and another run_dir."
            )
        return chosen


def saved_entry(folder: RunFolder) -> dict[str, Any] | None:
    """What the first whole checkpoint says of its run."""
    for file in folder.checkpoints():
        with suppress(DamagedFile):
            return read_checkpoint(file)["run"]
    return None
