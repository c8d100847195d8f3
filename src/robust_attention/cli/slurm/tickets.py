"""What a run's `slurm/` folder says of its jobs, beside their logs."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Self

from robust_attention.cli.slurm.scheduler import Queued
from robust_attention.runs import read_versioned, unless_damaged, write_versioned
from robust_attention.schemas import SLURM_JOB, SLURM_OUTCOME


@dataclass(frozen=True)
class Ticket:
    """The latest submission of one job. The name follows from what the job does, so no job is queued twice."""

    folder: Path
    name: str
    id: str
    command: str
    title: str

    @classmethod
    def all_in(cls, folder: Path) -> list[Self]:
        files = sorted(folder.glob("*.job.json"))
        found = (unless_damaged(partial(read_versioned, file, SLURM_JOB)) for file in files)
        return [cls(folder, *(one[key] for key in SLURM_JOB)) for one in found if one is not None]

    @property
    def file(self) -> Path:
        return self.folder / f"{self.name}.job.json"

    def write(self) -> None:
        write_versioned(self.file, {key: value for key, value in asdict(self).items() if key != "folder"})

    def state(self, queue: Mapping[str, Queued]) -> tuple[str, str]:
        """queued, running, done, stopped or failed, and a word on it."""
        if queued := queue.get(self.name):
            return "running" if queued.running else "queued", f"job {queued.id}"
        file = _outcome_file(self.folder, self.id)
        if file.is_file() and (outcome := unless_damaged(partial(read_versioned, file, SLURM_OUTCOME))):
            return outcome["state"], outcome["detail"]
        return "failed", f"job {self.id} was cancelled or killed; see {self.folder / self.id}_0_log.out"

    def last_news(self) -> float:
        return max(file.stat().st_mtime for file in (self.file, _outcome_file(self.folder, self.id)) if file.is_file())


def _outcome_file(folder: Path, job: str) -> Path:
    return folder / f"{job}.outcome.json"


def write_outcome(folder: Path, job: str, state: str, detail: str) -> None:
    with suppress(OSError):  # It must not take the place of the error that it tells of.
        write_versioned(_outcome_file(folder, job), {"state": state, "detail": detail})
