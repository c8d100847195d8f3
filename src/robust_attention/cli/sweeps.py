"""From the configs that Hydra composed to jobs, run here or on SLURM."""

import logging
from collections.abc import Sequence
from functools import partial
from typing import Any

from robust_attention.cli.composing import Composed, compose
from robust_attention.cli.console import Failures
from robust_attention.cli.jobs import run_job
from robust_attention.cli.slurm.site import site_environment
from robust_attention.cli.sweep_files import grids
from robust_attention.errors import UserError

log = logging.getLogger(__name__)


def run_command(command: str, words: Sequence[str]) -> None:
    with site_environment(wanted="hydra/launcher=slurm" in words):
        composed = [job for grid in grids(words) for job in compose(command, grid, partial(run_job, command))]
        composed = [job._replace(sweep=composed[0].sweep) for job in composed]
        if not composed:  # It was --help, or another of Hydra's launchers has run the jobs.
            return
        jobs = distinct_jobs(command, composed) if composed[0].sweep else composed
        if jobs[0].slurm is not None:
            from robust_attention.cli.slurm.submission import submit

            submit(command, jobs)
        elif jobs[0].sweep is None:
            run_job(command, jobs[0].config)
        else:
            failures = Failures()
            for job in jobs:
                with failures.attempt(job.title):
                    run_job(command, job.config)
            failures.raise_any()


def distinct_jobs(command: str, composed: list[Composed]) -> list[Composed]:
    jobs: list[Composed] = []
    for job in _with_own_options(composed) if command == "train" else composed:
        if isinstance(logger := job.config["logger"], dict) and logger.get("group", "") is None:
            logger["group"] = job.sweep
        if all((job.config, job.slurm) != (other.config, other.slurm) for other in jobs):
            jobs.append(job)
    if len(jobs) < len(composed):
        log.info("Of the sweep's %d jobs, %d differ.", len(composed), len(jobs))
    return jobs


def _with_own_options(composed: list[Composed]) -> list[Composed]:
    """An option that some of the sweep's variants have is left out for the others."""
    if len({str(job.config["attention"]["name"]) for job in composed}) == 1:
        return composed
    options = [_options_of(job.config) for job in composed]
    jobs = []
    for job, own in zip(composed, options, strict=True):
        foreign = {key for theirs in options for key in theirs} - own
        attention = {key: value for key, value in job.config["attention"].items() if key not in foreign}
        words = [
            word
            for word in job.overrides
            if word.partition("=")[0].removeprefix("attention.") not in foreign or not word.startswith("attention.")
        ]
        jobs.append(job._replace(config=job.config | {"attention": attention}, overrides=words))
    return jobs


def _options_of(config: dict[str, Any]) -> set[str]:
    from robust_attention.attention.registry import variant_class, variant_options
    from robust_attention.plugins import load_plugins

    try:
        load_plugins(config["plugins"])
        return set(variant_options(variant_class(config["attention"]["name"])))
    except UserError:  # The job itself will say so.
        return set()
