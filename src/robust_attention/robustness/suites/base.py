"""What every suite has, and suites by name."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar

from robust_attention.errors import UserError
from robust_attention.options import distinct, require_integer
from robust_attention.robustness.trials import Trial

T = TypeVar("T")
S = TypeVar("S", bound=type["Suite"])

_suites: dict[str, dict[str, type["Suite"]]] = {}


@dataclass(frozen=True, kw_only=True)
class Suite:
    """A suite's fields are its options. Making one checks them; `trials` checks its data."""

    name: ClassVar[str]
    tasks: ClassVar[Collection[str]]

    samples: int | None
    seed: int

    def __post_init__(self) -> None:
        if self.samples is not None:
            require_integer(self.key("samples"), self.samples)
        require_integer(self.key("seed"), self.seed, minimum=0)

    def trials(self, subject: Any) -> list[Trial]:
        raise NotImplementedError

    def key(self, option: str) -> str:
        return f"suites.{self.name}.{option}"

    def each(self, option: str, check: Callable[[str, Any], T]) -> list[T]:
        """The distinct values of an option that takes one or several."""
        return distinct(self.key(option), getattr(self, option), check)


def register_suite(name: str) -> Callable[[S], S]:
    """One name may have a class for each kind of task."""

    def add(suite: S) -> S:
        suite.name = name
        _suites.setdefault(name, {}).update(dict.fromkeys(suite.tasks, suite))
        return suite

    return add


def suite_names(task: str | None = None) -> list[str]:
    return sorted(name for name, by_task in _suites.items() if task is None or task in by_task)


def require_suite(name: object) -> str:
    if not isinstance(name, str) or name not in _suites:
        raise UserError(f"There is no suite {name!r}; choose from {', '.join(suite_names())}.")
    return name


def suite_class(name: object, task: str) -> type[Suite]:
    by_task = _suites[require_suite(name)]
    if task not in by_task:
        raise UserError(f"The suite {name} does not fit the task {task}; choose from {', '.join(suite_names(task))}.")
    return by_task[task]
