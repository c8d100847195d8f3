"""What Ctrl-C, SIGTERM and a scheduler's warning do: they end a job, but never with steps unsaved."""

import os
import signal
import subprocess
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from robust_attention.errors import UserError, first_line
from robust_attention.version import SLURM_SCRIPTS

# submitit warns of the time limit with SIGUSR2, and most sbatch scripts with SIGUSR1.
WARNINGS = tuple(getattr(signal, name) for name in ("SIGUSR1", "SIGUSR2") if hasattr(signal, name))
SIGNALS = (signal.SIGINT, signal.SIGTERM, *WARNINGS)
# Names a file. The batch script requeues the job if that exists, for a container has no scontrol.
REQUEUE_MARK = "ROBUST_ATTENTION_REQUEUE_MARK"
MAX_REQUEUES = "ROBUST_ATTENTION_MAX_REQUEUES"
_NO_REQUEUES_LEFT = 3  # the exit status of requeue.sh


class Stopped(BaseException):
    def __init__(self, number: int) -> None:
        super().__init__(signal.Signals(number).name)
        self.number = number


@dataclass
class _State:
    received: int = 0
    deferred: bool = False


_state = _State()


def received() -> int:
    """The first signal that came, or 0."""
    return _state.received


def _handle(number: int, _: Any) -> None:
    first, _state.received = not _state.received, _state.received or number
    if number in WARNINGS and (mark := os.environ.get(REQUEUE_MARK)):
        with suppress(OSError):
            Path(mark).touch()
    # A second Ctrl-C does not wait.
    if (first and not _state.deferred) or (not first and number == signal.SIGINT):
        raise Stopped(number)


@contextmanager
def handling_signals() -> Iterator[None]:
    """A signal raises `Stopped`, unless it is deferred."""
    in_charge = threading.current_thread() is threading.main_thread()
    before = {number: signal.signal(number, _handle) for number in SIGNALS if in_charge}
    try:
        yield
    except Exception as error:
        # An interrupted import, or a rank whose peer has stopped, raises something else.
        if _state.received and not isinstance(error, UserError | OSError):
            raise Stopped(_state.received) from error
        raise
    finally:
        _state.received, _state.deferred = 0, False
        for number, handler in before.items():
            signal.signal(number, handler or signal.SIG_DFL)


@contextmanager
def ending_at_once() -> Iterator[None]:
    """For a wait inside a library, where Python's handlers do not run, while there is nothing to save."""
    in_charge = threading.current_thread() is threading.main_thread()
    before = {number: signal.signal(number, signal.SIG_DFL) for number in (signal.SIGINT, signal.SIGTERM) if in_charge}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def defer(deferred: bool) -> None:
    """While it is set, a signal is only noted; whoever sets it must look at `received`."""
    _state.deferred = deferred


def requeue_if_warned(stop: Stopped) -> bool:
    """Whether the job comes back by itself."""
    if stop.number not in WARNINGS or "SLURM_JOB_ID" not in os.environ:
        return False
    # Our batch scripts requeue the job themselves. Under a user's own, rank 0 does.
    is_first = all(os.environ.get(name, "0") == "0" for name in ("RANK", "SLURM_PROCID"))
    options = [] if is_first and REQUEUE_MARK not in os.environ else ["--check"]
    try:
        done = subprocess.run(
            ["bash", SLURM_SCRIPTS / "requeue.sh", *options], capture_output=True, text=True, timeout=60
        )
    except (OSError, subprocess.SubprocessError) as error:
        raise UserError(f"The job has saved, but cannot be requeued ({first_line(error)}); submit it again.") from error
    if done.returncode not in (0, _NO_REQUEUES_LEFT):
        raise UserError(f"The job has saved, but cannot be requeued ({done.stderr.strip()}); submit it again.")
    return done.returncode == 0
