"""Classes by name: the built-in ones, and those that plug-ins register."""

import logging
import re
from collections.abc import Collection
from typing import Any, ClassVar, Generic, TypeVar

from robust_attention.errors import UserError
from robust_attention.plugins.loading import note_definition, plugin_of
from robust_attention.version import group_choices, read_shipped_config

log = logging.getLogger(__name__)

T = TypeVar("T")

_ANY_TASK = ""


class Registry(Generic[T]):
    """A plug-in that takes a built-in name wins, with a notice.

    Args:
        kind: what it holds, such as "suite".
        decorator: the name of the public function that adds to it.
        group: the folder of `conf/` whose files set the options of these classes, if there is one.
    """

    instances: ClassVar[list["Registry[Any]"]] = []

    def __init__(self, kind: str, decorator: str, group: str | None = None) -> None:
        self.kind, self._decorator, self._group = kind, decorator, group
        self.classes: dict[tuple[str, str], type[T]] = {}  # by name and task
        self.instances.append(self)

    def require_name(self, name: object, pattern: str = r"[^\W\d]\w*") -> None:
        if not isinstance(name, str) or not re.fullmatch(pattern, name):
            raise UserError(
                f'@{self._decorator} needs a name of letters, digits and _; write @{self._decorator}("mine").'
            )

    def add(self, name: str, definition: type[T], tasks: Collection[str] = (_ANY_TASK,)) -> None:
        """With `tasks`, one name may have a class for each task."""
        taken_by = next((self.classes[name, task] for task in tasks if (name, task) in self.classes), None)
        if taken_by is not None and plugin_of(taken_by) is None:
            if self._has_shipped_options(name):
                raise UserError(
                    f"The {self.kind} '{name}' is built in, and conf/{self._group}/{name}.yaml would set the options "
                    "of yours; rename it."
                )
            log.warning("'%s' is your own %s here, and not the built-in one of that name.", name, self.kind)
            taken_by = None
        note_definition(self.kind, name, definition, taken_by)
        self.classes |= {(name, task): definition for task in tasks}

    def _has_shipped_options(self, name: str) -> bool:
        if self._group is None or name not in group_choices(self._group):
            return False
        return read_shipped_config(f"{self._group}/{name}.yaml").keys() != {"name"}

    def names(self) -> list[str]:
        return sorted({name for name, _ in self.classes})

    def by_task(self, name: object) -> dict[str, type[T]]:
        found = {task: definition for (own, task), definition in self.classes.items() if own == name}
        if not found:
            known = ", ".join(self.names())
            raise UserError(f"There is no {self.kind} {name!r}; choose from {known}, or add plugins=<its file>.")
        return found

    def get(self, name: object) -> type[T]:
        return self.by_task(name)[_ANY_TASK]
