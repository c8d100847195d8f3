"""The adversarial form of RPC's premise: a few patches, changed without limit."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

from robust_attention.errors import UserError
from robust_attention.options import (
    Count,
    CountOrZero,
    OneOrMore,
    Positive,
)
from robust_attention.robustness.attacks.patch_fool import patch_fool
from robust_attention.robustness.attacks.runner import AttackRunner
from robust_attention.robustness.subject import Subject
from robust_attention.robustness.suites.attack_suite import AttackSuite
from robust_attention.robustness.suites.base import register_suite
from robust_attention.robustness.suites.patch_corruption import tiling_patch_size
from robust_attention.robustness.trials import Trial

_DIFFERENCE = "Patch-Fool's paper ranks patches by attention and adds a loss on it; this uses no attention map."


@register_suite("patch_fool")
@dataclass(frozen=True, kw_only=True)
class PatchFool(AttackSuite):
    norm = "patches"

    protocol: Literal["pixel"]
    patches: OneOrMore[Count]
    patch_size: Count | None
    ranking: Literal["gradient", "random"]
    steps: CountOrZero
    lr: Positive

    def budgets(self) -> list[float]:
        return self.each("patches")

    def own_access(self) -> str:
        return "none" if (self.ranking, self.steps) == ("random", 0) else "gradients"

    def trials(self, subject: Subject) -> list[Trial]:
        size = self._patch_size(subject)
        tokens, most = (subject.image_size // size) ** 2, max(self.budgets())
        if most > tokens:
            raise UserError(
                f"{self.key('patches')} has {most}, but an image has {tokens} patches of {size} px; "
                f"give at most {tokens}."
            )
        return [replace(trial, notes=[*trial.notes, _DIFFERENCE]) for trial in super().trials(subject)]

    def threat_protocol(self, subject: Subject, budget: float) -> dict[str, Any]:
        return {"patches": budget, "patch_size": self._patch_size(subject), "image_size": subject.image_size}

    def runner(self, subject: Subject, budget: float, **settings: Any) -> AttackRunner:
        size = self._patch_size(subject)
        is_direct = self.source is None or (self.source == "unchanged" and not subject.model.is_swapped)
        std = (settings["source"] or subject.model).preprocessing.std
        perturb = partial(patch_fool, patch_size=size, std=std, stops_early=is_direct, **self.arguments())
        return replace(super().runner(subject, budget, **settings), perturb=perturb, patch_size=size)

    def _patch_size(self, subject: Subject) -> int:
        return tiling_patch_size(subject, self.patch_size, self.key("patch_size"))
