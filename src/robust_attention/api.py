"""`train` and `evaluate` for scripts and notebooks. They raise `UserError`, and leave the process as they found it."""

import json
import os
import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import torch
from omegaconf import DictConfig
from torch import nn

from robust_attention.caching import reading_data_once
from robust_attention.config.composing import compose_one, plain_composed
from robust_attention.console import leaving_the_process_as_it_was
from robust_attention.errors import UserError
from robust_attention.hardware import own_grad_mode
from robust_attention.jobs.config import EvalConfig, JobResult, with_command
from robust_attention.launch.run import run_job
from robust_attention.plugins.loading import EndOfPlugin, forget_edits, is_loading
from robust_attention.report.load import as_frame, load_results
from robust_attention.runs.folder import RunFolder
from robust_attention.runs.records import ResultStore

if TYPE_CHECKING:
    from robust_attention.models import Model

PathLike = str | os.PathLike[str]


@dataclass(frozen=True, eq=False)
class TrainedRun:
    """What `train` returns."""

    path: Path  # the run's folder
    model: "Model | None"  # its last weights, on the CPU and in eval mode; None if it has saved none
    scores: pd.DataFrame  # as from `load_results`; empty if `trainer.max_time` stopped it
    metric: float | None  # the monitored metric, at the last validation

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"


def train(*overrides: str | DictConfig, config_dir: PathLike | None = None) -> TrainedRun:
    """Trains and scores one run, as `train.py` does. A stopped run resumes, and a finished one is only loaded.

    Args:
        overrides: as on the command line, such as "attention=rpc". Or one config from `hydra.compose`.
        config_dir: a folder with configs of your own, as `--config-dir`.
    """
    with _as_a_call():
        if len(overrides) == 1 and isinstance(overrides[0], DictConfig) and config_dir is None:
            config = plain_composed(overrides[0], "train")
        else:
            arguments = _arguments(overrides, config_dir)
            config = _with_command(compose_one("train", arguments)[0], "train", arguments)
        result = run_job("train", config)
        from robust_attention.models import load_model

        folder = RunFolder(Path(next(iter(result.records))).absolute())
        is_scored = (folder.status() or {}).get("state") == "finished"
        has_weights = folder.last_checkpoint.is_file()
        model = load_model(folder.path, plugins=config["plugins"]) if has_weights else None
        return TrainedRun(folder.path, model, load_results(folder.path) if is_scored else as_frame([]), result.metric)


def evaluate(
    model: nn.Module | PathLike,
    *overrides: str,
    classes: Sequence[str] | None = None,
    image_size: int | None = None,
    crop_fraction: float | None = None,
    mean: float | Sequence[float] | None = None,
    std: float | Sequence[float] | None = None,
    name: str | None = None,
    config_dir: PathLike | None = None,
) -> pd.DataFrame:
    """Scores a model as `eval.py` does, with the same records on disk, and returns them as `load_results` would.

    Args:
        model: what `checkpoint=` takes, such as a run's folder. Or any module from RGB in [0, 1], [B, 3, S, S], to
            logits [B, classes]; or a model from `load_model`, which needs no `classes` or `image_size`.
        overrides: as on the command line, such as "suite=[clean,pgd]" and "data.root=...".
        classes: for a module, the class of each logit, named as the data names it.
        image_size: for a module, the side S of its input.
        crop_fraction: for a module, images are resized to `image_size / crop_fraction`, and cropped. By
            default it is the task's `data.crop_fraction`.
        mean, std: for a module that takes normalised images. A timm model with an ImageNet head has its own, and
            needs no `classes` or `image_size` either.
        name: for a module, its name in tables. By default that of its class.
        config_dir: a folder with configs of your own, as `--config-dir`.
    """
    with _as_a_call():
        arguments = _arguments(overrides, config_dir)
        if any(argument.startswith("checkpoint=") for argument in arguments):
            raise UserError("evaluate takes the checkpoint as its first argument; leave checkpoint= out.")
        config, _ = compose_one("eval", ["checkpoint=null", *arguments])
        if isinstance(model, nn.Module):
            from robust_attention.jobs.evaluate import evaluate_module
            from robust_attention.models.own_module import as_model, with_logits

            task_crop = partial(_task_crop, config, config_dir)
            wrapped = with_logits(as_model(model, classes, image_size, crop_fraction, mean, std, task_crop))
            with reading_data_once():
                return _scores_of(
                    evaluate_module(wrapped, EvalConfig.from_dict(config), name or type(_network_of(model)).__name__)
                )
        if not isinstance(model, str | os.PathLike):
            raise UserError(f"evaluate takes a module or a path, not a {type(model).__name__}; give one of those.")
        if any(value is not None for value in (classes, image_size, crop_fraction, mean, std, name)):
            raise UserError(
                "classes, image_size, crop_fraction, mean, std and name describe a module; a checkpoint has its own."
            )
        config = _with_command(config, "eval", [f"checkpoint={os.fspath(model)}", *arguments])
        return _scores_of(run_job("eval", config | {"checkpoint": os.fspath(model)}))


def _with_command(config: dict[str, Any], name: str, arguments: list[str]) -> dict[str, Any]:
    """The command line that would do the same."""
    return with_command(config, name, ["robust-attention", name, *arguments], arguments)


@contextmanager
def _as_a_call() -> Iterator[None]:
    if is_loading():  # A rank is reading the caller's script for what that registers.
        raise EndOfPlugin
    states = random.getstate(), np.random.get_state()
    gpus = list(range(torch.cuda.device_count())) if torch.cuda.is_initialized() else []
    try:
        with leaving_the_process_as_it_was(), torch.random.fork_rng(gpus, device_type="cuda"), own_grad_mode():
            forget_edits()
            yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])


def _arguments(overrides: Sequence[Any], config_dir: PathLike | None) -> list[str]:
    for override in overrides:
        if not isinstance(override, str):
            raise UserError(f'An override is a {type(override).__name__}; give each as a string, such as "seed=1".')
        if override.startswith(("sweep=", "hydra/launcher=", "hydra/sweeper=")):
            raise UserError(f"{override} is for the command line; a call runs one job here, so loop over calls.")
    return [*overrides] if config_dir is None else [*overrides, f"--config-dir={os.fspath(config_dir)}"]


def _network_of(module: nn.Module) -> nn.Module:
    from robust_attention.models import Model

    return module.network if isinstance(module, Model) else module


def _task_crop(config: dict[str, Any], config_dir: PathLike | None) -> float:
    """The `data.crop_fraction` that the task trains with. A task without images has none, and refuses the module."""
    overrides = [f"task={config['expected_task'] or 'imagenet'}", f"plugins={json.dumps(config['plugins'])}"]
    training, _ = compose_one("train", _arguments(overrides, config_dir))
    return training["data"].get("crop_fraction", 1.0)


def _scores_of(result: JobResult) -> pd.DataFrame:
    runs = []
    for path, names in result.records.items():
        store = ResultStore(RunFolder(Path(path).resolve()))
        records = {store.record_name(record): record for record in store.records()}
        runs.append((store.folder.path, store.folder.results() or {}, [records[name] for name in names]))
    return as_frame(runs)
