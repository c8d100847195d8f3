"""This process's place among a job's ranks, as torchrun, srun or our own launcher has set it."""

import os
import re
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Self

from robust_attention.errors import UserError

_FIRST_PORT, _PORTS = 20_000, 10_000  # below those that Linux hands out
# Set by our own launcher: a file at which the ranks of one node meet, with no port to be taken.
MEETING_FILE = "ROBUST_ATTENTION_MEETING_FILE"


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def cores_per_rank(ranks_per_node: int) -> int:
    """This rank's share of its node's cores.

    srun may have bound each of its tasks to a share already, so there the count comes from SLURM.
    """
    env = os.environ
    tasks = int(env.get("SLURM_STEP_NUM_TASKS", 1))
    if tasks == 1:
        return usable_cores() // ranks_per_node
    if per_task := env.get("SLURM_CPUS_PER_TASK"):
        # A task that runs torchrun holds several ranks.
        ranks_per_task = ranks_per_node * int(env.get("SLURM_STEP_NUM_NODES", 1)) // tasks
        return int(per_task) // max(ranks_per_task, 1)
    if per_gpu := env.get("SLURM_CPUS_PER_GPU"):
        return int(per_gpu)
    return min(usable_cores(), int(env.get("SLURM_CPUS_ON_NODE") or usable_cores()) // ranks_per_node)


class RankTimeout(UserError):
    """A rank gave up waiting for the others. They are out of step, so no further job can use them."""


@dataclass(frozen=True)
class Timeout:
    """A limit on how long a rank waits for the others, which an environment variable sets in seconds."""

    variable: str
    default_seconds: int

    def read(self) -> timedelta:
        text = os.environ.get(self.variable) or str(self.default_seconds)
        if not re.fullmatch(r"[1-9][0-9]{0,7}", text):
            raise UserError(f"{self.variable} is {text!r}; give a whole number of seconds, from 1 to 99999999.")
        return timedelta(seconds=int(text))

    def error(self, rank: int) -> RankTimeout:
        return RankTimeout(
            f"Rank {rank} timed out after waiting {self.read().total_seconds():.0f} s for the other ranks. "
            f"If one of them hangs, run the job again; if it is only slow, raise {self.variable}."
        )


# For Gloo's connections, once every rank has started.
CONNECT_TIMEOUT = Timeout("ROBUST_ATTENTION_CONNECT_TIMEOUT", 2 * 60)
# For the ranks to start, and for the collectives of training. One rank may be compiling, or saving a checkpoint.
STEP_TIMEOUT = Timeout("ROBUST_ATTENTION_STEP_TIMEOUT", 30 * 60)
# For work that each rank does alone. Under an attack, one rank's images may take hours longer than another's.
WORK_TIMEOUT = Timeout("ROBUST_ATTENTION_WORK_TIMEOUT", 12 * 60 * 60)


def check_timeouts() -> None:
    """Refuse a bad value now, rather than at the first wait that uses it."""
    for timeout in (CONNECT_TIMEOUT, STEP_TIMEOUT, WORK_TIMEOUT):
        timeout.read()


@dataclass(frozen=True)
class Placement:
    rank: int
    local_rank: int
    per_node: int
    nodes: int
    launcher: str

    @property
    def ranks(self) -> int:
        return self.per_node * self.nodes

    @classmethod
    def given(cls) -> Self | None:
        """None if nothing has started this process as a rank."""
        env = os.environ
        if {"RANK", "LOCAL_RANK", "WORLD_SIZE"} <= env.keys():
            ranks, per_node = int(env["WORLD_SIZE"]), int(env.get("LOCAL_WORLD_SIZE", env["WORLD_SIZE"]))
            return cls._even(int(env["RANK"]), int(env["LOCAL_RANK"]), ranks, ranks / per_node, "torchrun")
        # A batch script and an interactive shell have these variables too, but are one process.
        in_shell = env.get("ENVIRONMENT") == "BATCH" or env.get("SLURM_JOB_NAME") in ("bash", "interactive")
        ranks = int(env.get("SLURM_STEP_NUM_TASKS") or ("1" if in_shell else env.get("SLURM_NTASKS", "1")))
        if ranks == 1 or "SLURM_PROCID" not in env:
            return None
        nodes = int(env.get("SLURM_STEP_NUM_NODES") or env.get("SLURM_NNODES", "1"))
        return cls._even(int(env["SLURM_PROCID"]), int(env["SLURM_LOCALID"]), ranks, nodes, "srun")

    @classmethod
    def _even(cls, rank: int, local_rank: int, ranks: int, nodes: float, launcher: str) -> Self:
        if nodes % 1 or ranks % nodes or rank % (ranks // nodes) != local_rank:
            raise UserError(f"{launcher} has spread {ranks} processes unevenly over the nodes; give each as many.")
        return cls(rank, local_rank, ranks // int(nodes), int(nodes), launcher)

    def fitted(self, trainer: dict[str, Any]) -> dict[str, Any]:
        """The launcher's counts stand in for the defaults; any others must agree with it."""
        fitted = dict(trainer)
        for key, count, what in (
            ("devices", self.per_node, "processes on each node"),
            ("num_nodes", self.nodes, "nodes"),
        ):
            wanted = trainer.get(key)
            if wanted in (None, 1, -1, "auto"):
                fitted[key] = count
            elif (len(wanted) if isinstance(wanted, list) else wanted) != count:
                raise UserError(
                    f"trainer.{key} is {wanted}, but the number of {what} that {self.launcher} started is {count}; "
                    f"leave trainer.{key} out."
                )
        return fitted

    def variables(self) -> dict[str, str]:
        """As torchrun sets them."""
        counts = {
            "RANK": self.rank,
            "LOCAL_RANK": self.local_rank,
            "GROUP_RANK": self.rank // self.per_node,
            "WORLD_SIZE": self.ranks,
            "LOCAL_WORLD_SIZE": self.per_node,
        }
        return {name: str(value) for name, value in counts.items()}

    def meeting_point(self) -> dict[str, str]:
        """Rank 0's address, unless it has been given."""
        env = os.environ
        # The first of a list such as gpu[03-05,9],big1.
        first = re.sub(r"\[(\d+)[^]]*\]", r"\1", env.get("SLURM_STEP_NODELIST") or env.get("SLURM_NODELIST", ""))
        step = 31 * int(env.get("SLURM_JOB_ID", 0)) + int(env.get("SLURM_STEP_ID", 0))
        address = env.get("MASTER_ADDR") or ("127.0.0.1" if self.nodes == 1 else first.partition(",")[0])
        if not address:
            raise UserError("Several nodes need a place to meet; set MASTER_ADDR to the first one, or use srun.")
        return {"MASTER_ADDR": address, "MASTER_PORT": env.get("MASTER_PORT") or str(_FIRST_PORT + step % _PORTS)}
