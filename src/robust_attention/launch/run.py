"""Runs one job of `train` or `eval`: in this process, as one of its ranks, or on ranks that it starts."""

import os
import sys
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from robust_attention.caching import reading_data_once
from robust_attention.console import quieten_libraries
from robust_attention.distributed.env import DistributedEnv, require_no_other_ranks, usable_cores
from robust_attention.errors import UserError
from robust_attention.jobs.config import Config, EvalConfig, JobResult, TrainConfig
from robust_attention.launch.local import count_local_ranks, supervise
from robust_attention.version import code_version, group_choices, read_shipped_config


class Composed(NamedTuple):
    config: Config
    overrides: list[str]
    sweep: str | None  # its name, with -m
    slurm: dict[str, Any] | None  # the `hydra.launcher.*` options, with hydra/launcher=slurm
    joblib: dict[str, Any] | None  # likewise


class JobEnd(NamedTuple):
    """Of a training job."""

    folder: Path | None  # None if it did not get that far
    has_failed: bool


class Launched(NamedTuple):
    ends: list[JobEnd]
    failure: UserError | None  # for the caller to raise


def with_group(job: Composed) -> Composed:
    """W&B shows a sweep's jobs as one group."""
    logger = job.config["logger"]
    if logger.get("group", "") is not None:
        return job
    group = os.environ.get("WANDB_RUN_GROUP") or job.sweep
    return job._replace(config=job.config | {"logger": logger | {"group": group}})


def with_titles(jobs: Sequence[Composed]) -> Iterator[tuple[str, Composed]]:
    """Each job after the overrides that set it apart in the sweep."""
    shared = set.intersection(*(set(job.overrides) for job in jobs))
    for job in jobs:
        yield " ".join(override for override in job.overrides if override not in shared) or "the job", job


def check_config(command: str, config: Config) -> None:
    """Refuses a bad value before Lightning and timm have been imported, which takes seconds."""
    if command == "eval":
        EvalConfig.from_dict(config)
        return
    attention = TrainConfig.from_dict(config).task_config.attention
    if config["plugins"] or "robust_attention.attention" in sys.modules:
        return  # The variant may be a user's own, and the job will check it.
    shipped = group_choices("attention")
    if attention["name"] not in shipped:
        raise UserError(
            f"There is no attention variant {attention['name']!r}; choose from {', '.join(shipped)}, "
            "or add plugins=<its file>."
        )
    defaults = read_shipped_config(f"attention/{attention['name']}.yaml")
    options = {
        key: value for key, value in attention.items() if not key.endswith(("name", "layers", "share_qk", "others"))
    }
    if not all(key in defaults and value == defaults[key] for key, value in options.items()):
        from robust_attention.attention import AttentionPlan, Site

        AttentionPlan(2, attention["name"], "all", **options).variants(partial(Site, 1, 16, 4))


def run_job(command: str, config: Config) -> JobResult:
    env = DistributedEnv.given()
    if env is None:
        check_config(command, config)  # Under a launcher, the ranks check together, so that only one of them speaks.
        counts = count_local_ranks(config["trainer"])
        require_no_other_ranks(*counts)
        if counts != (1, 1):
            return supervise(command, config, *counts)
    code_version()
    _start_fork_server_early(config["data"].get("workers", "auto"))
    from robust_attention.distributed.collectives import Ranks
    from robust_attention.distributed.process_group import joined
    from robust_attention.hardware import own_grad_mode
    from robust_attention.jobs.evaluate import evaluate
    from robust_attention.jobs.train import train

    quieten_libraries()
    with joined(env, config["trainer"]), reading_data_once(), own_grad_mode():
        if env is not None:
            trainer = config["trainer"]
            config = config | {"trainer": Ranks.of_job().run_and_sync_errors(lambda: env.fitted(trainer))}
        if command == "train":
            return train(Ranks.of_job().run_and_sync_errors(lambda: TrainConfig.from_dict(config)))
        return evaluate(Ranks.of_job().run_and_sync_errors(lambda: EvalConfig.from_dict(config)))


def _start_fork_server_early(workers: object) -> None:
    """Lets its imports run beside this process's own. A loader starts the server itself if this does not."""
    if workers != 0 and usable_cores() >= (4 if workers == "auto" else 2):
        from robust_attention.data.workers import start_server

        start_server()
