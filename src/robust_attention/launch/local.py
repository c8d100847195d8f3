"""Starts one job's ranks on this node, passes signals on to them, and ends them all when one fails.

Lightning's launcher runs the whole command again in each rank, and so a whole sweep; and its ranks outlive a kill.
"""

import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from typing import Any

import yaml

from robust_attention.core.plugins import with_imported_plugins
from robust_attention.core.validation import require_integer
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

# For the others to report and to close their logs, after one rank has failed.
_GRACE_SECONDS = 20
# By name, since Windows has no SIGKILL.
_SIGNAL_HINTS = {
    "SIGKILL": "; if memory ran out, lower max_device_batch or data.workers",
    "SIGABRT": f"; if NCCL timed out above, a rank hung or needs a higher {STEP_TIMEOUT.variable}",
}


def count_local_ranks(trainer: Any) -> tuple[int, int]:
    """The number on each node, and of nodes."""
    if not isinstance(trainer, dict):
        raise UserError("trainer is a group of options; set them as trainer.<option>=...")
    nodes, devices = require_integer("trainer.num_nodes", trainer.get("num_nodes") or 1), trainer.get("devices", 1)
    if type(devices) is int and devices > 0:
        return devices, nodes
    from robust_attention.jobs.console import quieten_libraries
    from robust_attention.training.devices import find_devices

    quieten_libraries()
    return find_devices({key: trainer[key] for key in ("accelerator", "devices") if key in trainer}).per_node, nodes


def supervise(command: str, config: dict[str, Any], per_node: int, nodes: int) -> None:
    if nodes > 1 and not {"MASTER_ADDR", "NODE_RANK"} <= os.environ.keys():
        raise UserError(
            f"trainer.num_nodes={nodes} needs something to start the other nodes; use hydra/launcher=slurm, srun or "
            "torchrun, or run this on each node with MASTER_ADDR and NODE_RANK set."
        )
    check_timeouts()
    job = yaml.safe_dump({"command": command, "config": with_imported_plugins(config)}).encode() + b"\0"
    first = _own_node(nodes) * per_node if nodes > 1 else 0
    ranks: list[subprocess.Popen[bytes]] = []
    with tempfile.TemporaryDirectory() as folder:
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
    _raise_for(codes, first, nodes)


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


def _raise_for(codes: list[int | None], first: int, nodes: int) -> None:
    for rank, code in enumerate(codes, first):
        if code is not None and code < 0 and not signals.received():
            name = signal.Signals(-code).name
            raise UserError(f"Rank {rank} was killed by {name}{_SIGNAL_HINTS.get(name, '')}. Run it again to go on.")
    if 1 in codes and nodes > 1:
        raise UserError("The job failed. If the cause is not above, it is in another node's output.")
    if 1 in codes:
        raise ReportedElsewhere("It failed, as said above.")
    stopped = [code - 128 for code in codes if code is not None and code - 128 in signals.SIGNALS]
    if signals.received() or stopped:
        raise signals.Stopped(signals.received() or stopped[0])
    if any(code != 0 for code in codes):
        raise UserError(f"The ranks ended with the codes {codes}; see their output above.")
