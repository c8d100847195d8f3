"""What every suite has, and suites by name."""

import inspect
import logging
import re
from collections.abc import Callable, Collection, Iterable
from dataclasses import asdict, dataclass, fields, replace
from typing import Any, ClassVar, TypeVar

from robust_attention.errors import UserError
from robust_attention.hashing import digest
from robust_attention.options import distinct, require_integer
from robust_attention.plugins.loading import blaming, helpers_of, note_definition, plugin_of
from robust_attention.robustness.trials import Trial

log = logging.getLogger(__name__)

T = TypeVar("T")
S = TypeVar("S", bound=type["Suite"])

_NEWER = ("advglue", "cifar_c", "deepwordbug", "patch_fool")  # A plug-in may have had these names first.

_suites: dict[str, dict[str, type["Suite"]]] = {}  # by name, and then by task
_extended: dict[str, str] = {}  # the task that each task extends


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
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z]\w*", name):
        raise UserError('@register_suite needs a name of letters, digits and _; write @register_suite("my_suite").')

    def add(suite: S) -> S:
        if not (isinstance(suite, type) and issubclass(suite, Suite) and hasattr(suite, "tasks")):
            raise UserError(
                f"'{name}' is not a suite; derive it from ImageSuite, SceneSuite, TextSuite or DatasetSuite."
            )
        own = {key for key, kind in inspect.get_annotations(suite).items() if "ClassVar" not in str(kind)}
        if own - {field.name for field in fields(suite)}:
            raise UserError(
                f"The options of '{name}' need @dataclass(frozen=True, kw_only=True) below @register_suite."
            )
        if suite.trials is Suite.trials:
            raise UserError(f"The suite '{name}' has nothing to score; give it a method trials(self, subject).")
        taken = [other for task, other in _suites.get(name, {}).items() if task in suite.tasks]
        if name in _NEWER and taken and plugin_of(taken[0]) is None:
            log.warning("suite=%s is your own suite here, and not the built-in one of that name.", name)
            taken = []
        note_definition(name, suite, taken[0] if taken else None, "The suite ")
        suite.name = name
        _suites.setdefault(name, {}).update(dict.fromkeys(suite.tasks, suite))
        return suite

    return add


def trials_of(suites: Iterable[Suite], subject: Any) -> list[Trial]:
    """A plug-in's source and options join its protocol, so that no score of other code or options is reused."""
    trials = []
    for suite in suites:
        plugin = plugin_of(type(suite))
        with blaming(type(suite)):
            own = suite.trials(subject)
        if plugin is not None:
            _require_distinct(suite, own)
        for trial in own:
            if plugin is not None:
                options = {key: value for key, value in asdict(suite).items() if key != "samples"}
                helpers = helpers_of(type(suite))
                code = digest([plugin["source"], helpers], 10) if helpers else plugin["source"]
                trial = replace(trial, protocol=trial.protocol | {"plugin": {**options, "code": code}})
            trials.append(replace(trial, seed=suite.seed))
    return trials


def _require_distinct(suite: Suite, trials: list[Trial]) -> None:
    if len({digest(trial.protocol) for trial in trials}) < len(trials):
        raise UserError(f"Two trials of {suite.name} have one protocol; put what sets them apart into it.")
    if any(len({cell.name for cell in trial.cells}) < len(trial.cells) for trial in trials):
        raise UserError(f"Two cells of one trial of {suite.name} have one name; give each its own.")


def inherit_suites(task: str, extended: str) -> None:
    """Lets a task be scored on the suites of the task that it extends."""
    _extended[task] = extended


def lineage(task: str) -> list[str]:
    """The task, the one that it extends, and so on."""
    return [task, *lineage(_extended[task])] if task in _extended else [task]


def suite_names(task: str | None = None) -> list[str]:
    return sorted(name for name, by_task in _suites.items() if task is None or by_task.keys() & lineage(task))


def require_suite(name: object) -> str:
    if not isinstance(name, str) or name not in _suites:
        raise UserError(
            f"There is no suite {name!r}; choose from {', '.join(suite_names())}, or add plugins=<its file>."
        )
    return name


def suite_classes(name: object) -> dict[str, type[Suite]]:
    """A suite's class for each task that has one."""
    return _suites[require_suite(name)]


def suite_class(name: object, task: str) -> type[Suite]:
    by_task = suite_classes(name)
    for candidate in lineage(task):
        if candidate in by_task:
            return by_task[candidate]
    known = ", ".join(suite_names(task))
    advice = f"choose from {known}" if known else f'register one for it, with tasks = ("{task}",)'
    raise UserError(f"The suite {name} does not fit the task {task}; {advice}.")
