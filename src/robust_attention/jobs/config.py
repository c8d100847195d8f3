"""A job's config as a frozen dataclass. This imports no torch, so that a bad value is refused at once."""

import copy
import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from annotated_types import Interval

from robust_attention.errors import UserError
from robust_attention.options import (
    Count,
    CountOrZero,
    Name,
    Options,
    as_list,
    from_options,
    require,
    require_known,
)
from robust_attention.plugins.loading import named_plugins
from robust_attention.runs.commands import Command
from robust_attention.runs.folder import default_root
from robust_attention.runs.weight_source import absolute
from robust_attention.training.config import (
    AdversarialConfig,
    EmaConfig,
    LoggerConfig,
    TaskConfig,
    checked_trainer_options,
)
from robust_attention.training.optimizer import OptimizerConfig

Config = dict[str, Any]  # as Hydra composed it, which is how a job travels to other processes

_CHOSEN_GROUPS = ("attention", "model", "data", "augment", "optim", "trainer", "logger")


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
class TrainConfig(Options):
    """`conf/train.yaml` explains the fields."""

    task: str
    task_config: TaskConfig
    trainer: Mapping[str, Any]
    logger: LoggerConfig
    callbacks: Mapping[str, Any]
    seed: CountOrZero
    init_from: str | None
    init_state: Literal["weights", "all"]
    resume_from: str | None
    allow_changed: list[Literal["code", "data"]]
    batch_size: Count
    max_device_batch: Count
    activation_checkpointing: bool
    compile: bool | Literal["auto", "graphs"] = "auto"
    diagnostics: bool = False
    plugins: list[str]
    suite: list[Any]
    suites: Mapping[str, Any]
    eval_precision: str | int = "32-true"
    run_dir: Path | None
    runs_root: Path
    checkpoint_minutes: Annotated[float, Interval(ge=0, le=math.inf)]
    keep_every: Count | None
    composed: Config = field(repr=False)  # all of the above, with absolute paths, for the run to store
    command: Command | None = None
    waiting_file: str | None = None  # of a sweep's job

    def __post_init__(self) -> None:
        super().__post_init__()
        checked_trainer_options(self.trainer)
        if self.init_state == "all" and self.init_from is None:
            raise UserError("init_state=all needs a run to continue; add init_from=<run>.")

    @classmethod
    def from_dict(cls, given: Config) -> Self:
        require_groups(given)
        config = _with_absolute_paths(given)
        model, init_from = dict(config["model"]), config["init_from"]
        if require("model.pretrained", model.pop("pretrained", False), bool):
            if model.get("backbone") != "timm" or init_from not in (None, f"timm/{model['name']}"):
                raise UserError("model.pretrained is for model=timm without init_from; give one of the two.")
            init_from = f"timm/{model['name']}"
        task_config = TaskConfig(
            attention=config["attention"],
            model=model,
            data=config["data"],
            augment=config.get("augment"),
            optim=from_options(OptimizerConfig, "optim", config["optim"]),
            ema=from_options(EmaConfig, "ema", config["ema"]),
            adversarial=AdversarialConfig.from_dict(config.get("adversarial", {})),
        )
        converted = {
            "task_config": task_config,
            "callbacks": config.get("callbacks") or {},
            "init_from": init_from,
            "allow_changed": as_list(config.get("allow_changed") or []),
            "composed": {key: value for key, value in config.items() if key not in ("command", "waiting_file")},
        }
        return cls(**_fields_of(cls, config) | converted)


@dataclass(frozen=True, kw_only=True)
class EvalConfig(Options):
    """`conf/eval.yaml` explains the fields."""

    checkpoints: list[str]  # paths or globs
    weights: Literal["raw", "ema"]
    expected_task: Name | None
    plugins: Any
    suite: list[Any]
    suites: Mapping[str, Any]
    seed: CountOrZero | None
    data: Mapping[str, Any]  # those that differ from training's
    workers: Any
    backend: Any
    attention: Mapping[str, Any]  # the other `attention.*` keys, which change the checkpoint's
    batch_size: Count
    trainer: Mapping[str, Any]
    logger: LoggerConfig
    run_dir: Path | None
    runs_root: Path
    one_of_many: bool = False  # whether it is one checkpoint's share of a sweep
    command: Command | None = None

    @classmethod
    def from_dict(cls, config: Config) -> Self:
        require_groups(config)
        require_known("In eval, trainer", config["trainer"], ("accelerator", "devices", "num_nodes", "precision"))
        data, attention = dict(config["data"]), dict(config["attention"])
        converted = {
            "checkpoints": [str(pattern) for pattern in as_list(config["checkpoint"])],
            "workers": data.pop("workers"),
            "data": {key: value for key, value in data.items() if value is not None},
            "backend": attention.pop("backend", "auto"),
            "attention": {key: value for key, value in attention.items() if (key, value) != ("name", None)},
        }
        return cls(**_fields_of(cls, config) | converted)


@dataclass(frozen=True)
class JobResult:
    records: dict[str, list[str]]  # the files of the scores that it asked for, by run folder
    metric: float | None = None  # a training's monitored metric, at its last validation


def with_command(config: Config, name: str, line: Sequence[str], overrides: Sequence[str], **more: Any) -> Config:
    """Adds what the run's `commands.json` is to say of this job. `more` has further fields of `Command`."""
    suites = [*(["clean"] if name == "train" else []), *map(str, as_list(config["suite"]))]
    return config | {"command": asdict(Command(name, list(line), list(overrides), suites, **more))}


def _fields_of(kind: type[Options], config: Config) -> Config:
    """The keys that are its fields, with those converted that both commands have."""
    return {one.name: config[one.name] for one in fields(kind) if one.name in config} | {
        "suite": as_list(config["suite"]),
        "command": Command.from_stored(config["command"]) if "command" in config else None,
        "logger": LoggerConfig.from_dict(config["logger"]),
        "run_dir": None if config["run_dir"] is None else Path(str(config["run_dir"])).expanduser(),
        "runs_root": Path(str(config["runs_root"])).expanduser(),
    }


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
