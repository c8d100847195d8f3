"""From the configs that Hydra composed to jobs, run here or on SLURM."""

import logging
import shlex
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from robust_attention import limits
from robust_attention.config.composing import compose
from robust_attention.config.help import help_text
from robust_attention.config.sweep_files import SweepGrid, grids, users_sweep_file
from robust_attention.console import describe, mistakes_as_messages, program_for
from robust_attention.errors import UserError, explain
from robust_attention.jobs.config import Config, TrainConfig, with_command
from robust_attention.launch.run import Composed, check_config, run_job, with_group, with_titles
from robust_attention.launch.slurm.site import site_environment
from robust_attention.launch.sweep import launch, run_beside_others
from robust_attention.runs.settings import canonical, flatten

log = logging.getLogger(__name__)


def run_command(command: str, overrides: Sequence[str]) -> None:
    """`train` and `eval`."""
    if {"-h", "--help"} & set(overrides):
        print(help_text(command, overrides))
        return
    line = [*program_for(command), *overrides]
    listing, overrides = _asks_for_jobs(overrides)
    found = grids(overrides)
    with site_environment(wanted="hydra/launcher=slurm" in found[0].overrides):
        by_grid: list[list[Composed]] = []
        for grid in found:
            least = sum(map(len, by_grid)) + len(found) - len(by_grid)
            limits.require_at_most("The sweep's number of jobs", least, limits.SWEEP_JOBS, "split it")
            with _showing_best_trial():
                by_grid.append(compose(command, grid.overrides, None if listing else partial(_run_now, command, line)))
        if not by_grid[0]:  # Hydra has answered a flag such as --cfg, or `_run_now` has run the jobs.
            return
        first = by_grid[0][0]
        composed = [job._replace(sweep=first.sweep) for jobs in by_grid for job in jobs]
        jobs = distinct_jobs(composed) if first.sweep else composed
        if command == "train" and found[0].line is not None:
            _check_jobs(jobs)
            _check_lines(found, by_grid)
        if listing:
            print("\n".join(shlex.join(job.overrides) for job in jobs))
            return
        files = users_sweep_file(overrides)
        jobs = [
            job._replace(config=with_command(job.config, command, line, job.overrides, files=files)) for job in jobs
        ]
        if first.slurm is None and first.sweep is None:
            run_job(command, jobs[0].config)
        elif failure := launch(command, jobs).failure:
            raise failure


def _run_now(command: str, line: list[str], job: Composed, setup: Any) -> float | None:
    """Runs a job for a launcher or sweeper of Hydra's, perhaps in another process. `setup` is Hydra's config."""
    with mistakes_as_messages():
        check_config(command, job.config)
        if "direction" in setup.sweeper:
            _check_search(command, job.config, setup.sweeper.direction)
        config = with_command(with_group(job).config, command, line, job.overrides)
        try:
            if job.joblib is not None:
                return run_beside_others(command, config, Path(setup.sweep.dir)).metric
            return run_job(command, config).metric
        except (UserError, OSError) as error:
            log.warning("%s: %s", " ".join(job.overrides), describe(error))
    raise UserError("A job failed, as said above; mend it and run this again.")


def _check_search(command: str, config: Config, direction: Any) -> None:
    if command != "train":
        raise UserError("A search tunes on the metric that train returns; use it with train.")
    from robust_attention.jobs.train import check_options

    module = check_options(TrainConfig.from_dict(config))[0].module_class
    right = "minimize" if module.lower_is_better else "maximize"
    if getattr(direction, "name", direction) != right:
        raise UserError(f"A job returns {module.monitored}; set hydra.sweeper.direction={right}.")
    if config["data"].get("holdout") == 0:
        log.warning("The search tunes on the split that is reported, which flatters the result; add data.holdout=0.1.")


@contextmanager
def _showing_best_trial() -> Iterator[None]:
    """Optuna's sweeper logs its result, and Hydra's logging is off."""
    sweeper, handler = logging.getLogger("hydra_plugins.hydra_optuna_sweeper"), logging.StreamHandler(sys.stdout)
    handler.addFilter(lambda record: record.getMessage().startswith("Best "))
    sweeper.addHandler(handler)
    sweeper.setLevel(logging.INFO)
    try:
        yield
    except ValueError as error:
        if "No trials are completed" not in str(error):
            raise
        raise UserError("Every trial failed, as said above; mend them and run this again.") from error
    finally:
        sweeper.removeHandler(handler)


def _asks_for_jobs(overrides: Sequence[str]) -> tuple[bool, Sequence[str]]:
    """Hydra's `--cfg job` shows one config; of a sweep, it lists the jobs. Also gives the words that are left."""
    if any(override in ("-m", "--multirun") or override.startswith("sweep=") for override in overrides):
        for place, override in enumerate(overrides):
            if override == "--cfg=job":
                return True, [*overrides[:place], *overrides[place + 1 :]]
            if override in ("-c", "--cfg") and list(overrides[place + 1 : place + 2]) == ["job"]:
                return True, [*overrides[:place], *overrides[place + 2 :]]
    return False, overrides


def _check_jobs(jobs: list[Composed]) -> None:
    """A mistake on a file's last line should not wait until the others have trained."""
    from robust_attention.jobs.train import check_options

    for title, job in with_titles(jobs):
        try:
            check_options(TrainConfig.from_dict(job.config))
        except UserError as error:
            raise UserError(f"Nothing was started. {title}: {explain(error)}") from error


def _check_lines(found: list[SweepGrid], by_grid: list[list[Composed]]) -> None:
    """An option that only another line's variant has would be left out without a word."""
    options = [{f"attention.{option}" for job in own for option in _options_of(job.config)} for own in by_grid]
    for line, own in zip((grid.line or {} for grid in found), options, strict=True):
        foreign = set().union(*options) - own
        if key := next((key for key in line if key in foreign), None):
            raise UserError(f"No variant of the line '{' '.join(line.values())}' has {key}; move it to one that has.")


def distinct_jobs(composed: list[Composed]) -> list[Composed]:
    distinct: dict[str, Composed] = {}
    for job in map(with_group, _with_own_options(composed)):
        distinct.setdefault(repr(sorted(flatten(canonical({"config": job.config, "slurm": job.slurm})).items())), job)
    jobs = list(distinct.values())
    if len(jobs) < len(composed):
        log.info("Of the sweep's %d jobs, %d differ.", len(composed), len(jobs))
    return jobs


def _with_own_options(composed: list[Composed]) -> list[Composed]:
    """An option that some of the sweep's variants have is left out for the others."""
    if len({str(job.config["attention"]["name"]) for job in composed}) == 1:
        return composed
    options = [_options_of(job.config) for job in composed]
    jobs, all_options = [], set().union(*options)
    for job, own in zip(composed, options, strict=True):
        foreign = all_options - own
        attention = {key: value for key, value in job.config["attention"].items() if key not in foreign}
        overrides = [
            override
            for override in job.overrides
            if override.partition("=")[0].removeprefix("attention.") not in foreign
            or not override.startswith("attention.")
        ]
        jobs.append(job._replace(config=job.config | {"attention": attention}, overrides=overrides))
    return jobs


def _options_of(config: Config) -> set[str]:
    from robust_attention.attention.registry import variant_class, variant_options
    from robust_attention.plugins.loading import load_plugins

    try:
        load_plugins(config["plugins"])
        return set(variant_options(variant_class(config["attention"]["name"])))
    except UserError:  # The job itself will say so.
        return set()
