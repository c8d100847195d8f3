"""The attack whose score belongs in a paper. Its options are explained in `conf/suites/cascade.yaml`."""

from dataclasses import dataclass
from typing import Any, Literal

from robust_attention.options import Budget, Count, OneOrMore, Positive, as_list, parse_budget
from robust_attention.robustness.attacks.gradient_searches import VERSION, MarginSearch
from robust_attention.robustness.cells.survival import CascadeCell
from robust_attention.robustness.subject import Subject
from robust_attention.robustness.suites.base import register_suite
from robust_attention.robustness.suites.image_suite import ImageSuite
from robust_attention.robustness.trials import Trial

_USUAL_BUDGETS = {"Linf": "4/255", "L2": 0.5}


@register_suite("cascade")
@dataclass(frozen=True, kw_only=True)
class Cascade(ImageSuite):
    eps: OneOrMore[Budget] | None
    norm: Literal["Linf", "L2"]
    targets: Count
    steps: Count
    patience: Positive
    draws: Count
    queries: Count

    def __post_init__(self) -> None:
        super().__post_init__()
        self.budgets()

    def budgets(self) -> list[float]:
        given = as_list(_USUAL_BUDGETS[self.norm] if self.eps is None else self.eps)
        return list(dict.fromkeys(parse_budget(self.key("eps"), one, self.norm) for one in given))

    def trials(self, subject: Subject) -> list[Trial]:
        return [self._trial(subject, budget) for budget in self.budgets()]

    def _trial(self, subject: Subject, budget: float) -> Trial:
        size: dict[str, Any] = (
            {"eps": budget} if self.norm == "Linf" else {"radius": budget, "image_size": subject.image_size}
        )
        protocol = {
            **size,
            "threat": {"norm": self.norm, "budget": budget, "access": "both"},
            "space": "pixel",
            "labels": "true",
            **{
                option: self.checked(option)
                for option in ("norm", "targets", "steps", "patience", "draws", "queries", "seed")
            },
            "version": VERSION,
        }
        targets = min(self.targets, len(subject.validation.images.classes) - 1)
        attacked = self.validation_cell(
            subject,
            "attacked",
            kind=CascadeCell,
            options={"attack": self.name, **protocol},
            search=MarginSearch(
                budget=budget, norm=self.norm, targets=max(targets, 1), steps=self.steps, patience=self.patience
            ),
            seed=self.seed,
            draws=self.draws,
            queries=self.queries,
        )
        return self.validation_trial(
            subject, protocol, [attacked, self.validation_cell(subject, "clean", reference=True)]
        )
