"""This process's place among a job's ranks, as torchrun, srun, mpirun or our own launcher has set it."""

import logging
import os
import platform
import re
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, Self

from robust_attention.errors import UserError
from robust_attention.hashing import derive_seed

log = logging.getLogger(__name__)

_FIRST_PORT, _PORTS = 20_000, 10_000  # below those that Linux hands out
# Set by our own launcher: a file at which the ranks of one node meet, with no port to be taken.
RENDEZVOUS_FILE = "ROBUST_ATTENTION_MEETING_FILE"
LAUNCHER = "ROBUST_ATTENTION_LAUNCHER"  # likewise: how its ranks name it

_BY_VARIABLES = "the variables RANK and WORLD_SIZE"
# The rank, the local rank, the number of ranks and the number on this node: of Open MPI, MPICH or Intel MPI, MVAPICH.
_MPI_VARIABLES = (
    tuple(f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "LOCAL_RANK", "SIZE", "LOCAL_SIZE")),
    ("PMI_RANK", "MPI_LOCALRANKID", "PMI_SIZE", "MPI_LOCALNRANKS"),
    tuple(f"MV2_COMM_WORLD_{name}" for name in ("RANK", "LOCAL_RANK", "SIZE", "LOCAL_SIZE")),
)
# Signs that this process is one of several.
_RANKS = ("RANK", *(names[0] for names in _MPI_VARIABLES), "PMIX_RANK", "PALS_RANKID", "NODE_RANK", "LOCAL_RANK")
_SIZES = ("WORLD_SIZE", *(names[2] for names in _MPI_VARIABLES), "PET_NNODES", "JSM_NAMESPACE_SIZE", "FLUX_JOB_SIZE")
_SHELLS = ("bash", "sh", "zsh", "fish", "csh", "tcsh", "ksh", "dash")


def _number(variable: str, default: int | None = None) -> int:
    text = os.environ.get(variable, "").strip()
    if not text and default is not None:
        return default
    if not re.fullmatch(r"-?[0-9]{1,10}", text):
        raise UserError(
            f"{variable} is {text or 'not set'}; give it a whole number, or unset the launcher's variables."
        )
    return int(text)


def _is_above(variable: str, limit: int) -> bool:
    text = os.environ.get(variable, "").strip()
    return text.isdecimal() and int(text) > limit


def is_first_rank() -> bool:
    """Whether this process speaks for the job. It never fails, since errors are printed with its help."""
    if os.environ.get("RANK"):
        return not _is_above("RANK", 0)
    return not any(_is_above(name, 0) for name in (*_RANKS, "SLURM_PROCID"))


def _is_typed_into_srun_shell() -> bool:
    """Under `srun --pty bash`, every task is a shell, and only the first gets what the user types.

    An srun that is started from that shell passes the same variables on, so the task's own program decides.
    """
    env = os.environ
    if "SLURM_PTY_PORT" not in env or _number("SLURM_PROCID") != 0:
        return False
    try:
        program, *arguments = Path("/proc", env["SLURM_TASK_PID"], "cmdline").read_text().strip("\0").split("\0")
    except (KeyError, OSError):
        program, arguments = env.get("SLURM_JOB_NAME", ""), []
    return Path(program).name.lstrip("-") in _SHELLS and all(argument.startswith("-") for argument in arguments)


def require_no_other_ranks(per_node: int, nodes: int) -> None:
    """For a process that is no launcher's rank, and runs that many itself. It must not be one of several such."""
    env = os.environ
    found = [name for name in _RANKS if _is_above(name, 0)] + [name for name in _SIZES if _is_above(name, 1)]
    if found == ["WORLD_SIZE"] and _number("WORLD_SIZE") == per_node and not env.keys() & {"RANK", "NODE_RANK"}:
        found = []
    if found and nodes == 1:
        variables = " ".join(f"{name}={env[name]}" for name in found)
        raise UserError(
            f"The environment has {variables}, but not all that a rank needs, so this process would run alone. "
            "To run alone, unset that. For several nodes, run on each: torchrun --nnodes=<nodes> "
            "--node-rank=<its number> --nproc-per-node=gpu --master-addr=<the first node> -m robust_attention <command>"
        )
    tasks = _number("SLURM_STEP_NUM_TASKS", _number("SLURM_NTASKS", 1))
    if tasks > per_node * nodes:
        log.warning(
            "SLURM has given this job %d tasks, but srun has not started this command, so it runs on %d rank(s). "
            "Put `srun` in front of it (`srun --overlap` in the shell of `srun --pty`), or set trainer.devices.",
            tasks,
            per_node * nodes,
        )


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
class TimeoutSetting:
    """A limit on how long a rank waits, which an environment variable sets in seconds."""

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
CONNECT_TIMEOUT = TimeoutSetting("ROBUST_ATTENTION_CONNECT_TIMEOUT", 2 * 60)
# For the ranks to start, and for the collectives of training. One rank may be compiling, or saving a checkpoint.
STEP_TIMEOUT = TimeoutSetting("ROBUST_ATTENTION_STEP_TIMEOUT", 30 * 60)
# For work that each rank does alone. Under an attack, one rank's images may take hours longer than another's.
WORK_TIMEOUT = TimeoutSetting("ROBUST_ATTENTION_WORK_TIMEOUT", 12 * 60 * 60)
# For a loader's worker to deliver a batch.
LOADER_TIMEOUT = TimeoutSetting("ROBUST_ATTENTION_LOADER_TIMEOUT", 5 * 60)


def check_timeouts() -> None:
    """Refuse a bad value now, rather than at the first wait that uses it."""
    for timeout in (CONNECT_TIMEOUT, STEP_TIMEOUT, WORK_TIMEOUT, LOADER_TIMEOUT):
        timeout.read()


@dataclass(frozen=True)
class DistributedEnv:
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
        named = cls._from_torch_variables()
        if named is not None and (named.ranks > 1 or named.launcher != _BY_VARIABLES):
            return named
        by_task = cls._from_mpi() or cls._from_srun()
        if named is not None and by_task is not None:
            raise UserError(
                f"{by_task.launcher} has started {by_task.ranks} ranks, but WORLD_SIZE is 1, so each would run alone; "
                "unset RANK, LOCAL_RANK and WORLD_SIZE first."
            )
        return named or by_task

    @classmethod
    def _from_torch_variables(cls) -> Self | None:
        env = os.environ
        if not all(env.get(name) for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE")) or _number("LOCAL_RANK") < 0:
            return None
        launcher = env.get(LAUNCHER) or ("torchrun" if "TORCHELASTIC_RUN_ID" in env else _BY_VARIABLES)
        rank, local_rank, ranks = map(_number, ("RANK", "LOCAL_RANK", "WORLD_SIZE"))
        if not 0 <= rank < ranks:
            raise UserError(f"RANK is {rank} and WORLD_SIZE is {ranks}; ranks count from 0, so mend or unset them.")
        if "LOCAL_WORLD_SIZE" in env:
            nodes = ranks / max(_number("LOCAL_WORLD_SIZE"), 1)
        elif _number("SLURM_STEP_NUM_TASKS", 0) == ranks:
            nodes = _number("SLURM_STEP_NUM_NODES", 1)
        elif rank != local_rank:
            raise UserError("RANK is not LOCAL_RANK, so there are several nodes; set LOCAL_WORLD_SIZE on all of them.")
        else:
            nodes = 1
        return cls._even(rank, local_rank, ranks, nodes, launcher)

    @classmethod
    def _from_mpi(cls) -> Self | None:
        for names in _MPI_VARIABLES:
            if all(name in os.environ for name in names):
                rank, local_rank, ranks, per_node = map(_number, names)
                return cls._even(rank, local_rank, ranks, ranks / per_node, "mpirun") if ranks > 1 else None
        return None

    @classmethod
    def _from_srun(cls) -> Self | None:
        env = os.environ
        # A batch script and an interactive shell have these variables too, but are one process.
        in_shell = env.get("ENVIRONMENT") == "BATCH" or env.get("SLURM_JOB_NAME") in ("bash", "interactive")
        ranks = _number("SLURM_STEP_NUM_TASKS", 1 if in_shell else _number("SLURM_NTASKS", 1))
        if ranks == 1 or "SLURM_PROCID" not in env or _is_typed_into_srun_shell():
            return None
        nodes = _number("SLURM_STEP_NUM_NODES", _number("SLURM_NNODES", 1))
        return cls._even(_number("SLURM_PROCID"), _number("SLURM_LOCALID"), ranks, nodes, "srun")

    def __str__(self) -> str:
        return f"Rank {self.rank} of {self.ranks} on {platform.node()}, started by {self.launcher}"

    @classmethod
    def _even(cls, rank: int, local_rank: int, ranks: int, nodes: float, launcher: str) -> Self:
        if nodes < 1 or nodes % 1 or ranks % nodes or rank % (ranks // nodes) != local_rank:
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

    def rendezvous(self) -> dict[str, str]:
        """Rank 0's address, unless it has been given."""
        env = os.environ
        # The first of a list such as gpu[03-05,9],big1.
        first = re.sub(r"\[(\d+)[^]]*\]", r"\1", env.get("SLURM_STEP_NODELIST") or env.get("SLURM_NODELIST", ""))
        step = 31 * int(env.get("SLURM_JOB_ID", 0)) + int(env.get("SLURM_STEP_ID", 0))
        if not 0 < _number("MASTER_PORT", _FIRST_PORT) < 2**16:
            raise UserError(f"MASTER_PORT is {env['MASTER_PORT']}; give a port from 1 to 65535.")
        if self.launcher == "mpirun":  # It may use any of the job's nodes, and several may run on one machine.
            first, step = "", derive_seed(env.get("PMIX_NAMESPACE", ""))
        address = env.get("MASTER_ADDR") or ("127.0.0.1" if self.nodes == 1 else first.partition(",")[0])
        if not address:
            raise UserError(
                "Several nodes need a place to meet; set MASTER_ADDR to the first one on all of them "
                "(mpirun passes it on with -x or -genv), or use srun."
            )
        return {"MASTER_ADDR": address, "MASTER_PORT": env.get("MASTER_PORT") or str(_FIRST_PORT + step % _PORTS)}
