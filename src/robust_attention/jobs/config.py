"""A job's config as a frozen dataclass. This imports no torch, so that a bad value is refused at once."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from robust_attention.data.images import PIPELINES
from robust_attention.errors import UserError
from robust_attention.options import (
    as_list,
    check_model_options,
    from_options,
    require_choice,
    require_flag,
    require_integer,
    require_known,
    require_number,
)
from robust_attention.plugins.loading import named_plugins
from robust_attention.runs.folder import absolute, default_root
from robust_attention.training.config import (
    AdversarialConfig,
    EmaConfig,
    LoggerConfig,
    TaskConfig,
    checked_trainer_options,
)
from robust_attention.training.optimizer import OptimiserConfig
from robust_attention.version import group_choices

Config = dict[str, Any]  # as Hydra composed it, which is how a job travels to other processes

_CHOSEN_GROUPS = ("attention", "model", "data", "augment", "optim", "trainer", "logger")
_EVAL_KEYS = {"trainer": ("accelerator", "devices", "num_nodes", "precision")}


def require_groups(config: Mapping[str, Any]) -> None:
    """Refuses a plain value in the place of a group of options, as an experiment file may put there."""
    for group in (*_CHOSEN_GROUPS, "ema", "adversarial", "suites", "callbacks"):
        value = config.get(group, {})
        if isinstance(value, Mapping) or (value is None and group in ("augment", "callbacks")):
            continue
        if value is None:
            raise UserError(f"`{group}:` is empty in a config file, which erases its options; remove that line.")
        if group == "suites":
            raise UserError(f"suites holds the suites' options; to choose suites, write suite={value}.")
        fix = f"set them as {group}.<option>=..."
        if group in _CHOSEN_GROUPS:
            fix += f", or write `- override /{group}: {value}` in an experiment's `defaults` list"
        raise UserError(f"{group} is a group of options, not {value!r}; {fix}.")


@dataclass(frozen=True, kw_only=True)
class TrainConfig:
    """`conf/train.yaml` explains the fields."""

    task: str
    task_config: TaskConfig
    trainer: Mapping[str, Any]
    logger: LoggerConfig
    callbacks: Mapping[str, Any]
    seed: int
    init_from: str | None
    init_state: str
    resume_from: str | None
    allow_changed: list[str]
    batch_size: int
    max_device_batch: int
    activation_checkpointing: bool
    compile: bool | str
    diagnostics: bool
    plugins: list[str]
    suite: list[str]
    suites: Mapping[str, Any]
    eval_precision: str
    run_dir: Path | None
    runs_root: Path
    checkpoint_minutes: float
    keep_every: int | None
    composed: Config = field(repr=False)  # all of it, with absolute paths, for the run to store

    @classmethod
    def from_dict(cls, given: Config) -> Self:
        require_groups(given)
        config = _with_absolute_paths(given)
        checked_trainer_options(config["trainer"])
        model, init_from = dict(config["model"]), config["init_from"]
        if "backbone" not in model and config["task"] in group_choices("task"):
            check_model_options(model)
        if config["task"] in group_choices("task") and config["data"].get("pipeline") is not None:
            require_choice("data.pipeline", config["data"]["pipeline"], PIPELINES)
        if require_flag("model.pretrained", model.pop("pretrained", False)):
            if model.get("backbone") != "timm" or init_from not in (None, f"timm/{model['name']}"):
                raise UserError("model.pretrained is for model=timm without init_from; give one of the two.")
            init_from = f"timm/{model['name']}"
        init_state = require_choice("init_state", config["init_state"], ("weights", "all"))
        if init_state == "all" and init_from is None:
            raise UserError("init_state=all needs a run to continue; add init_from=<run>.")
        keep_every, compile = config["keep_every"], config.get("compile", "auto")
        if not isinstance(compile, bool) and compile not in ("auto", "graphs"):
            raise UserError(f"compile is {compile!r}; choose from auto, true, false, graphs.")
        task_config = TaskConfig(
            attention=config["attention"],
            model=model,
            data=config["data"],
            augment=config.get("augment"),
            optim=from_options(OptimiserConfig, "optim", config["optim"]),
            ema=from_options(EmaConfig, "ema", config["ema"]),
            adversarial=AdversarialConfig.from_dict(config.get("adversarial", {})),
        )
        return cls(
            task=config["task"],
            task_config=task_config,
            trainer=config["trainer"],
            logger=LoggerConfig.from_dict(config["logger"]),
            callbacks=config.get("callbacks") or {},
            seed=require_integer("seed", config["seed"], minimum=0),
            init_from=init_from,
            init_state=init_state,
            resume_from=config["resume_from"],
            allow_changed=[
                require_choice("allow_changed", one, ("code", "data"))
                for one in as_list(config.get("allow_changed") or [])
            ],
            batch_size=require_integer("batch_size", config["batch_size"]),
            max_device_batch=require_integer("max_device_batch", config["max_device_batch"]),
            activation_checkpointing=require_flag("activation_checkpointing", config["activation_checkpointing"]),
            compile=compile,
            diagnostics=require_flag("diagnostics", config.get("diagnostics", False)),
            plugins=config["plugins"],
            suite=as_list(config["suite"]),
            suites=config["suites"],
            eval_precision=config.get("eval_precision", "32-true"),
            run_dir=_path(config["run_dir"]),
            runs_root=Path(str(config["runs_root"])).expanduser(),
            checkpoint_minutes=require_number("checkpoint_minutes", config["checkpoint_minutes"], "[0, inf]"),
            keep_every=None if keep_every is None else require_integer("keep_every", keep_every),
            composed=config,
        )


@dataclass(frozen=True, kw_only=True)
class EvalConfig:
    """`conf/eval.yaml` explains the fields."""

    checkpoints: list[str]  # paths or globs
    weights: str
    expected_task: str | None
    plugins: Any
    suite: list[str]
    suites: Mapping[str, Any]
    seed: int | None
    data: Mapping[str, Any]  # those that differ from training's
    workers: int | str
    backend: str
    attention: Mapping[str, Any]  # the other `attention.*` keys, which change the checkpoint's
    batch_size: int
    trainer: Mapping[str, Any]
    logger: LoggerConfig
    run_dir: Path | None
    runs_root: Path
    one_of_many: bool  # whether it is one checkpoint's share of a sweep

    @classmethod
    def from_dict(cls, config: Config) -> Self:
        require_groups(config)
        for group, keys in _EVAL_KEYS.items():
            require_known(f"In eval, {group}", config[group], keys)
        return cls(
            checkpoints=[str(pattern) for pattern in as_list(config["checkpoint"])],
            weights=require_choice("weights", config["weights"], ("raw", "ema")),
            expected_task=config["expected_task"],
            plugins=config["plugins"],
            suite=as_list(config["suite"]),
            suites=config["suites"],
            seed=config["seed"],
            data={key: value for key, value in config["data"].items() if value is not None and key != "workers"},
            workers=config["data"]["workers"],
            backend=config["attention"].get("backend", "auto"),
            attention={
                key: one
                for key, one in config["attention"].items()
                if key != "backend" and (key, one) != ("name", None)
            },
            batch_size=require_integer("batch_size", config["batch_size"]),
            trainer=config["trainer"],
            logger=LoggerConfig.from_dict(config["logger"]),
            run_dir=_path(config["run_dir"]),
            runs_root=Path(str(config["runs_root"])).expanduser(),
            one_of_many=config.get("one_of_many", False),
        )


@dataclass(frozen=True)
class JobResult:
    records: dict[str, list[str]]  # the files of the scores that it asked for, by run folder
    metric: float | None = None  # a training's monitored metric, at its last validation


def _path(value: object) -> Path | None:
    return None if value is None else Path(str(value)).expanduser()


def _with_absolute_paths(given: Config) -> Config:
    """A copy whose paths are of use from any folder."""
    config = copy.deepcopy(given)
    if config["init_from"] == "required":
        raise UserError("This experiment starts from trained weights; add init_from=<run>, or null for random ones.")
    config["init_from"], config["resume_from"] = absolute(config["init_from"]), absolute(config.get("resume_from"))
    config["plugins"] = list(map(str, named_plugins(config["plugins"])))
    if config["model"].get("backbone") == "hf":
        config["model"]["source"] = absolute(config["model"].get("source") or config["init_from"])
    data = config["data"]
    if "root" in data:
        if data["root"] is None and data.get("source") != "digits":
            data["root"] = default_root(str(config["task"]))
        data["root"] = absolute(data["root"])
    if isinstance(data.get("classes"), str) and data["classes"] != "ade20k":
        data["classes"] = absolute(data["classes"])
    for options in config["suites"].values():
        for key in ("root", "source"):
            if isinstance(options, dict) and key in options:
                options[key] = absolute(options[key])
    return config
