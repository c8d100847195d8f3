"""The optimisers, their schedules, and the moving average of the weights."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from timm.optim import param_groups_weight_decay
from timm.scheduler import CosineLRScheduler, PolyLRScheduler
from timm.scheduler.scheduler import Scheduler
from torch import nn

from robust_attention.core.validation import as_list, require_flag, require_integer, require_number
from robust_attention.errors import UserError


@dataclass(frozen=True, kw_only=True)
class RateOptions:
    """The `optim.*` options of every optimiser. `lr` is the peak rate at `reference_batch`, if there is one."""

    lr: float = 5e-4
    reference_batch: int | None = 512
    weight_decay: float = 0.05
    warmup_epochs: float = 5
    warmup_steps: int | None = None
    warmup_lr: float = 1e-6
    min_lr: float = 1e-5

    def __post_init__(self) -> None:
        require_number("optim.lr", self.lr, "(0, inf)")
        for name in ("weight_decay", "warmup_epochs", "warmup_lr", "min_lr"):
            require_number(f"optim.{name}", getattr(self, name), "[0, inf)")
        if self.reference_batch is not None:
            require_integer("optim.reference_batch", self.reference_batch)
        if (
            self.warmup_steps is not None
            and require_integer("optim.warmup_steps", self.warmup_steps, 0) * self.warmup_epochs
        ):
            raise UserError("optim.warmup_steps and optim.warmup_epochs are both set; make one of them 0.")

    def peak_rate(self, batch_size: int) -> float:
        return self.lr * batch_size / (self.reference_batch or batch_size)

    def count_warmup_steps(self, steps_per_epoch: int) -> int:
        return self.warmup_steps or round(self.warmup_epochs * steps_per_epoch)

    def build(
        self, network: nn.Module, no_decay: Collection[str], batch_size: int, *, fused: bool = False
    ) -> torch.optim.Optimizer:
        """Biases, norms and `no_decay` get no weight decay."""
        groups = param_groups_weight_decay(network, self.weight_decay, no_weight_decay_list=no_decay)
        fused = fused and all(weight.is_floating_point() for weight in network.parameters())
        return self._optimiser(groups, self.peak_rate(batch_size), fused or None)

    def schedule(self, optimiser: torch.optim.Optimizer, steps_per_epoch: int, steps: int) -> Scheduler:
        """The rate is a function of the step, so the schedule has no state to save."""
        peak = optimiser.defaults["lr"]
        return self._decay(
            optimiser,
            t_initial=max(steps, 2),  # timm complains of a single step
            lr_min=min(self.min_lr, peak),
            warmup_t=self.count_warmup_steps(steps_per_epoch),
            warmup_lr_init=min(self.warmup_lr, peak),
            t_in_epochs=False,
        )

    def _optimiser(self, groups: list[dict[str, Any]], rate: float, fused: bool | None) -> torch.optim.Optimizer:
        raise NotImplementedError

    def _decay(self, optimiser: torch.optim.Optimizer, **course: Any) -> Scheduler:
        raise NotImplementedError


@dataclass(frozen=True, kw_only=True)
class OptimiserOptions(RateOptions):
    """AdamW and a cosine; the defaults are DeiT's."""

    betas: Sequence[float] = (0.9, 0.999)
    eps: float = 1e-8

    def __post_init__(self) -> None:
        super().__post_init__()
        require_number("optim.eps", self.eps, "(0, inf)")
        if len([require_number("Each of optim.betas", beta, "[0, 1)") for beta in as_list(self.betas)]) != 2:
            raise UserError(f"optim.betas is {self.betas}; give two numbers, such as [0.9,0.999].")

    def _optimiser(self, groups: list[dict[str, Any]], rate: float, fused: bool | None) -> torch.optim.Optimizer:
        return torch.optim.AdamW(groups, rate, (self.betas[0], self.betas[1]), self.eps, fused=fused)

    def _decay(self, optimiser: torch.optim.Optimizer, **course: Any) -> Scheduler:
        return CosineLRScheduler(optimiser, **course)


@dataclass(frozen=True, kw_only=True)
class SgdOptions(RateOptions):
    """SGD with Nesterov momentum, as timm's "sgd" is, and a polynomial decay."""

    name: str = "sgd"
    momentum: float = 0.9
    power: float = 0.9

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.name != "sgd":
            raise UserError(f"optim.name is {self.name!r}; leave it, and choose AdamW with optim=deit.")
        require_number("optim.momentum", self.momentum, "[0, 1)")
        require_number("optim.power", self.power, "(0, inf)")

    def _optimiser(self, groups: list[dict[str, Any]], rate: float, fused: bool | None) -> torch.optim.Optimizer:
        return torch.optim.SGD(groups, rate, self.momentum, nesterov=self.momentum > 0, fused=fused)

    def _decay(self, optimiser: torch.optim.Optimizer, **course: Any) -> Scheduler:
        return PolyLRScheduler(optimiser, power=self.power, **course)


@dataclass(frozen=True, kw_only=True)
class EmaOptions:
    """The `ema.*` options."""

    enabled: bool = False
    decay: float = 0.99996

    def __post_init__(self) -> None:
        require_flag("ema.enabled", self.enabled)
        require_number("ema.decay", self.decay, "(0, 1)")
        if not self.enabled and self.decay != EmaOptions.decay:
            raise UserError("ema.decay is set, but no moving average is kept; add ema.enabled=true.")
