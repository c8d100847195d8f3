"""How long ranks wait for each other, what they say when they give up, and their share of the cores."""

import os
import signal
import time
from contextlib import redirect_stderr
from datetime import timedelta
from pathlib import Path

import pytest
import torch
from torch import distributed

from robust_attention.console import mistakes_as_messages
from robust_attention.data.loading import count_workers
from robust_attention.distributed import env, process_group
from robust_attention.distributed.collectives import Ranks
from robust_attention.distributed.env import RENDEZVOUS_FILE, DistributedEnv
from robust_attention.errors import UserError
from robust_attention.launch import local
from tests.commands import TINY, mistake
from tests.processes import _CONTEXT

CONNECT, STEP, WORK = (f"ROBUST_ATTENTION_{name}_TIMEOUT" for name in ("CONNECT", "STEP", "WORK"))
_COLLECTIVES = {
    "largest": lambda: Ranks.of_job().all_reduce_max(1),
    "all_gather": lambda: Ranks.of_job().all_gather(lambda: 1),
    "ddp": lambda: distributed.all_reduce(torch.ones(1)),
}


def _rank(rank, barrier, folder, variables, collective, late_start, late_collective):
    os.chdir(folder)
    barrier.wait()  # Imports do not count as lateness.
    os.environ.update({RENDEZVOUS_FILE: str(Path("meeting").absolute()), "GLOO_SOCKET_IFNAME": "lo"} | variables)
    with Path(f"rank{rank}").open("w") as stream, redirect_stderr(stream), mistakes_as_messages():
        time.sleep(rank * late_start)
        with process_group.joined(DistributedEnv(rank, rank, 2, 1, ""), {"accelerator": "cpu"}):
            time.sleep(rank * late_collective)
            _COLLECTIVES[collective]()


def first_of_two_ranks(variables, collective, late_start=0, late_collective=0):
    """Rank 0's exit code and stderr, when rank 1 is late by so many seconds."""
    arguments = _CONTEXT.Barrier(2), Path.cwd(), variables, collective, late_start, late_collective
    ranks = [_CONTEXT.Process(target=_rank, args=(rank, *arguments)) for rank in (0, 1)]
    for rank in ranks:
        rank.start()
    ranks[0].join(60)
    code = ranks[0].exitcode
    for rank in ranks:
        rank.kill()
        rank.join()
    return code, Path("rank0").read_text()


@pytest.mark.slow
@pytest.mark.parametrize(("collective", "variable"), [("largest", STEP), ("ddp", STEP), ("all_gather", WORK)])
@pytest.mark.long
def test_a_rank_gives_up_on_one_that_hangs_and_names_the_limit(collective, variable):
    code, printed = first_of_two_ranks({variable: "2"}, collective, late_collective=600)
    assert (code, printed.count("\n")) == (1, 1), printed
    assert printed.startswith("error: Rank 0 timed out after waiting 2 s")
    assert variable in printed


@pytest.mark.slow
def test_a_rank_that_never_starts_is_one_line():
    code, printed = first_of_two_ranks({STEP: "1"}, "largest", late_start=600)
    assert (code, printed.count("\n")) == (1, 1), printed
    assert "did not meet the other ranks" in printed


@pytest.mark.slow
@pytest.mark.parametrize(
    ("variables", "collective", "late_start"),
    [({CONNECT: "2"}, "largest", 3), ({CONNECT: "2"}, "ddp", 0), ({CONNECT: "2", STEP: "2"}, "all_gather", 0)],
)
@pytest.mark.long
def test_a_slow_rank_is_not_held_to_the_shorter_limits(variables, collective, late_start):
    assert first_of_two_ranks(variables, collective, late_start, late_collective=3) == (0, "")


@pytest.mark.slow
def test_a_wrong_interface_is_one_line_with_its_cause():
    code, printed = first_of_two_ranks({"GLOO_SOCKET_IFNAME": "absent0"}, "largest")
    assert (code, printed.count("\n")) == (1, 1), printed
    assert "Unable to find address for: absent0" in printed
    assert "GLOO_SOCKET_IFNAME (now absent0)" in printed


def test_on_gpus_nccl_has_a_timeout_and_a_failure_of_the_gloo_group_is_told(monkeypatch):
    timeouts = {}

    def new_group(backend, timeout):
        timeouts[backend] = timeout
        raise RuntimeError("Connection refused")

    monkeypatch.setattr(os, "environ", os.environ | {STEP: "600"})
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(process_group, "_rendezvous", lambda _: None)
    monkeypatch.setattr(distributed, "init_process_group", lambda name, timeout, **_: timeouts.update({name: timeout}))
    monkeypatch.setattr(distributed, "get_rank", lambda: 1)
    monkeypatch.setattr(distributed, "new_group", new_group)
    with (
        pytest.raises(UserError, match=r"Rank 1 .*\(Connection refused\); set GLOO_SOCKET_IFNAME"),
        process_group.joined(DistributedEnv(1, 1, 2, 1, ""), {}),
    ):
        pass
    assert timeouts == {"nccl": timedelta(minutes=11), "gloo": timedelta(minutes=2)}


@pytest.mark.parametrize(("variable", "value"), [(CONNECT, "0"), (STEP, "30m"), (WORK, "9" * 20)])
def test_a_bad_timeout_is_refused_before_the_ranks_start(monkeypatch, variable, value):
    monkeypatch.setenv(variable, value)
    assert f"{variable} is '{value}'; give a whole number" in mistake("train", *TINY, "trainer.devices=2")


@pytest.mark.parametrize(
    ("codes", "nodes", "message"), [([1, 1], 2, "another node's output"), ([-signal.SIGABRT, 1], 1, STEP)]
)
def test_the_launcher_explains_ranks_that_may_have_ended_without_a_line(codes, nodes, message):
    with pytest.raises(UserError, match=message):
        local._raise_for(codes, 0, nodes, None)


@pytest.mark.parametrize(
    ("slurm", "usable", "workers"),
    [
        ("", 40, 9),
        ("STEP_NUM_TASKS=4 CPUS_PER_TASK=10 CPUS_ON_NODE=64", 64, 9),
        ("STEP_NUM_TASKS=4 CPUS_PER_GPU=10 CPUS_ON_NODE=40", 10, 9),
        # srun does not pass on its own --cpus-per-gpu, whether or not it binds the ranks.
        ("STEP_NUM_TASKS=4 CPUS_ON_NODE=40", 10, 9),
        ("STEP_NUM_TASKS=4 CPUS_ON_NODE=40", 128, 9),
        ("STEP_NUM_TASKS=4 CPUS_ON_NODE=40", 1, 1),
        # A torchrun on each of two nodes.
        ("STEP_NUM_TASKS=2 STEP_NUM_NODES=2 CPUS_PER_TASK=40 CPUS_ON_NODE=40", 40, 9),
    ],
)
def test_four_ranks_share_their_nodes_cores_once(monkeypatch, slurm, usable, workers):
    monkeypatch.setattr(os, "environ", dict(f"SLURM_{pair}".split("=") for pair in slurm.split()))
    monkeypatch.setattr(env, "usable_cores", lambda: usable)
    assert count_workers("auto", torch.device("cuda"), 4) == workers
