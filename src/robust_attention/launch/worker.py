"""The program of a rank that the supervisor starts, and of a job that submitit does."""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import yaml

from robust_attention.console import describe, mistakes_as_messages
from robust_attention.distributed.signals import Stopped
from robust_attention.errors import ReportedElsewhere, UserError, explain
from robust_attention.files import write_json
from robust_attention.launch.run import run_job
from robust_attention.launch.scheduler import write_outcome
from robust_attention.runs.folder import RunFolder, unless_damaged


def run_queued(command: str, configs: list[dict[str, Any]], folder: str) -> None:
    """Jobs that share a run folder come as one, and run in turn."""
    with mistakes_as_messages(), _leaving_outcome(command, Path(folder)):
        for config in configs:
            run_job(command, config)


@contextmanager
def _leaving_outcome(command: str, folder: Path) -> Iterator[None]:
    job = os.environ["SLURM_JOB_ID"]
    try:
        yield
    except ReportedElsewhere:
        raise
    except Stopped as stop:
        write_outcome(folder, job, "stopped", f"by {stop}")
        raise
    except Exception as error:
        write_outcome(
            folder, job, "failed", describe(error) if isinstance(error, UserError | OSError) else explain(error)
        )
        raise
    if os.environ.get("SLURM_PROCID", "0") == "0":
        cut_short = (
            command == "train" and (unless_damaged(RunFolder(folder.parent).status) or {}).get("state") != "finished"
        )
        write_outcome(folder, job, *(("stopped", "by trainer.max_time") if cut_short else ("done", "")))


def _end_with_supervisor() -> None:
    """It holds the other end of stdin, which closes however it dies."""
    while os.read(sys.stdin.fileno(), 1):
        pass
    os._exit(1)


def _run_as_rank() -> None:
    with mistakes_as_messages(announce_stop=False):
        text = b""
        while not text.endswith(b"\0"):
            text += os.read(sys.stdin.fileno(), 1 << 16) or sys.exit(1)
        threading.Thread(target=_end_with_supervisor, daemon=True).start()
        job = yaml.safe_load(text[:-1])
        outcome = Path(job.pop("outcome"))  # tells the supervisor the result, or the cause of a failure
        try:
            result = run_job(**job)
        except (UserError, OSError) as error:
            if not isinstance(error, ReportedElsewhere):
                write_json(outcome, {"error": describe(error)})
            raise
        if os.environ["LOCAL_RANK"] == "0":
            write_json(outcome, asdict(result))


if __name__ == "__main__":
    _run_as_rank()
