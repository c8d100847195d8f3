"""Checks a job on a machine that will not run it, and finds what is left of it to do."""

import copy
from pathlib import Path
from typing import Any, NamedTuple

import torch

from robust_attention.cli import eval_job, train_job
from robust_attention.cli.composing import Config
from robust_attention.cli.console import quieten_libraries
from robust_attention.options import require_choice, require_integer
from robust_attention.robustness.candidate import Candidate
from robust_attention.robustness.evaluation import is_scored
from robust_attention.robustness.records import ScoreBook
from robust_attention.settings import canonical
from robust_attention.training.devices import Devices, choose_precision
from robust_attention.training.ownership import DivergedBefore, require_own_folder
from robust_attention.training.resuming import branch_state


class Resources(NamedTuple):
    nodes: int
    per_node: int
    on_gpus: bool


class Planned(NamedTuple):
    config: Config  # with nothing left to the machine that runs it
    folder: Path
    resources: Resources
    state: str  # "missing", "done" or "diverged"
    identity: Any  # equal for the jobs that may share the folder


def plan(command: str, config: Config, cluster_has_gpus: bool) -> list[Planned]:
    """An evaluation has a job for each of its checkpoints."""
    quieten_libraries()
    config = copy.deepcopy(config)
    resources, devices = _fix_hardware(config["trainer"], cluster_has_gpus)
    if command == "train":
        return [_plan_training(config, resources, devices)]
    planned = []
    checkpoints = eval_job.check(config)
    config["one_of_many"] = len(checkpoints) > 1
    for checkpoint in checkpoints:
        one = eval_job.plan(checkpoint, config, in_sweep=config["one_of_many"])
        state = "done" if is_scored(one.candidate, one.book, one.trials, devices.dtype, devices.tf32) else "missing"
        planned.append(Planned(config | {"checkpoint": checkpoint}, one.book.folder.path, resources, state, None))
    return planned


def _fix_hardware(trainer: Config, cluster_has_gpus: bool) -> tuple[Resources, Devices]:
    """The precision is part of a run's name, so it cannot wait for the GPU that the job gets."""
    per_node = require_integer("On a cluster, trainer.devices", trainer.get("devices"))
    nodes = require_integer("trainer.num_nodes", trainer.get("num_nodes"))
    accelerator = require_choice(
        "On a cluster, trainer.accelerator", trainer.get("accelerator"), ("auto", "gpu", "cuda", "cpu")
    )
    on_gpus = cluster_has_gpus if accelerator == "auto" else accelerator != "cpu"
    device = torch.device("meta" if on_gpus else "cpu")
    precision = choose_precision(trainer.get("precision", "auto"), device)
    trainer |= {"accelerator": "gpu" if on_gpus else "cpu", "precision": precision}
    return Resources(nodes, per_node, on_gpus), Devices(device, 0, nodes * per_node, per_node, precision)


def _plan_training(config: Config, resources: Resources, devices: Devices) -> Planned:
    job = train_job.prepare(config, devices)
    module, folder = job.module, job.folder
    identity = module.launch.seed, canonical(module.settings)
    config["run_dir"], state = str(folder.path.absolute()), "missing"
    try:
        require_own_folder(folder, *identity, module.parent_record)
    except DivergedBefore:
        state = "diverged"
    if not folder.last_checkpoint.is_file():
        branch_state(module)
    elif (folder.status() or {}).get("state") == "finished":
        candidate = Candidate.load(str(folder.last_checkpoint), backend=job.backend)
        if is_scored(candidate, ScoreBook(folder), job.trials, job.scoring.dtype, job.scoring.tf32):
            state = "done"
    return Planned(config, folder.path, resources, state, identity)
