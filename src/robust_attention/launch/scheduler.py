"""What SLURM says of its queue and partitions, and what a run's `slurm/` folder says of its jobs."""

import getpass
import logging
import shutil
import subprocess
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self

from robust_attention.errors import UserError
from robust_attention.runs.folder import read_versioned, unless_damaged, write_versioned
from robust_attention.runs.schemas import SlurmJob, SlurmOutcome

log = logging.getLogger(__name__)


class Queued(NamedTuple):
    id: str
    running: bool


def is_installed() -> bool:
    return shutil.which("squeue") is not None


def _ask(*command: str, advice: str = "try again when SLURM answers") -> str:
    if shutil.which(command[0]) is None:
        raise UserError(f"There is no {command[0]} here; submit from a login node, or leave hydra/launcher=slurm out.")
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise UserError(f"{command[0]} refuses ({' '.join(done.stderr.split())}); {advice}.")
    return done.stdout


def queue() -> dict[str, Queued]:
    """This user's jobs that have not ended, by name. It needs no accounting database."""
    lines = _ask("squeue", "--all", "--noheader", f"--user={getpass.getuser()}", "--format=%i %T %j").splitlines()
    rows = (line.split(" ", 2) for line in lines)
    return {name: Queued(number, state != "PENDING") for number, state, name in rows}


def has_gpus(partition: str | None) -> bool:
    chosen = [f"--partition={partition}"] if partition else []
    return "gpu" in _ask("sinfo", "--noheader", "--format=%G", *chosen)


def _as_argv(flags: Mapping[str, Any]) -> list[str]:
    options = {f"--{name.replace('_', '-')}": value for name, value in flags.items()}
    return [option if value is True else f"{option}={value}" for option, value in options.items()]


def require_possible(flags: Mapping[str, Any]) -> None:
    words = _as_argv(flags)
    advice = f"it was asked for {' '.join(words)}. Change trainer.devices, trainer.num_nodes or hydra.launcher.*"
    _ask("sbatch", "--test-only", *words, "--wrap=true", advice=advice)


def with_defaults(flags: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    """`flags`, which SLURM must accept, and each of the `defaults` that it accepts too. Warns of the others.

    Some nodes are too small for them, and some clusters forbid asking for memory.
    """
    require_possible(flags)
    accepted = dict(flags)
    for name, value in defaults.items():
        try:
            require_possible(accepted | {name: value})
        except UserError:
            log.warning(
                "SLURM refuses the default %s, so the jobs get the cluster's own, which may be too little; "
                "set hydra.launcher.%s to what the nodes have.",
                *_as_argv({name: value}),
                "mem_gb" if name == "mem" else name,
            )
        else:
            accepted[name] = value
    return accepted


@dataclass(frozen=True)
class SlurmJobRecord:
    """The latest submission of one job. The name follows from what the job does, so no job is queued twice."""

    folder: Path
    name: str
    id: str
    command: str
    title: str

    @classmethod
    def all_in(cls, folder: Path) -> list[Self]:
        files = sorted(folder.glob("*.job.json"))
        found = (unless_damaged(partial(read_versioned, file, SlurmJob)) for file in files)
        return [cls(folder, *(one[key] for key in SlurmJob.__annotations__)) for one in found if one is not None]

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
        if file.is_file() and (outcome := unless_damaged(partial(read_versioned, file, SlurmOutcome))):
            return outcome["state"], outcome["detail"]
        return "failed", f"job {self.id} was cancelled or killed; see {self.folder / self.id}_0_log.out"

    def last_news(self) -> float:
        return max(file.stat().st_mtime for file in (self.file, _outcome_file(self.folder, self.id)) if file.is_file())


def _outcome_file(folder: Path, job: str) -> Path:
    return folder / f"{job}.outcome.json"


def write_outcome(folder: Path, job: str, state: str, detail: str) -> None:
    with suppress(OSError):  # It must not take the place of the error that it tells of.
        write_versioned(_outcome_file(folder, job), {"state": state, "detail": detail})
