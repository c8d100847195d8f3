"""Runs the jobs of a sweep: in turn, side by side with joblib, or on SLURM."""

import multiprocessing
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from robust_attention.console import Failures, mistakes_as_messages
from robust_attention.distributed.env import is_first_rank
from robust_attention.jobs.config import Config, JobResult
from robust_attention.launch.local import on_a_free_gpu
from robust_attention.launch.run import Composed, JobEnd, Launched, check_config, run_job, with_titles
from robust_attention.runs.commands import Command, WaitingJob


def launch(command: str, jobs: Sequence[Composed]) -> Launched:
    """Goes on past a job that fails. Each config has its `command`."""
    if jobs[0].slurm is not None:
        from robust_attention.launch.slurm.submission import submit

        return submit(command, jobs)
    configs, waiting = [job.config for job in jobs], []
    if jobs[0].joblib is not None:  # A bad option is reported once, before any job is listed as waiting.
        for config in configs:
            check_config(command, config)
    if command == "train":
        waiting = [WaitingJob.of(config, Command.from_stored(config["command"])) for config in configs]
        configs = [config | {"waiting_file": str(one.file)} for config, one in zip(configs, waiting, strict=True)]
    if not is_first_rank():  # Under torchrun, each rank runs the whole sweep.
        waiting = []
    for one in waiting:
        one.write()
    titles, failures = [title for title, _ in with_titles(jobs)], Failures()
    if jobs[0].joblib is None:
        errors = list(_in_turn(command, configs, titles, failures))
    else:
        errors = list(_side_by_side(command, configs, titles, failures, jobs[0].joblib))
    return Launched(_clear(waiting, errors) if waiting else [], failures.summary(len(jobs)))


def _in_turn(command: str, configs: list[Config], titles: list[str], failures: Failures) -> Iterator[str | None]:
    """Gives each job's error, or None."""
    for config, title in zip(configs, titles, strict=True):
        before = len(failures.causes)
        with failures.attempt(title):
            run_job(command, config)
        yield failures.causes[-1] if len(failures.causes) > before else None


def _side_by_side(
    command: str, configs: list[Config], titles: list[str], failures: Failures, launcher: dict[str, Any]
) -> Iterator[str | None]:
    from joblib import Parallel, delayed

    # Hydra's config has some of joblib's numbers as text. Its launcher also insists on this backend.
    options = {key: int(value) if str(value).isdecimal() else value for key, value in launcher.items()}
    options |= {"backend": "loky"}
    del options["_target_"]
    with tempfile.TemporaryDirectory() as locks:
        calls = (delayed(_attempt)(command, *job, Path(locks)) for job in zip(configs, titles, strict=True))
        for error in Parallel(**options)(calls):
            if error is not None:
                failures.causes.append(error)
            yield error


def _attempt(command: str, config: Config, title: str, locks: Path) -> str | None:
    failures = Failures()
    with mistakes_as_messages(), failures.attempt(title):
        run_beside_others(command, config, locks)
    return next(iter(failures.causes), None)


def run_beside_others(command: str, config: Config, locks: Path) -> JobResult:
    """In one of joblib's processes. `locks` is a folder that the sweep's jobs share."""
    if multiprocessing.get_start_method(allow_none=True) == "loky":  # joblib's, which starts no loader worker
        multiprocessing.set_start_method(multiprocessing.get_all_start_methods()[0], force=True)
    with on_a_free_gpu(config, locks) as own:
        return run_job(command, own)


def _clear(waiting: list[WaitingJob], errors: list[str | None]) -> list[JobEnd]:
    """A job that failed without a folder stays on the list of `status`, unless they all did."""
    jobs = [WaitingJob.read(one.file) if one.file.is_file() else one for one in waiting]
    any_run = any(job.has_run for job in jobs)
    for job, error in zip(jobs, errors, strict=True):
        if error is not None and any_run and not job.has_run:
            replace(job, error=error).write()
        else:
            job.remove()
    return [
        JobEnd(Path(job.run) if job.run else None, error is not None) for job, error in zip(jobs, errors, strict=True)
    ]
