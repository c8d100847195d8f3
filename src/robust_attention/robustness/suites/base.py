"""What every suite has, and suites by name."""

import inspect
from collections.abc import Callable, Collection, Iterable
from dataclasses import asdict, dataclass, fields, replace
from typing import Any, ClassVar, TypeVar

from robust_attention.errors import UserError
from robust_attention.hashing import digest
from robust_attention.options import Count, CountOrZero, Options
from robust_attention.plugins.loading import helpers_of, plugin_of, wrap_plugin_errors
from robust_attention.plugins.registry import Registry
from robust_attention.robustness.trials import Subset, Trial

S = TypeVar("S", bound=type["Suite"])

_extended: dict[str, str] = {}  # the task that each task extends


@dataclass(frozen=True, kw_only=True)
class Suite(Options):
    """A suite's fields are its options. Making one checks them; `trials` checks its data."""

    name: ClassVar[str]
    tasks: ClassVar[Collection[str]]
    unit: ClassVar[str] = "samples"

    samples: Count | None
    seed: CountOrZero

    def trials(self, subject: Any) -> list[Trial]:
        raise NotImplementedError

    @classmethod
    def key(cls, option: str) -> str:
        return f"suites.{cls.name}.{option}"

    def subset(self, available: int) -> Subset | None:
        return Subset(self.samples, self.seed) if self.samples is not None and self.samples < available else None

    def chosen(self, available: int) -> list[int]:
        """The indices of the samples that are scored."""
        subset = self.subset(available)
        return list(range(available)) if subset is None else subset.indices(available).tolist()

    def limits(self, available: int) -> tuple[dict[str, Any], list[str]]:
        """What a sample limit adds to the protocol, and to the list of what is missing."""
        subset = self.subset(available)
        if subset is None:
            return {}, []
        return {"subset": subset._asdict()}, [f"a limit of {subset.samples:,} of {available:,} {self.unit}"]


SUITES = Registry[Suite]("suite", "register_suite")


def register_suite(name: str) -> Callable[[S], S]:
    """A class decorator that makes `suite=<name>` work. One name may have a class for each kind of task."""
    SUITES.require_name(name, r"[A-Za-z]\w*")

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
        SUITES.add(name, suite, suite.tasks)
        suite.name = name
        return suite

    return add


def trials_of(suites: Iterable[Suite], subject: Any) -> list[Trial]:
    """A plug-in's source and options join its protocol, so that no score of other code or options is reused."""
    trials = []
    for suite in suites:
        plugin = plugin_of(type(suite))
        with wrap_plugin_errors(type(suite)):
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
    return [name for name in SUITES.names() if task is None or SUITES.by_task(name).keys() & lineage(task)]


def require_suite(name: object) -> str:
    SUITES.by_task(name)
    return str(name)


def suite_class(name: object, task: str) -> type[Suite]:
    by_task = SUITES.by_task(name)
    for candidate in lineage(task):
        if candidate in by_task:
            return by_task[candidate]
    known = ", ".join(suite_names(task))
    advice = f"choose from {known}" if known else f'register one for it, with tasks = ("{task}",)'
    raise UserError(f"The suite {name} does not fit the task {task}; {advice}.")
