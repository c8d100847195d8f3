"""Starts loader workers from a fork server.

A job has threads, such as Gloo's, and a fork of it can hang on a lock that one of them held. The fork server is a
fresh process that has only imported this package. This module imports no torch, so the server can start early.
"""

import multiprocessing
import os
import signal
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing import forkserver, resource_tracker
from types import ModuleType
from typing import Any
from unittest import mock

from robust_attention.data import worker_package
from robust_attention.distributed.env import LOADER_TIMEOUT
from robust_attention.distributed.signals import SIGNALS
from robust_attention.errors import UserError

# Not multiprocessing's own, which the user's program may use too, and whose processes must get their signals.
_server = forkserver.ForkServer()


def start_server() -> None:
    """Returns at once. The server does its imports while this process goes on."""
    _server.set_forkserver_preload(["robust_attention.tasks"])
    # Without PYTHONSAFEPATH, a file in the current folder would hide a library from the server.
    variables = {"PYTHONPATH": os.pathsep.join(sys.path), "PYTHONSAFEPATH": "1", "OMP_NUM_THREADS": "1"}
    with mock.patch.dict(os.environ, variables):
        for helper in (resource_tracker, _server):
            # A scheduler signals every process of a job. These two and the workers inherit the mask, and so live on
            # while the job saves.
            before = signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
            try:
                helper.ensure_running()
            finally:
                signal.pthread_sigmask(signal.SIG_SETMASK, before)


@contextmanager
def sending_to_workers(*objects: Any) -> Iterator[list[Any]]:
    """A stand-in for each object, for the workers that start within this block. In a worker it becomes the object.

    The objects are pickled once, and all workers map the same copy of their arrays.
    """
    start_server()
    ours = mock.patch.object(forkserver, "connect_to_new_process", _server.connect_to_new_process)
    with tempfile.TemporaryFile() as file, ours, _limiting_the_wait():
        package = worker_package.Package(objects, file)
        # multiprocessing would run the user's script again in each worker. Its classes are in the package instead.
        main, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
        try:
            yield package.items()
        finally:
            sys.modules["__main__"] = main


@contextmanager
def _limiting_the_wait() -> Iterator[None]:
    """Kills a server that starts no worker in time, which ends the wait for it with an error."""
    seconds, is_late = LOADER_TIMEOUT.read().total_seconds(), threading.Event()

    def give_up() -> None:
        is_late.set()
        os.kill(_server._forkserver_pid, signal.SIGKILL)  # type: ignore[attr-defined]

    timer = threading.Timer(seconds, give_up)
    timer.daemon = True
    timer.start()
    try:
        yield
    except (OSError, EOFError) as error:
        if not is_late.is_set():
            raise
        raise UserError(
            f"The loader's workers did not start within {seconds:.0f} s. Check that Python's packages can be read, and "
            f"run the job again; if that is only slow, raise {LOADER_TIMEOUT.variable}."
        ) from error
    finally:
        timer.cancel()


def start_worker(_worker: int) -> None:
    """A `worker_init_fn`. The worker ends when the job does, or at a SIGTERM from the job itself."""
    job = multiprocessing.parent_process()
    assert job is not None

    def wait_for_job() -> None:
        job.join()
        os._exit(0)

    def wait_for_sigterm() -> None:
        while signal.sigwaitinfo([signal.SIGTERM]).si_pid != job.pid:
            pass
        os._exit(0)

    signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)  # A fork server that died is started again without the mask.
    threading.Thread(target=wait_for_job, daemon=True).start()
    if hasattr(signal, "sigwaitinfo"):
        threading.Thread(target=wait_for_sigterm, daemon=True).start()
    else:  # macOS does not say who sent a signal.
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
    if worker_package.failure is not None:
        raise worker_package.failure
