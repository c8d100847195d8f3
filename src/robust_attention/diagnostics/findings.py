"""One line of `doctor`'s report."""

from typing import Any, NamedTuple

OK, SKIPPED, WARNING, FAILED = STATUSES = "ok", "skipped", "warning", "FAILED"


class Diagnosis(NamedTuple):
    name: str
    status: str  # a warning costs speed, and a failure stops a run
    detail: str  # what was found; after a warning or a failure, also the fix
    data: Any = None  # for the JSON file alone
    fatal: bool = False  # the GPU cannot be used for further checks

    def __str__(self) -> str:
        return f"{self.status:8}{self.name}: {self.detail}"
