"""What a command prints: news on stdout, warnings and a user's mistakes on stderr."""

import io
import logging
import os
import signal
import sys
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from typing import Any, Self, TextIO

from robust_attention.distributed.env import DistributedEnv, RankTimeout, is_first_rank
from robust_attention.distributed.signals import Stopped, handling_signals, received, requeue_if_warned
from robust_attention.errors import ReportedElsewhere, UserError, explain

log = logging.getLogger("robust_attention")

_INTERRUPTED = 130
_LIGHTNING_LOGGERS = ("lightning.pytorch", "lightning.fabric")


class _Console(logging.Handler):
    """Speaks on the first rank only, and gives each warning once."""

    def __init__(self) -> None:
        super().__init__()
        self._warned: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        message = record.getMessage()
        if not is_first_rank() or message in self._warned:
            return
        if record.levelno < logging.WARNING:
            print(message, flush=True)
        else:
            self._warned.add(message)
            print(f"warning: {message}", file=sys.stderr, flush=True)


class ConsoleLog(logging.Handler):
    """Appends what the console shows to a file, and the error that ends it. Lines wait here until there is a file."""

    def __init__(self) -> None:
        super().__init__()
        self._file: Path | None = None
        self._lines: list[str] = []

    def __enter__(self) -> Self:
        log.addHandler(self)
        return self

    def __exit__(self, kind: Any, error: BaseException | None, trace: Any) -> None:
        log.removeHandler(self)
        if isinstance(error, UserError | OSError):
            self._write(f"error: {describe(error)}")
        elif isinstance(error, Exception):
            self._write("".join(traceback.format_exception(error)))
        elif error is not None:
            self._write(f"Stopped by {error if isinstance(error, Stopped) else 'an interrupt'}.")

    def keep_in(self, file: Path, heading: str) -> None:
        self._file, self._lines = file, [heading, *self._lines]
        self._write()

    def emit(self, record: logging.LogRecord) -> None:
        self._write(("" if record.levelno < logging.WARNING else "warning: ") + record.getMessage())

    def _write(self, *lines: str) -> None:
        self._lines += lines
        if self._file is not None:
            # On a full disk the lines wait, and the next checkpoint reports it.
            with suppress(OSError):
                with self._file.open("a", encoding="utf-8", errors="backslashreplace") as stream:
                    stream.writelines(f"{line}\n" for line in self._lines)
                self._lines = []


class _Output:
    """Wraps stdout or stderr. Once its reader has gone, as after `| head`, the command goes on and prints nowhere."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        try:
            return self._stream.write(text)
        except BrokenPipeError:
            self._discard()
            return len(text)

    def flush(self) -> None:
        try:
            self._stream.flush()
        except BrokenPipeError:
            self._discard()

    def _discard(self) -> None:
        with Path(os.devnull).open("w") as nowhere:
            os.dup2(nowhere.fileno(), self._stream.fileno())


@contextmanager
def _surviving_closed_pipes() -> Iterator[None]:
    stdout: Any = _Output(sys.stdout)
    stderr: Any = _Output(sys.stderr)
    with redirect_stdout(stdout), redirect_stderr(stderr):
        try:
            yield
        finally:
            stdout.flush()


def open_console() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A terminal without ± or × must not end a run.
    log.handlers, log.propagate = [_Console()], False
    log.setLevel(logging.INFO)


def is_command() -> bool:
    """Whether a command is running, as opposed to a call of the Python API."""
    return isinstance(sys.stdout, _Output)


def program_for(command: str) -> list[str]:
    """How this user would start that command."""
    script = Path(sys.argv[0])
    if script.name in ("train.py", "eval.py") and command in ("train", "eval"):
        return ["python", str(script.with_name(f"{command}.py"))]
    if script.name in ("robust-attention", "__main__.py", "worker.py", "_submit.py") or not is_command():
        return ["robust-attention", command]
    return ["python", str(script), command]  # A user's own script is the one that knows its variant.


@contextmanager
def leaving_the_process_as_it_was() -> Iterator[None]:
    """For the Python API. It prints as a command does, unless the caller has configured our logger.

    A signal is passed on to the caller's own handler, once the run has saved.
    """
    argv, environment = list(sys.argv), dict(os.environ)
    loggers = [logging.getLogger(name) for name in (None, log.name, *_LIGHTNING_LOGGERS)]
    before = [(one.level, list(one.handlers), one.propagate) for one in loggers]
    if not log.handlers:
        log.handlers, log.propagate = [_Console()], False
    log.setLevel(log.level or logging.INFO)
    try:
        with warnings.catch_warnings(), handling_signals():
            yield
    except OSError as error:
        raise UserError(describe(error)) from error
    except Stopped as stop:
        log.warning("Stopped by %s. The same call resumes from what was saved.", stop)
        stopped = stop
    else:
        return
    finally:
        sys.argv[:] = argv
        for name in os.environ.keys() - environment.keys():
            del os.environ[name]
        os.environ.update({name: value for name, value in environment.items() if os.environ.get(name) != value})
        for one, (level, handlers, propagate) in zip(loggers, before, strict=True):
            one.handlers, one.propagate = handlers, propagate
            one.setLevel(level)
    signal.raise_signal(stopped.number)
    raise UserError(f"The job was stopped by {stopped}; call it again to resume.")


def quieten_libraries() -> None:
    """A run announces its own set-up, and has chosen what Lightning would advise on."""
    from lightning.fabric.utilities.warnings import disable_possible_user_warnings

    disable_possible_user_warnings()
    for name in _LIGHTNING_LOGGERS:
        logging.getLogger(name).setLevel(logging.WARNING)
    # Some of ImageNet's files have broken EXIF blocks, which do not matter to the pixels.
    warnings.filterwarnings("ignore", ".*(EXIF|Metadata Warning|Truncated File Read)", module="PIL")
    warnings.filterwarnings("ignore", r".*LeafSpec.* is deprecated")
    warnings.filterwarnings("ignore", r".*broadcast_buffers.* is deprecated")
    # At one sample for each device, the strides of a class token's first dimension differ, which costs nothing.
    warnings.filterwarnings("ignore", r"(?s)Grad strides do not match.*grad\.sizes\(\) = \[1, ")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_DATASETS_DISABLE_PROGRESS_BARS", "1")


@contextmanager
def mistakes_as_messages(announce_stop: bool = True) -> Iterator[None]:
    open_console()
    with _surviving_closed_pipes(), _as_messages(announce_stop):
        yield


@contextmanager
def _as_messages(announce_stop: bool) -> Iterator[None]:
    try:
        try:
            with handling_signals():
                yield
        except Stopped as stop:
            if announce_stop:
                after = "The job is requeued, and" if requeue_if_warned(stop) else "The same command"
                log.warning("Stopped by %s. %s resumes from what was saved.", stop, after)
            raise SystemExit(128 + stop.number) from None
    except (UserError, OSError) as error:
        if os.environ.get("ROBUST_ATTENTION_TRACEBACK"):
            raise
        if not isinstance(error, ReportedElsewhere):
            print(f"error: {describe(error)}", file=sys.stderr)
        raise SystemExit(1) from None
    except KeyboardInterrupt:
        log.warning("Interrupted. The same command resumes from what was saved.")
        raise SystemExit(_INTERRUPTED) from None


def describe(error: UserError | OSError) -> str:
    if isinstance(error, UserError):
        return explain(error)
    return f"{str(error).strip().splitlines()[-1]}; check the path, its permissions and the free space."


class Failures:
    """Lets a sweep go on past one job's failure, and fail at its end."""

    def __init__(self, shared: bool = False) -> None:
        """`shared` says that all ranks meet any bad input together."""
        self.causes: list[str] = []
        self._shared = shared

    @contextmanager
    def attempt(self, job: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            expected = isinstance(error, UserError | OSError)
            # The other ranks may still be inside the job, and could not follow to the next.
            in_step = expected and self._shared and not isinstance(error, RankTimeout)
            if received() or (DistributedEnv.given() and not in_step):
                raise
            if not expected:
                traceback.print_exception(error)
            cause = describe(error) if isinstance(error, UserError | OSError) else explain(error)
            log.warning("%s: %s", job, "the same." if self.causes[-1:] == [cause] else cause)
            self.causes.append(cause)

    def summary(self, jobs: int) -> UserError | None:
        if not self.causes:
            return None
        return UserError(f"{len(self.causes)} of {jobs} jobs failed, as said above; mend them and run this again.")
