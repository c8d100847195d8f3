"""Finds the checkpoint that a run resumes from. A run never starts again from step 0 over its own work."""

import logging
import shlex
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from robust_attention.errors import DamagedFile, UserError, some_of
from robust_attention.models.checkpoints import read_checkpoint
from robust_attention.runs.checkpoint_summary import read_summary
from robust_attention.runs.folder import RunFolder, unless_damaged
from robust_attention.runs.settings import differences
from robust_attention.training.callbacks.checkpointing import snapshot_due, write_checkpoint
from robust_attention.training.module import TaskModule
from robust_attention.training.run_lock import has_saved

log = logging.getLogger(__name__)


class Saved(NamedTuple):
    file: Path
    content: dict[str, Any]

    @property
    def step(self) -> int:
        return self.content["progress"]["step"]


class FinalWeightsLost(UserError):
    """The run has finished, but its `last.ckpt` is missing or damaged."""


def find_checkpoint(folder: RunFolder, module: TaskModule, resume_from: str | None = None) -> Saved | None:
    """`last.ckpt` if it is whole, and otherwise `resume_from`. None if the run has never saved. Writes nothing."""
    problem = f"{folder.last_checkpoint} is missing"
    if folder.last_checkpoint.is_file():
        try:
            last = _read_own(folder.last_checkpoint, module)
        except DamagedFile:
            problem = f"{folder.last_checkpoint} is damaged"
        else:
            if resume_from is not None:  # No error, because a requeued job repeats its command.
                log.warning("resume_from is not used, since last.ckpt is whole. To branch off, use init_from.")
            return last

    newest, status = _newest_whole(folder, module), unless_damaged(folder.status)
    if resume_from is not None:
        return _chosen(Path(resume_from).expanduser(), newest, module)
    if status is not None and not has_saved(status) and not folder.last_checkpoint.exists():
        if not folder.results_file.exists():
            return newest  # If there is one, the run was killed between its first two files.
    elif status is None and not folder.checkpoints() and not folder.results_file.exists():
        return None

    if newest is None:
        advice = "no other checkpoint is whole. Give a copy as resume_from=<file>, or another run_dir to start afresh"
    else:
        option = shlex.quote(f"resume_from={newest.file}")
        advice = f"the newest whole one is {newest.file.name}, of step {newest.step:,}. To resume, add {option}"
    if status is not None and status["state"] == "finished":
        raise FinalWeightsLost(f"The run has finished, but {problem}; {advice}")
    raise UserError(f"{problem}; {advice}")


def looks_resumable(folder: RunFolder) -> bool:
    """Whether `last.ckpt` is there and not cut short. It does not read the weights."""
    try:
        read_summary(folder.last_checkpoint)
    except (FileNotFoundError, DamagedFile):
        return False
    return True


def restore_last(saved: Saved, folder: RunFolder, module: TaskModule) -> None:
    """Makes that checkpoint the run's `last.ckpt`. A damaged one is kept beside it."""
    last, content = folder.last_checkpoint, saved.content | {"chosen_by": None}
    if last.exists():
        last.replace(last.with_suffix(".damaged"))
    if (snapshot := snapshot_due(saved.step, module, folder)) and not snapshot.exists():
        write_checkpoint(snapshot, content)
    write_checkpoint(last, content)
    log.info("last.ckpt is restored from %s, at step %s.", saved.file, f"{saved.step:,}")


def _read_own(file: Path, module: TaskModule) -> Saved:
    content = read_checkpoint(file)
    if "optimizer_states" not in content:
        raise UserError(f"{file} holds weights, but no optimiser; start from it with init_from and another run_dir.")
    run = content["run"]
    ours = {"seed": module.config.seed, **module.settings}
    if changes := differences({"seed": run["seed"], **run["settings"]}, ours):
        raise UserError(f"{file} is of another run: {some_of(changes)}. Use one of this run's own checkpoints.")
    return Saved(file, content)


def _newest_whole(folder: RunFolder, module: TaskModule) -> Saved | None:
    """The newer of `best.ckpt` and the last whole snapshot."""
    found = []
    snapshots = [file for file in reversed(folder.checkpoints()) if file.name.startswith("epoch")]
    for candidates in (snapshots, [folder.best_checkpoint]):
        for file in filter(Path.is_file, candidates):
            with suppress(DamagedFile):
                found.append(_read_own(file, module))
                break
    return max(found, key=lambda saved: saved.step, default=None)


def _chosen(file: Path, newest: Saved | None, module: TaskModule) -> Saved:
    if not file.is_file():
        raise UserError(f"resume_from={file} is no file; give one of this run's checkpoints.")
    chosen = _read_own(file, module)
    if newest is not None and newest.step > chosen.step:
        raise UserError(
            f"Resuming from step {chosen.step:,} would overwrite {newest.file}, of step {newest.step:,}; "
            "give that as resume_from, or branch off with init_from and another run_dir."
        )
    return chosen
