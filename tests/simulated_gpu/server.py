"""The process that has the simulated GPU. It does the slow imports once, then forks for each job and rank.

Usage: python -m tests.simulated_gpu.server FD, where FD is a connection to a `SimulatedGpu`.
"""

import contextlib
import importlib
import multiprocessing
import os
import pickle
import sys
from multiprocessing.connection import Connection

import pytest

from robust_attention.distributed.env import RENDEZVOUS_FILE, DistributedEnv
from robust_attention.errors import UserError
from tests.simulated_gpu import fake_cuda, fake_nccl, fake_triton
from tests.simulated_gpu.fake_tensors import state

_PRELOADED = (
    "robust_attention.jobs.planning",
    "robust_attention.openmmlab.pipeline",
    "sklearn.datasets",
    "tests.commands",
    "tests.warm_up",
)
_HANG_SECONDS = 600


def serve(connection):
    for simulation in (fake_cuda, fake_nccl, fake_triton):
        simulation.install()
    _warm_up()
    while True:
        try:
            job = connection.recv()
        except EOFError:
            os._exit(0)  # torch's own shutdown would call into the patched hooks after Python has freed them.
        connection.send(_run_ranks(job))


def _warm_up():
    for name in _PRELOADED:
        with contextlib.suppress(ImportError, UserError):  # An extra may be missing.
            importlib.import_module(name)


def _run_ranks(job):
    """Their exit codes; None for one that hangs."""
    context = multiprocessing.get_context("fork")
    ranks = [context.Process(target=_run_rank, args=(job, rank)) for rank in range(job.ranks)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join(_HANG_SECONDS)
    codes = [process.exitcode for process in ranks]
    for process in ranks:
        process.kill()
    return codes


def _run_rank(job, rank):
    for descriptor, name in ((1, "stdout"), (2, "stderr")):
        with (job.scratch / name).open("a") as stream:
            os.dup2(stream.fileno(), descriptor)
    os.chdir(job.cwd)
    os.environ.clear()
    os.environ.update(job.environment)
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(["-1"] * job.gpus)  # mmengine reads an entry for each rank.
    if job.ranks > 1:
        os.environ.update(DistributedEnv(rank, rank, job.ranks, 1, "").variables())
        os.environ.update({RENDEZVOUS_FILE: str(job.scratch / "rendezvous"), "GLOO_SOCKET_IFNAME": "lo"})
    state.count, state.capability = job.gpus, job.capability

    function, patch = pickle.loads(job.pickled_work)
    value = None
    try:
        if patch is not None:
            patch(pytest.MonkeyPatch())
        value = function()
    finally:
        if rank == 0:
            (job.scratch / "report").write_bytes(pickle.dumps((value, state.syncs, state.launches)))


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])))
