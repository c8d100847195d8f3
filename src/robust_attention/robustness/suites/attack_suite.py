"""What the attack suites share: budgets, the space that they are in, and transfer from another model."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, ClassVar, Literal, cast

from torch import Tensor

from robust_attention.errors import UserError, some_of
from robust_attention.models import ImageClassifier, SegmentationModel, load_model
from robust_attention.models.loading import model_hash
from robust_attention.options import (
    Budget,
    Name,
    OneOrMore,
    as_list,
    parse_budget,
)
from robust_attention.robustness.attacks.pool import Search
from robust_attention.robustness.attacks.runner import AttackRunner, Target
from robust_attention.robustness.cells.survival import SurvivalCell
from robust_attention.robustness.subject import Subject
from robust_attention.robustness.suites.image_suite import ImageSuite
from robust_attention.robustness.trials import Trial

_UNCHANGED = "unchanged"  # as a `source`: the scored checkpoint, with the attention that it was trained with
_NOT_ARGUMENTS = (
    "samples",
    "seed",
    "eps",
    "radius",
    "patches",
    "patch_size",
    "protocol",
    "source",
    "stride",
    "scales",
    "flip",
    "early_stop",
)
_NORMALISED_NOTE = (
    "The budget is in normalised space, as the RPC authors have it: about 4.4 times weaker than in pixels, "
    "not clipped to [0, 1], and aimed at the model's own prediction."
)


@dataclass(frozen=True, kw_only=True)
class AttackSuite(ImageSuite):
    """Each budget is a record of its own. A subclass's fields are passed on to its attack."""

    norm: ClassVar[str] = "Linf"
    access: ClassVar[str] = "gradients"  # or "queries", "none" or "both"
    search_protocol: ClassVar[Mapping[str, Any]] = {}  # what the protocol gains when `search` is run

    protocol: Literal["pixel", "normalised"]
    source: Name | None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.budgets()
        if self.source is not None and self.own_access() == "none":
            raise UserError(f"{self.name} does not look at any model; leave {self.key('source')} out.")

    def perturb(self, target: Target, budget: float) -> Tensor:
        raise NotImplementedError

    def budgets(self) -> list[float]:
        return self.each("radius")

    def arguments(self) -> dict[str, Any]:
        return {field.name: self.checked(field.name) for field in fields(self) if field.name not in _NOT_ARGUMENTS}

    def trials(self, subject: Subject) -> list[Trial]:
        source = None if self.source is None else self._load_source(subject)
        return [self._trial(subject, budget, source) for budget in self.budgets()]

    def threat_protocol(self, subject: Subject, budget: float) -> dict[str, Any]:
        """How the protocol states the budget."""
        if self.norm == "Linf":
            return {"eps": budget}
        return {"radius": budget, "image_size": subject.image_size}

    def runner(self, subject: Subject, budget: float, **settings: Any) -> AttackRunner:
        return AttackRunner(perturb=self.perturb, norm=self.norm, budget=budget, seed=self.seed, **settings)

    def search(self, budget: float) -> Search | None:
        """The same attack in a form that leaves each image at its first wrong answer. None if it has no such form."""
        return None

    def own_access(self) -> str:
        """What the attack sees of the model that it is crafted on."""
        return self.access

    def _trial(self, subject: Subject, budget: float, source: ImageClassifier | SegmentationModel | None) -> Trial:
        normalised, access = self.protocol == "normalised", self.own_access() if source is None else "transfer"
        protocol = {
            **self.threat_protocol(subject, budget),
            "threat": {"norm": self.norm, "budget": budget, "access": access},
            "space": self.protocol,
            "labels": "predicted" if normalised else "true",
            **self.arguments(),
            "seed": self.seed,
        }
        if source is not None:
            # By name, so that the seeds of an experiment share one protocol.
            protocol["source"] = _UNCHANGED if self.source == _UNCHANGED else model_hash(source)
        search = self.search(budget) if source is None and not normalised else None
        if search is not None:
            protocol |= self.search_protocol
        options = {"attack": self.name, **protocol}
        if search is None:
            checks = access in ("gradients", "both")
            attack = self.runner(subject, budget, check_gradients=checks, normalised=normalised, source=source)
            attacked = self.validation_cell(subject, "attacked", options=options, attack=attack)
        else:
            attacked = self.validation_cell(
                subject, "attacked", kind=SurvivalCell, options=options, search=search, seed=self.seed
            )
        cells = [attacked, self.validation_cell(subject, "clean", reference=True)]
        notes = [_NORMALISED_NOTE] if normalised else []
        if self.source == _UNCHANGED and not subject.model.is_swapped:
            notes.append("This model is its own source, so the attack is a direct one.")
        elif source is not None:
            notes.append(f"Transferred from {'the unchanged model' if self.source == _UNCHANGED else self.source}.")
        trial = self.validation_trial(subject, protocol, cells, notes)
        return replace(trial, source=source, uses_queries=access in ("queries", "both"))

    def _load_source(self, subject: Subject) -> ImageClassifier | SegmentationModel:
        if self.source == _UNCHANGED:
            if subject.model.load_unchanged is None:
                raise UserError(
                    f"{self.key('source')}=unchanged is for eval of a checkpoint; give a checkpoint's path."
                )
            return cast(ImageClassifier, subject.model.load_unchanged())
        source: Any = load_model(str(self.source))
        if source.default_task != subject.model.default_task:
            raise UserError(f"{self.source} is no {self.model_title}; transfer from one that is.")
        if not subject.model.is_swapped and model_hash(source) == model_hash(subject.model):
            raise UserError(f"{self.key('source')} is the scored model itself, which is no transfer; give another.")
        self.check_source(source, subject)
        return source

    def check_source(self, source: Any, subject: Subject) -> None:
        """Refuses a transfer attack's source that cannot be run on the scored model's images."""
        if lacking := sorted(set(subject.validation.images.classes) - set(source.class_ids)):
            raise UserError(f"{self.source} lacks the classes {some_of(lacking)}; transfer from a model that has them.")
        if source.preprocessing.image_size != subject.image_size:
            raise UserError(
                f"{self.source} takes {source.preprocessing.image_size} px and the scored model "
                f"{subject.image_size}; transfer from a model of the same size."
            )


@dataclass(frozen=True, kw_only=True)
class LinfSuite(AttackSuite):
    eps: OneOrMore[Budget]

    def budgets(self) -> list[float]:
        return list(dict.fromkeys(parse_budget(self.key("eps"), one) for one in as_list(self.eps)))
