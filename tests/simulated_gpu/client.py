"""Runs commands and functions on the simulated GPU, each in a fresh process. Tests get it as `simulated_gpu`.

    def break_something(monkeypatch):  # At module level: it is pickled, and called in each rank before the command.
        monkeypatch.setattr("robust_attention.models.decoder.sinusoids", ...)

    def test_it(simulated_gpu):
        result = simulated_gpu.run("train", *tiny_task("digits"), run_dir="run", patch=break_something)
        assert "warning:" in result.stderr
        assert suites("run")["clean"]["samples"] == 2

A job has the test's working directory and environment. A new Python process that it starts has no GPU.
"""

import contextlib
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from robust_attention.cli import main
from tests.commands import CHECKOUT, to_argv
from tests.simulated_gpu.fake_triton import KernelLaunch

# A real GPU stays hidden, and a process with a pool of threads must not fork.
_ENVIRONMENT = {
    "CUDA_VISIBLE_DEVICES": "",
    "TRITON_INTERPRET": "1",
    "OMP_NUM_THREADS": "1",
    "PYTHONUNBUFFERED": "1",
    "PYTHONFAULTHANDLER": "1",
}


class Job(NamedTuple):
    pickled_work: bytes  # Unpickled only in the child, since that imports the test's module.
    ranks: int
    gpus: int
    capability: tuple[int, int]
    cwd: Path
    environment: dict[str, str]
    scratch: Path


class Result(NamedTuple):
    """The output is that of all ranks; the last three fields are rank 0's."""

    codes: list[int]
    stdout: str
    stderr: str
    value: Any  # what the function returned
    syncs: list[str]  # each time that the host would have waited for the GPU, as "<operation> at <module>:<line>"
    launches: list[KernelLaunch]  # of Triton kernels


class SimulatedGpu:
    def __init__(self):
        self._server = None

    def run(self, command, *overrides, ranks=1, gpus=None, capability=(9, 0), patch=None, code=0, **keys):
        """Runs `robust-attention <command> <overrides> <key>=<value>`. The other arguments are those of `call`."""
        function = partial(main, command, to_argv(overrides, keys))
        return self.call(function, ranks=ranks, gpus=gpus, capability=capability, patch=patch, code=code)

    def call(self, function, *, ranks=1, gpus=None, capability=(9, 0), patch=None, code=0):
        """Calls a module-level function, or a `partial` of one.

        Args:
            ranks: how many processes call it, with the variables that torchrun sets.
            gpus: how many GPUs they see; by default one for each rank.
            capability: the GPUs' compute capability.
            patch: a module-level function that each rank calls first, with a `pytest.MonkeyPatch`.
            code: the exit code that every rank must have, or None for any.
        """
        work, environment = pickle.dumps((function, patch)), os.environ | _ENVIRONMENT
        with tempfile.TemporaryDirectory() as folder:
            scratch = Path(folder)
            codes = self._submit(Job(work, ranks, gpus or ranks, capability, Path.cwd(), environment, scratch))
            stdout, stderr = (scratch / "stdout").read_text(), (scratch / "stderr").read_text()
            report = (
                pickle.loads((scratch / "report").read_bytes()) if (scratch / "report").exists() else (None, [], [])
            )
        assert None not in codes, f"A rank hangs:\n{stdout}\n{stderr}"
        assert code is None or codes == [code] * ranks, f"The exit codes are {codes}, not {code}:\n{stdout}\n{stderr}"
        return Result(codes, stdout, stderr, *report)

    def close(self):
        if self._server is not None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._server.pid, signal.SIGKILL)
            self._server.wait()
            self._connection.close()
            self._server = None

    def _submit(self, job):
        if self._server is None:
            self._start()
        try:
            self._connection.send(job)
            return self._connection.recv()
        except BaseException as error:
            error.add_note("If the simulated GPU's server has died, the cause is in the captured stderr.")
            self.close()  # Or the next job would get this one's answer.
            raise

    def _start(self):
        self._connection, servers_end = multiprocessing.Pipe()
        path = os.pathsep.join([str(CHECKOUT), *sys.path])
        with servers_end:
            self._server = subprocess.Popen(
                [sys.executable, "-P", "-m", "tests.simulated_gpu.server", str(servers_end.fileno())],
                env=os.environ | _ENVIRONMENT | {"PYTHONPATH": path},
                stdin=subprocess.DEVNULL,
                pass_fds=[servers_end.fileno()],
                start_new_session=True,
            )
