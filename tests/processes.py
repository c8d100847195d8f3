"""Runs a command in processes of its own, as torchrun's ranks if there are several, and breaks it on purpose.

They are forked from a server that has done the imports, which take longer than these runs.
"""

import contextlib
import math
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
from multiprocessing import forkserver
from pathlib import Path
from typing import NamedTuple
from unittest import mock

from robust_attention.distributed.env import RENDEZVOUS_FILE, DistributedEnv

_CONTEXT = multiprocessing.get_context("forkserver")
# Not multiprocessing's own, which another test may have started without the imports that make a job start at once.
_SERVER = forkserver.ForkServer()


def _start_server():
    """The server does not get this process's `sys.path`, without which `tests` may be some library's package."""
    _SERVER.set_forkserver_preload(
        ["robust_attention.jobs.planning", "sklearn.datasets", "torch._dynamo", "tests.warm_up"]
    )
    with mock.patch.dict(os.environ, PYTHONPATH=os.pathsep.join([str(Path(__file__).parents[1]), *sys.path])):
        _SERVER.ensure_running()


class Blow(NamedTuple):
    """At `place`, when the run has taken `step` steps: a signal to the rank and its workers, or else an error."""

    place: str  # "batch", "validation" or "save"; "cell", where `step` counts saved cells; "nan" spoils the loss
    step: int
    signal: int | None = signal.SIGKILL
    rank: int | None = None  # None: every rank


class Ended(NamedTuple):
    codes: list[int]
    printed: str


def _arm(blow):
    from robust_attention.robustness.evaluation import Evaluation
    from robust_attention.tasks.classification import ClassificationModule
    from robust_attention.training.callbacks import checkpointing

    def strike():
        if blow.signal is None:
            raise ZeroDivisionError("planted")
        # From outside, as a scheduler's comes: a worker obeys its own parent's SIGTERM.
        assert os.getpgid(0) == os.getpid(), "The group must hold only this rank and its workers."
        subprocess.run(
            ["bash", "-c", f"kill -{int(blow.signal)} -- -{os.getpid()}"], start_new_session=True, check=True
        )

    def before(method):
        original, struck = getattr(ClassificationModule, method), []

        def wrapped(module, *arguments):
            if module.global_step == blow.step and not struck:
                struck.append(True)
                strike()
            return original(module, *arguments)

        setattr(ClassificationModule, method, wrapped)

    def save(file, checkpoint, write=checkpointing.write_checkpoint):
        if checkpoint["global_step"] == blow.step and file.name == "last.ckpt":
            os.fsync = lambda _: strike()
        write(file, checkpoint)

    def spoilt(module, batch, loss=ClassificationModule.loss):
        value, extras = loss(module, batch)
        return value + (math.nan if module.global_step == blow.step else 0), extras

    def save_cell(evaluation, *arguments, save=Evaluation.save_cell):
        if evaluation.cells_scored == blow.step:
            strike()
        save(evaluation, *arguments)

    if blow.place == "cell":
        Evaluation.save_cell = save_cell
    elif blow.place == "nan":
        ClassificationModule.loss = spoilt
    elif blow.place == "save":
        checkpointing.write_checkpoint = save
    else:
        before("loss" if blow.place == "batch" else "validation_step")


def _rank(command, words, environment, folder, output, blow):
    from robust_attention.cli import main

    os.setsid()
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    with Path(output).open("a") as stream:
        for standard in (1, 2):
            os.dup2(stream.fileno(), standard)
    sys.stdout, sys.stderr = (os.fdopen(standard, "w", buffering=1, closefd=False) for standard in (1, 2))
    if blow is not None:
        _arm(blow)
    main(command, words)


def launch(command, *words, ranks=1, blow=None, variables=None, **keys):
    """`variables` gives a rank's environment from its number, in place of torchrun's."""
    words = [*map(str, words), *(f"{key}={value}" for key, value in keys.items())]
    _start_server()
    with tempfile.TemporaryDirectory() as folder:
        processes, output = [], Path(folder) / "output"
        for rank in range(ranks):
            own = (
                variables(rank)
                if variables
                else DistributedEnv(rank, rank, ranks, 1, "").variables()
                if ranks > 1
                else {}
            )
            environment = os.environ | own | {RENDEZVOUS_FILE: f"{folder}/meeting", "GLOO_SOCKET_IFNAME": "lo"}
            own_blow = blow if blow and blow.rank in (None, rank) else None
            processes.append(
                _CONTEXT.Process(target=_rank, args=(command, words, environment, Path.cwd(), output, own_blow))
            )
            with mock.patch.object(forkserver, "connect_to_new_process", _SERVER.connect_to_new_process):
                processes[-1].start()
        for process in processes:
            process.join(120)
        codes = [process.exitcode for process in processes]
        for process in processes:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        assert None not in codes, f"A rank hangs:\n{output.read_text()}"
        return Ended(codes, output.read_text())


def succeed(command, *words, **keys):
    codes, printed = launch(command, *words, **keys)
    assert not any(codes), printed
    return printed
