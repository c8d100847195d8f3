"""Questions to SLURM."""

import getpass
import shutil
import subprocess
from collections.abc import Mapping
from typing import Any, NamedTuple

from robust_attention.errors import UserError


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
    return "gpu" in _ask("sinfo", "--noheader", "--format=%G", *[f"--partition={partition}"] * bool(partition))


def require_possible(flags: Mapping[str, Any]) -> None:
    words = [f"--{name.replace('_', '-')}" + f"={value}" * (value is not True) for name, value in flags.items()]
    advice = f"it was asked for {' '.join(words)}. Change trainer.devices, trainer.num_nodes or hydra.launcher.*"
    _ask("sbatch", "--test-only", *words, "--wrap=true", advice=advice)
