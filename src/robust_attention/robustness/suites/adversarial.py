"""The attack suites. Their options are explained in `conf/suites/`."""

import importlib.util
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from torch import Tensor

from robust_attention.errors import UserError
from robust_attention.options import Count, NonNegative, OneOrMore, Positive, PositiveShare, ShareBelowOne
from robust_attention.robustness.attacks import libraries, runner
from robust_attention.robustness.attacks.black_box import SquareSearch, spsa, square
from robust_attention.robustness.attacks.gradient_searches import PGDSearch
from robust_attention.robustness.attacks.pool import Search
from robust_attention.robustness.attacks.runner import Target
from robust_attention.robustness.subject import Subject
from robust_attention.robustness.suites.attack_suite import AttackSuite, LinfSuite
from robust_attention.robustness.suites.base import register_suite
from robust_attention.robustness.trials import Trial

_AUTOATTACK_FEWEST_CLASSES = 4  # Its targeted loss looks at the four largest logits.


@register_suite("noise")
class Noise(LinfSuite):
    access = "none"

    def perturb(self, target: Target, budget: float) -> Tensor:
        return runner.noise(target, budget)


@register_suite("fgsm")
class FGSM(LinfSuite):
    def perturb(self, target: Target, budget: float) -> Tensor:
        return runner.fgsm(target, budget)


@register_suite("pgd")
@dataclass(frozen=True, kw_only=True)
class PGD(LinfSuite):
    # The last step's protocol has no such key, so that it is also that of earlier releases' records.
    search_protocol: ClassVar[Mapping[str, Any]] = {"early_stop": True}

    steps: Count
    step_size: Positive
    random_start: bool
    early_stop: bool

    def perturb(self, target: Target, budget: float) -> Tensor:
        return runner.pgd(target, budget, **self.arguments())

    def search(self, budget: float) -> Search | None:
        return PGDSearch(budget=budget, **self.arguments()) if self.early_stop else None


@register_suite("spsa")
@dataclass(frozen=True, kw_only=True)
class SPSA(LinfSuite):
    access = "queries"

    steps: Count
    probes: Count
    probe_size: Positive
    lr: Positive

    def perturb(self, target: Target, budget: float) -> Tensor:
        return spsa(target, budget, **self.arguments())


@register_suite("square")
@dataclass(frozen=True, kw_only=True)
class Square(LinfSuite):
    access = "queries"

    queries: Count
    first_share: PositiveShare

    def perturb(self, target: Target, budget: float) -> Tensor:
        return square(target, budget, **self.arguments())

    def search(self, budget: float) -> Search:
        return SquareSearch(budget=budget, **self.arguments())


@register_suite("sld")
@dataclass(frozen=True, kw_only=True)
class SparseL1Descent(AttackSuite):
    norm = "L1"

    radius: OneOrMore[Positive]
    steps: Count
    step_size: Positive
    quantile: ShareBelowOne

    def perturb(self, target: Target, budget: float) -> Tensor:
        return libraries.sparse_l1_descent(target, budget, **self.arguments())


@register_suite("cw")
@dataclass(frozen=True, kw_only=True)
class CarliniWagner(AttackSuite):
    norm = "L2"

    protocol: Literal["pixel"]
    radius: OneOrMore[Positive]
    steps: Count
    searches: Count
    lr: Positive
    first_constant: Positive
    confidence: NonNegative

    def perturb(self, target: Target, budget: float) -> Tensor:
        return libraries.carlini_wagner(target, budget, **self.arguments())


@register_suite("autoattack")
@dataclass(frozen=True, kw_only=True)
class AutoAttack(LinfSuite):
    access = "both"

    protocol: Literal["pixel"]

    def trials(self, subject: Subject) -> list[Trial]:
        if importlib.util.find_spec("pyautoattack") is None:
            raise UserError("autoattack is an extra; pip install 'robust-attention[autoattack]'.")
        if len(subject.validation.images.classes) < _AUTOATTACK_FEWEST_CLASSES:
            raise UserError(f"autoattack needs {_AUTOATTACK_FEWEST_CLASSES} classes or more; use pgd and square.")
        return super().trials(subject)

    def perturb(self, target: Target, budget: float) -> Tensor:
        return libraries.autoattack(target, budget)
