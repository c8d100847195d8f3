"""Runs one job of `train` or `eval`: in this process, as one of its ranks, or on ranks that it starts."""

import importlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from robust_attention.core.caching import reading_data_once
from robust_attention.core.code_version import code_version
from robust_attention.distributed.env import DistributedEnv, require_no_other_ranks
from robust_attention.jobs.config import Config
from robust_attention.launch.local import count_local_ranks, supervise

_ENTRY_POINTS = {"train": ("train", "train"), "eval": ("evaluate", "evaluate")}


class Composed(NamedTuple):
    config: Config
    overrides: list[str]
    sweep: str | None  # its name, with -m
    slurm: dict[str, Any] | None  # the `hydra.launcher.*` options, with hydra/launcher=slurm


def with_titles(jobs: Sequence[Composed]) -> Iterator[tuple[str, Composed]]:
    """Each job after the overrides that set it apart in the sweep."""
    shared = set.intersection(*(set(job.overrides) for job in jobs))
    for job in jobs:
        yield " ".join(override for override in job.overrides if override not in shared) or "the job", job


def run_job(command: str, config: Config) -> None:
    env = DistributedEnv.given()
    if env is None:
        counts = count_local_ranks(config["trainer"])
        require_no_other_ranks(*counts)
        if counts != (1, 1):
            supervise(command, config, *counts)
            return
    code_version()
    from robust_attention.distributed.collectives import Ranks
    from robust_attention.distributed.process_group import joined
    from robust_attention.jobs.console import quieten_libraries

    quieten_libraries()
    module, function = _ENTRY_POINTS[command]
    work = getattr(importlib.import_module(f"robust_attention.jobs.{module}"), function)
    with joined(env, config["trainer"]), reading_data_once():
        if env is not None:
            config["trainer"] = Ranks.of_job().together(lambda: env.fitted(config["trainer"]))
        work(config)
