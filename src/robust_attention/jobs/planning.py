"""Checks a job on a machine that will not run it, and finds what is left of it to do."""

from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from robust_attention.console import quieten_libraries
from robust_attention.data.reading import TooMuchToRead, reading_little
from robust_attention.errors import UserError, explain
from robust_attention.jobs import evaluate, train
from robust_attention.jobs.config import Config, EvalConfig, TrainConfig
from robust_attention.options import Count, require, require_choice
from robust_attention.runs.folder import RunState
from robust_attention.runs.run import DivergedBefore
from robust_attention.training.devices import Devices, choose_precision
from robust_attention.training.resuming import branch_state

# Those of torch.nn, and the steps of timm's truncated normal.
_INITIALISERS = ("kaiming_uniform_", "uniform_", "normal_", "erfinv_", "mul_", "add_", "clamp_")


class Resources(NamedTuple):
    nodes: int
    per_node: int
    on_gpus: bool


class Planned(NamedTuple):
    config: Config  # with nothing left to the machine that runs it
    folder: Path
    resources: Resources
    identity: Any  # equal for the jobs that may share the folder
    is_done: bool = False
    problem: str | None = None  # why it would fail, if its folder's state is the cause


class _SkipInitialisation(TorchFunctionMode):
    """Planning needs a model's shape and never its weights, whose random numbers take most of the time."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        target = args[0] if args else kwargs.get("tensor")
        if isinstance(target, nn.Parameter) and getattr(function, "__name__", "") in _INITIALISERS:
            return target
        return function(*args, **kwargs)


def plan(command: str, config: Config, cluster_has_gpus: bool) -> list[Planned]:
    """An evaluation has a job for each of its checkpoints. A check that would read a large set is left to the job."""
    quieten_libraries()
    trainer, resources, devices = _fix_hardware(config["trainer"], cluster_has_gpus)
    config = config | {"trainer": trainer}
    if command == "train":
        return [_plan_training(TrainConfig.from_dict(config), resources, devices)]
    planned, typed = [], EvalConfig.from_dict(config)
    checkpoints = evaluate.find_checkpoints(typed)
    for checkpoint in checkpoints:
        own = config | {"checkpoint": checkpoint, "one_of_many": len(checkpoints) > 1}
        evaluation = evaluate.prepare(checkpoint, typed, in_sweep=len(checkpoints) > 1, planning=True)
        is_done = False
        with suppress(TooMuchToRead), reading_little():
            is_done = evaluation.all_cached(devices.dtype, devices.tf32)
        planned.append(Planned(own, evaluation.store.folder.path, resources, None, is_done))
    return planned


def _fix_hardware(trainer: Config, cluster_has_gpus: bool) -> tuple[Config, Resources, Devices]:
    """The precision is part of a run's name, so it cannot wait for the GPU that the job gets."""
    per_node = require("On a cluster, trainer.devices", trainer.get("devices"), Count)
    nodes = require("trainer.num_nodes", trainer.get("num_nodes"), Count)
    accelerator = require_choice(
        "On a cluster, trainer.accelerator", trainer.get("accelerator"), ("auto", "gpu", "cuda", "cpu")
    )
    on_gpus = cluster_has_gpus if accelerator == "auto" else accelerator != "cpu"
    device = torch.device("meta" if on_gpus else "cpu")
    precision = choose_precision(trainer.get("precision", "auto"), device)
    fixed = trainer | {"accelerator": "gpu" if on_gpus else "cpu", "precision": precision}
    return fixed, Resources(nodes, per_node, on_gpus), Devices(device, 0, nodes * per_node, per_node, precision)


def _plan_training(config: TrainConfig, resources: Resources, devices: Devices) -> Planned:
    with _SkipInitialisation():
        job = train.prepare(config, devices)
    module, folder = job.module, job.folder
    run = module.run_in(folder)
    stored = job.stored_config | {"run_dir": str(folder.path.absolute())}
    planned = Planned(stored, folder.path, resources, (run.seed, run.settings))
    try:
        run.require_own_folder()
    except DivergedBefore:
        return planned._replace(problem="it diverged, and is not tried again")
    with suppress(TooMuchToRead), reading_little():
        if folder.identity_file.is_file():
            try:
                module.identify(run, config.allow_changed)
            except UserError as error:
                return planned._replace(problem=explain(error))
        if config.resume_from is None and train.is_complete(job):
            return planned._replace(is_done=True)
    try:
        has_last = folder.state() in (RunState.RESUMABLE, RunState.FINISHED)
        is_new = not has_last and run.find_checkpoint(config.resume_from) is None
    except UserError as error:
        return planned._replace(problem=explain(error))
    if is_new:
        branch_state(module)
    return planned
