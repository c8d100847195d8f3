"""Starts one job's ranks on this node, passes signals on to them, and ends them all when one fails.

Lightning's launcher runs the whole command again in each rank, and so a whole sweep; and its ranks outlive a kill.
"""

import gc
import itertools
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from robust_attention.distributed import signals
from robust_attention.distributed.env import (
    LAUNCHER,
    RENDEZVOUS_FILE,
    STEP_TIMEOUT,
    DistributedEnv,
    check_timeouts,
    usable_cores,
)
from robust_attention.errors import ReportedElsewhere, UserError
from robust_attention.files import read_json
from robust_attention.jobs.config import JobResult
from robust_attention.options import Count, require
from robust_attention.plugins.loading import with_imported_plugins

# For the others to report and to close their logs, after one rank has failed.
_GRACE_SECONDS = 20
_LOCK_SECONDS = 0.2
# By name, since Windows has no SIGKILL.
_SIGNAL_HINTS = {
    "SIGKILL": "; if memory ran out, lower max_device_batch or data.workers",
    "SIGABRT": f"; if NCCL timed out above, a rank hung or needs a higher {STEP_TIMEOUT.variable}",
}


def count_local_ranks(trainer: Any) -> tuple[int, int]:
    """The number on each node, and of nodes."""
    nodes, devices = require("trainer.num_nodes", trainer.get("num_nodes") or 1, Count), trainer.get("devices", 1)
    if type(devices) is int and devices > 0:
        return devices, nodes
    from robust_attention.console import quieten_libraries
    from robust_attention.training.devices import find_devices

    quieten_libraries()
    return find_devices({key: trainer[key] for key in ("accelerator", "devices") if key in trainer}).per_node, nodes


def supervise(command: str, config: dict[str, Any], per_node: int, nodes: int) -> JobResult:
    if nodes > 1 and not {"MASTER_ADDR", "NODE_RANK"} <= os.environ.keys():
        raise UserError(
            f"trainer.num_nodes={nodes} needs something to start the other nodes; use hydra/launcher=slurm, srun or "
            "torchrun, or run this on each node with MASTER_ADDR and NODE_RANK set."
        )
    check_timeouts()
    config = with_imported_plugins(config)
    first = _own_node(nodes) * per_node if nodes > 1 else 0
    ranks: list[subprocess.Popen[bytes]] = []
    with tempfile.TemporaryDirectory() as folder:
        outcome = Path(folder, "outcome.json")
        job = yaml.safe_dump({"command": command, "config": config, "outcome": str(outcome)}).encode() + b"\0"
        try:
            signals.defer(True)
            for local in range(per_node):
                ranks.append(_start(DistributedEnv(first + local, local, per_node, nodes, "trainer.devices"), folder))
            for rank in ranks:
                assert rank.stdin is not None
                with suppress(BrokenPipeError):
                    rank.stdin.write(job)
            codes = _wait(ranks)
        finally:
            signals.defer(False)
            for rank in ranks:
                rank.kill()
                rank.communicate()
        found = read_json(outcome) if outcome.is_file() else {}
    _raise_for(codes, first, nodes, found.get("error"))
    return JobResult(**found)


def _own_node(nodes: int) -> int:
    node = os.environ["NODE_RANK"]
    if not node.isdecimal() or int(node) >= nodes:
        raise UserError(f"NODE_RANK is '{node}'; with trainer.num_nodes={nodes}, give 0 to {nodes - 1}.")
    return int(node)


def _start(env: DistributedEnv, folder: str) -> subprocess.Popen[bytes]:
    # A rank may be neither under the scheduler's eye nor in reach of the terminal: this process speaks for it.
    environment = {name: value for name, value in os.environ.items() if name != "SLURM_JOB_ID"}
    environment |= env.variables() | env.rendezvous() | {"PYTHONPATH": os.pathsep.join(sys.path)}
    environment[LAUNCHER] = env.launcher
    environment.setdefault("OMP_NUM_THREADS", str(max(1, usable_cores() // env.per_node)))
    if env.nodes == 1:
        environment[RENDEZVOUS_FILE] = os.path.join(folder, "meeting")  # noqa: PTH118
        if sys.platform == "linux":
            environment.setdefault("GLOO_SOCKET_IFNAME", "lo")
    program = [sys.executable, "-P", "-m", "robust_attention.launch.worker"]
    return subprocess.Popen(program, bufsize=0, stdin=subprocess.PIPE, env=environment, start_new_session=True)


def _wait(ranks: list[subprocess.Popen[bytes]]) -> list[int | None]:
    """Their exit codes; None for one that had to be killed."""
    passed_on, deadline = False, float("inf")
    while None in (codes := [rank.poll() for rank in ranks]) and time.monotonic() < deadline:
        if signals.received() and not passed_on:
            passed_on = True
            for rank in ranks:
                rank.send_signal(signals.received())
        if any(codes):
            deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
        time.sleep(0.05)
    return codes


def _raise_for(codes: list[int | None], first: int, nodes: int, cause: str | None) -> None:
    for rank, code in enumerate(codes, first):
        if code is not None and code < 0 and not signals.received():
            name = signal.Signals(-code).name
            raise UserError(f"Rank {rank} was killed by {name}{_SIGNAL_HINTS.get(name, '')}. Run it again to resume.")
    if 1 in codes and nodes > 1:
        raise UserError("The job failed. If the cause is not above, it is in another node's output.")
    if 1 in codes:
        raise ReportedElsewhere(cause or "It failed, as said above.")
    stopped = [code - 128 for code in codes if code is not None and code - 128 in signals.SIGNALS]
    if signals.received() or stopped:
        raise signals.Stopped(signals.received() or stopped[0])
    if any(code != 0 for code in codes):
        raise UserError(f"The ranks ended with the codes {codes}; see their output above.")


@contextmanager
def on_a_free_gpu(config: dict[str, Any], folder: Path) -> Iterator[dict[str, Any]]:
    """For jobs that run side by side: gives a one-GPU job a GPU that no other job of its sweep holds, or waits for one.

    Args:
        folder: the sweep's own, for the locks.
    """
    import torch

    trainer = config["trainer"]
    wants_one = trainer.get("devices") == 1 and trainer.get("accelerator") in ("auto", "gpu", "cuda")
    gpus = torch.cuda.device_count() if wants_one else 0
    if not gpus:
        yield config
        return
    for index in itertools.cycle(range(gpus)):
        lock = FileLock(folder / f"gpu{index}.lock", timeout=_LOCK_SECONDS)
        with suppress(Timeout):
            lock.acquire()
            break
    try:
        yield config | {"trainer": trainer | {"devices": [index]}}
    finally:
        gc.collect()
        torch.cuda.empty_cache()  # This process's next job may get another GPU.
        lock.release()
