"""What every suite has, and suites by name."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar

from robust_attention.errors import UserError
from robust_attention.options import as_list, from_options, require_integer
from robust_attention.robustness.subject import Subject
from robust_attention.robustness.trials import Cell, Subset, Trial

T = TypeVar("T")
S = TypeVar("S", bound=type["Suite"])

_suites: dict[str, type["Suite"]] = {}


@dataclass(frozen=True, kw_only=True)
class Suite:
    """A suite's fields are its options. Making one checks them; `trials` checks its data."""

    name: ClassVar[str]
    tasks: ClassVar[Collection[str]] = ("digits", "imagenet")

    samples: int | None
    seed: int

    def __post_init__(self) -> None:
        if self.samples is not None:
            require_integer(self.key("samples"), self.samples)
        require_integer(self.key("seed"), self.seed, minimum=0)

    def trials(self, subject: Subject) -> list[Trial]:
        raise NotImplementedError

    def key(self, option: str) -> str:
        return f"suites.{self.name}.{option}"

    def each(self, option: str, check: Callable[[str, Any], T]) -> list[T]:
        """The distinct values of an option that takes one or several."""
        values = [check(self.key(option), value) for value in as_list(getattr(self, option))]
        if not values:
            raise UserError(f"{self.key(option)} is empty; give one value or more.")
        return list(dict.fromkeys(values))

    def subset(self, available: int) -> Subset | None:
        return Subset(self.samples, self.seed) if self.samples is not None and self.samples < available else None

    def limits(self, available: int) -> tuple[dict[str, Any], list[str]]:
        """What a sample limit adds to the protocol, and to the list of what is missing."""
        subset = self.subset(available)
        if subset is None:
            return {}, []
        return {"subset": subset._asdict()}, [f"a limit of {subset.samples:,} of {available:,} images"]

    def validation_cell(self, subject: Subject, name: str, **settings: Any) -> Cell:
        images = subject.validation.images
        return Cell(name=name, images=lambda: images, subset=self.subset(len(images)), **settings)

    def validation_trial(
        self, subject: Subject, protocol: dict[str, Any], cells: list[Cell], notes: Collection[str] = ()
    ) -> Trial:
        selection = subject.validation
        limit, missing = self.limits(len(selection.images))
        split = "holdout" if subject.data.holdout else subject.data.val_split or "validation"
        return Trial(
            suite=self.name,
            protocol={"split": split, **selection.protocol, **protocol, **limit},
            cells=cells,
            missing=missing,
            notes=[*notes, *selection.notes],
            on_validation=True,
        )


def register_suite(name: str) -> Callable[[S], S]:
    def add(suite: S) -> S:
        suite.name = name
        _suites[name] = suite
        return suite

    return add


def suite_names() -> list[str]:
    return sorted(_suites)


def suite_class(name: object) -> type[Suite]:
    if not isinstance(name, str) or name not in _suites:
        raise UserError(f"There is no suite {name!r}; choose from {', '.join(suite_names())}.")
    return _suites[name]


def build_suite(name: str, task: str, options: Mapping[str, Any]) -> Suite:
    suite = suite_class(name)
    if task not in suite.tasks:
        fitting = [other for other in suite_names() if task in _suites[other].tasks]
        raise UserError(f"The suite {name} does not fit the task {task}; choose from {', '.join(fitting)}.")
    return from_options(suite, f"suites.{name}", options)
