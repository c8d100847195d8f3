"""The options of training, as dataclasses. This imports no torch, so that a bad value is refused at once."""

import importlib.util
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Literal, Self

from robust_attention.errors import UserError
from robust_attention.options import (
    Count,
    InnerShare,
    Name,
    NonNegative,
    Options,
    Positive,
    PositiveShare,
    parse_budget,
    require,
    require_known,
)
from robust_attention.training.optimizer import OptimizerConfig

NOT_OFFERED = {
    "logger": "use logger=csv, tensorboard or wandb, or +logger.<name>._target_=<class>",
    "callbacks": "use +callbacks.<name>._target_=<class>",
    "default_root_dir": "use run_dir or runs_root",
    "enable_checkpointing": "a run always saves checkpoints",
    "overfit_batches": "train on less data instead",
    "use_distributed_sampler": "the run deals samples to the devices itself",
    "limit_test_batches": "use suites.<name>.samples",
    "limit_predict_batches": "use suites.<name>.samples",
    **dict.fromkeys(
        ("min_epochs", "min_steps"), "a run trains to trainer.max_epochs or max_steps, unless a callback stops it"
    ),
    **dict.fromkeys(("plugins", "barebones", "model_registry"), "the run sets that up itself"),
}


def checked_trainer_options(given: Mapping[str, Any]) -> dict[str, Any]:
    """Checks the `trainer.*` options as far as that needs no Lightning, and drops the unset ones."""
    for name in given:
        if name in NOT_OFFERED:
            raise UserError(f"trainer.{name} cannot be set; {NOT_OFFERED[name]}.")
    # Lightning gives a meaning of its own to a null validation period.
    options = {key: value for key, value in given.items() if value is not None or key == "check_val_every_n_epoch"}

    # Lightning's own fast_dev_run would switch the checkpoints off, and with them the scoring.
    if steps := options.pop("fast_dev_run", False):
        steps = 1 if steps is True else require("trainer.fast_dev_run", steps, Count)
        options |= {"max_steps": steps, "limit_val_batches": steps}
    for name in ("max_epochs", "max_steps"):
        if options.get(name) == -1:
            del options[name]
    for name in ("max_epochs", "max_steps", "log_every_n_steps", "check_val_every_n_epoch"):
        if options.get(name) is not None:
            require(f"trainer.{name}", options[name], Count)
    if isinstance(options.get("val_check_interval"), int | float):
        require("trainer.val_check_interval", options["val_check_interval"], Positive)
    if not options.keys() & {"max_epochs", "max_steps"}:
        raise UserError("The schedule needs an end; set trainer.max_epochs or trainer.max_steps.")
    if isinstance(limit := options.get("limit_train_batches", 1), float):
        if require("trainer.limit_train_batches", limit, PositiveShare) == 1:
            del options["limit_train_batches"]
    else:
        require("trainer.limit_train_batches", limit, Count)
    if "gradient_clip_val" in options:
        require("trainer.gradient_clip_val", options["gradient_clip_val"], NonNegative)
    if any(word in str(options.get("strategy")) for word in ("spawn", "fork", "notebook", "fsdp", "deepspeed")):
        raise UserError(f"trainer.strategy={options['strategy']} is not supported; use auto or ddp.")
    return options


@dataclass(frozen=True, kw_only=True)
class EmaConfig(Options):
    """The `ema.*` options, for a moving average of the weights."""

    key_prefix = "ema"

    enabled: bool = False
    decay: InnerShare = 0.99996

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.enabled and self.decay != EmaConfig.decay:
            raise UserError("ema.decay is set, but no moving average is kept; add ema.enabled=true.")


@dataclass(frozen=True, kw_only=True)
class AdversarialConfig(Options):
    """The `adversarial.*` options, for training on attacked images."""

    key_prefix = "adversarial"

    eps: float
    steps: Count = 2
    warmup_epochs: NonNegative | None = None  # None: half of the run
    val_steps: Count = 10
    monitor: Literal["val/top1", "val/robust_top1"] = "val/robust_top1"

    @classmethod
    def from_dict(cls, options: Mapping[str, Any]) -> Self | None:
        """None for ordinary training. A budget of 0 is that too, so that a sweep can have it as its control."""
        require_known("adversarial", options, [one.name for one in fields(cls)])
        given = {key: value for key, value in options.items() if value is not None}
        if not given:
            return None
        if "eps" not in given:
            raise UserError(f"adversarial.{next(iter(given))} is set, but no budget; add adversarial.eps=4/255.")
        if isinstance(given["eps"], list):
            raise UserError("adversarial.eps is a list; give one budget, or sweep them as -m adversarial.eps=a,b.")
        config = cls(eps=parse_budget("adversarial.eps", given.pop("eps")), **given)
        return config if config.eps else None


@dataclass(frozen=True, kw_only=True)
class LoggerConfig(Options):
    """The `logger.*` options. `project`, `entity`, `group` and `offline` are W&B's."""

    key_prefix = "logger"

    name: Literal["csv", "tensorboard", "wandb"] = "csv"
    project: Name | None = None
    entity: Name | None = None
    group: Name | None = None
    offline: bool = False
    others: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # Lightning loggers, by their config keys

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.name != "csv" and importlib.util.find_spec(self.name) is None:
            raise UserError(f"logger={self.name} is not installed; pip install 'robust-attention[{self.name}]'.")

    @classmethod
    def from_dict(cls, options: Mapping[str, Any]) -> Self:
        """Lightning loggers come as `logger.<name>._target_`, or a single one as `logger._target_`."""
        if "_target_" in options:
            if options.get("name") in ("tensorboard", "wandb"):
                raise UserError(
                    f"logger._target_ would replace logger={options['name']}; write logger.<name>._target_."
                )
            arguments = {key: value for key, value in options.items() if (key, value) != ("name", "csv")}
            return cls(others={"logger": arguments})
        others = {f"logger.{key}": value for key, value in options.items() if isinstance(value, Mapping)}
        own = {key: value for key, value in options.items() if f"logger.{key}" not in others}
        require_known("logger", own, ("name", "project", "entity", "group", "offline"))
        return cls(**own, others=others)


@dataclass(frozen=True, kw_only=True)
class TaskConfig:
    """The config groups that a task reads. It turns `model`, `data` and `augment` into dataclasses of its own."""

    attention: Mapping[str, Any]
    model: Mapping[str, Any]
    data: Mapping[str, Any]
    augment: Mapping[str, Any] | None = None
    optim: OptimizerConfig = field(default_factory=OptimizerConfig)
    ema: EmaConfig = field(default_factory=EmaConfig)
    adversarial: AdversarialConfig | None = None
