"""The optimiser and its schedule, from timm's factories. timm is imported late, so bad values fail at once."""

import difflib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal, Self

from robust_attention.errors import UserError, first_line
from robust_attention.options import (
    Count,
    CountOrZero,
    NonNegative,
    OneOrMore,
    Options,
    Positive,
    PositiveShare,
    ShareBelowOne,
    as_list,
)

if TYPE_CHECKING:
    import torch
    from timm.scheduler.scheduler import Scheduler

_ADAM_DEFAULTS: dict[str, Any] = {"betas": [0.9, 0.999], "eps": 1e-8}
_FUSABLE = ("adam", "adamw", "sgd", "momentum", "nesterov")
# Each schedule's own options, with their defaults. timm's `plateau` is missing, since its rate depends on more than
# the step.
_SCHEDULES: dict[str, dict[str, Any]] = {
    "cosine": {},
    "tanh": {},
    "poly": {"power": 0.9},
    "step": {"decay_epochs": 90, "decay_rate": 0.1},
    "multistep": {"decay_milestones": [90, 180, 270], "decay_rate": 0.1},
    "constant": {},
    "wsd": {"decay_epochs": 0.2},
    "rsqrt": {"decay_epochs": 0.2},
}
_WITHOUT_MIN_LR = ("step", "multistep", "constant")


@dataclass(frozen=True, kw_only=True)
class OptimizerConfig(Options):
    """The `optim.*` options, which `conf/optim/deit.yaml` explains. The defaults are DeiT's."""

    key_prefix = "optim"

    name: str | None = None
    schedule: Literal["cosine", "tanh", "poly", "step", "multistep", "constant", "wsd", "rsqrt"] | None = None
    lr: Positive = 5e-4
    reference_batch: Count | None = 512
    weight_decay: NonNegative = 0.05
    warmup_epochs: NonNegative = 5
    warmup_steps: CountOrZero | None = None
    warmup_lr: NonNegative = 1e-6
    min_lr: NonNegative = 1e-5
    betas: OneOrMore[ShareBelowOne] | None = None
    eps: Positive | None = None
    momentum: ShareBelowOne | None = None
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    power: Positive | None = None
    decay_epochs: Positive | None = None
    decay_milestones: Positive | Sequence[Positive] | None = None
    decay_rate: PositiveShare | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.warmup_steps and self.warmup_epochs:
            raise UserError("optim.warmup_steps and optim.warmup_epochs are both set; make one of them 0.")
        if taken := [key for key in self.kwargs if key in vars(self) or key == "fused"]:
            fix = "compile decides that" if taken[0] == "fused" else f"use optim.{taken[0]}"
            raise UserError(f"optim.kwargs.{taken[0]} cannot be set; {fix}.")

    def resolved(self) -> Self:
        """With every default filled in, and with None for each option that does not apply.

        Raises:
            UserError: for an option that was set and would have no effect, or that timm refuses.
        """
        name = self.name or "adamw"
        schedule: Any = self.schedule or _usual_schedule(name)
        config = replace(self, name=name, schedule=schedule, **self._optimizer_options(name))
        config = replace(config, **self._schedule_options(schedule))
        if name not in _FUSABLE or self.kwargs:
            config._try_out()
        return config

    def _optimizer_options(self, name: str) -> dict[str, Any]:
        from timm.optim import get_optimizer_info, list_optimizers

        if name not in list_optimizers():
            close = difflib.get_close_matches(str(name).lower(), map(str, list_optimizers()))
            advice = f"try {', '.join(close)}" if close else "see timm.optim.list_optimizers()"
            raise UserError(f"optim.name is {name!r}, which timm does not have; {advice}.")
        info = get_optimizer_info(name)
        if info.second_order:
            raise UserError(f"optim.name={name} needs second derivatives, which the kernels lack; choose another.")
        options = {"betas": self.betas and as_list(self.betas), "eps": self.eps, "momentum": self.momentum}
        for key, applies in (("betas", info.has_betas), ("eps", info.has_eps), ("momentum", info.has_momentum)):
            if not applies and options[key] not in (None, _ADAM_DEFAULTS.get(key)):
                raise UserError(f"optim.name={name} has no {key}; leave optim.{key} out.")
            if not applies:
                options[key] = None
        if options["betas"] == _ADAM_DEFAULTS["betas"] and info.num_betas != 2:
            options["betas"] = None
        if isinstance(options["betas"], list) and len(options["betas"]) != info.num_betas:
            raise UserError(f"optim.betas is {self.betas}; give {info.num_betas} numbers, or null for {name}'s own.")
        defaults = {"momentum": 0.9} if info.has_momentum else _ADAM_DEFAULTS if name == "adamw" else {}
        return options | {key: value for key, value in defaults.items() if options[key] is None}

    def _schedule_options(self, schedule: str) -> dict[str, Any]:
        own = _SCHEDULES[schedule]
        for key in ("power", "decay_epochs", "decay_milestones", "decay_rate"):
            if key not in own and getattr(self, key) is not None:
                others = " or ".join(name for name, options in _SCHEDULES.items() if key in options)
                raise UserError(f"The {schedule} schedule has no {key}; leave it out, or set optim.schedule={others}.")
        options = {key: default if getattr(self, key) is None else getattr(self, key) for key, default in own.items()}
        if schedule in _WITHOUT_MIN_LR:
            if self.min_lr not in (0, OptimizerConfig.min_lr):
                raise UserError(f"The {schedule} schedule has no min_lr; leave optim.min_lr out.")
            options["min_lr"] = 0
        return options

    def _try_out(self) -> None:
        import torch

        layer = torch.nn.ParameterList([torch.zeros(2, 2)])
        try:
            self.build(layer, (), 1)
        except (TypeError, ValueError, ImportError, AssertionError, RuntimeError) as error:
            fix = "check optim.kwargs" if self.kwargs else "install what it needs, or choose another"
            raise UserError(f"timm cannot build optim.name={self.name} ({first_line(error)}); {fix}.") from error

    def settings(self) -> dict[str, Any]:
        """Of a resolved config, for the run's hash. AdamW, and the optimiser's usual schedule, go unnamed."""
        name, usual = self.name, _usual_schedule(str(self.name))
        return asdict(self) | {
            "name": None if name == "adamw" else name,
            "schedule": None if self.schedule == usual else self.schedule,
            "kwargs": dict(self.kwargs) or None,
        }

    def peak_rate(self, batch_size: int) -> float:
        return self.lr * batch_size / (self.reference_batch or batch_size)

    def count_warmup_steps(self, steps_per_epoch: int) -> int:
        return self.warmup_steps or round(self.warmup_epochs * steps_per_epoch)

    def build(
        self, network: "torch.nn.Module", no_decay: Collection[str], batch_size: int, *, fused: bool = False
    ) -> "torch.optim.Optimizer":
        """Of a resolved config. Biases, norms, `no_decay` and what the variants name get no weight decay."""
        from timm.optim import create_optimizer_v2, param_groups_weight_decay

        from robust_attention.attention.interface import parameters_without_decay

        no_decay = {*no_decay, *parameters_without_decay(network)}
        groups = param_groups_weight_decay(network, self.weight_decay, no_weight_decay_list=no_decay)
        options = {key: getattr(self, key) for key in ("betas", "eps", "momentum") if getattr(self, key) is not None}
        if "betas" in options:
            options["betas"] = tuple(options["betas"])
        if self.name == "sgd" and not self.momentum:
            options["nesterov"] = False  # timm's "sgd" has Nesterov momentum, which torch refuses at 0.
        if fused and self.name in _FUSABLE and all(weight.is_floating_point() for weight in network.parameters()):
            options["fused"] = True
        groups = [group for group in groups if group["params"] or self.name in _FUSABLE]
        return create_optimizer_v2(groups, str(self.name), self.peak_rate(batch_size), **options | dict(self.kwargs))

    def build_schedule(self, optimiser: "torch.optim.Optimizer", steps_per_epoch: int, steps: int) -> "Scheduler":
        """Of a resolved config. The rate is a function of the step, so the schedule has no state to save."""
        from timm.scheduler import create_scheduler_v2

        peak = optimiser.param_groups[0]["lr"]
        # timm is told that an epoch is one step, since a run's length need not be a whole number of epochs.
        options: dict[str, Any] = {"decay_rate": self.power or self.decay_rate}
        if self.decay_epochs is not None:
            is_share = self.schedule != "step" and self.decay_epochs < 1
            options["decay_epochs"] = self.decay_epochs if is_share else self.decay_epochs * steps_per_epoch
        if self.decay_milestones is not None:
            options["decay_milestones"] = [round(epoch * steps_per_epoch) for epoch in as_list(self.decay_milestones)]
        try:
            schedule, _ = create_scheduler_v2(
                optimiser,
                str(self.schedule),
                num_epochs=max(steps, 2),  # timm complains of a single step
                min_lr=min(self.min_lr, peak),
                warmup_epochs=self.count_warmup_steps(steps_per_epoch),
                warmup_lr=min(self.warmup_lr, peak),
                step_on_epochs=False,
                updates_per_epoch=1,
                **options,
            )
        except ValueError as error:
            raise UserError(
                f"timm cannot fit the {self.schedule} schedule into {steps:,} steps ({first_line(error)}); "
                "set optim.decay_epochs so that the decay takes a step or more, and fits in after the warm-up."
            ) from error
        return schedule


def _usual_schedule(optimiser: str) -> str:
    return "poly" if optimiser == "sgd" else "cosine"
