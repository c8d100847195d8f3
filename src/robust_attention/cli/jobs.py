"""Runs one job of `train` or `eval`: in this process, as one of its ranks, or on ranks that it starts."""

import importlib

from robust_attention.caching import reading_data_once
from robust_attention.cli.composing import Config
from robust_attention.cli.supervisor import count_local_ranks, supervise
from robust_attention.code_version import code_version
from robust_attention.placement import Placement, require_no_other_ranks

_ENTRY_POINTS = {"train": ("train_job", "train"), "eval": ("eval_job", "evaluate")}


def run_job(command: str, config: Config) -> None:
    placement = Placement.given()
    if placement is None:
        counts = count_local_ranks(config["trainer"])
        require_no_other_ranks(*counts)
        if counts != (1, 1):
            supervise(command, config, *counts)
            return
    code_version()
    from robust_attention.cli.console import quieten_libraries
    from robust_attention.robustness.ranks import Ranks
    from robust_attention.training.process_group import joined

    quieten_libraries()
    module, function = _ENTRY_POINTS[command]
    work = getattr(importlib.import_module(f"{__package__}.{module}"), function)
    with joined(placement, config["trainer"]), reading_data_once():
        if placement is not None:
            config["trainer"] = Ranks.of_job().together(lambda: placement.fitted(config["trainer"]))
        work(config)
