"""The corruptions and severities that ImageNet-C and the generated corruptions choose from."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from typing import Annotated, Any

from annotated_types import Interval

from robust_attention.options import OneOrMore, as_list, require_choice
from robust_attention.robustness.suites.image_suite import ImageSuite
from robust_attention.runs.metrics import ALEXNET_ERRORS

STANDARD = tuple(ALEXNET_ERRORS)
EXTRA = ("speckle_noise", "gaussian_blur", "spatter", "saturate")
SEVERITIES = (1, 2, 3, 4, 5)
Severity = Annotated[int, Interval(ge=1, le=5)]

_GROUPS = {"standard": STANDARD, "extra": EXTRA, "all": STANDARD + EXTRA}


@dataclass(frozen=True, kw_only=True)
class GridSuite(ImageSuite):
    corruptions: OneOrMore[str]
    severities: OneOrMore[Severity]

    def __post_init__(self) -> None:
        super().__post_init__()
        self.grid()

    def grid(self) -> tuple[list[str], list[int]]:
        """The chosen corruptions and severities, in the usual order."""
        return self.choose(self.corruptions, self.severities)

    def choose(self, corruptions: Any, severities: Any) -> tuple[list[str], list[int]]:
        known = [*_GROUPS, *_GROUPS["all"]]
        named = [require_choice(self.key("corruptions"), name, known) for name in as_list(corruptions)]
        wanted = {name for entry in named for name in _GROUPS.get(entry, [entry])}
        return [name for name in _GROUPS["all"] if name in wanted], sorted(set(as_list(severities)))


def grid_protocol(corruptions: list[str], severities: list[int]) -> dict[str, Any]:
    group = next((name for name, members in _GROUPS.items() if tuple(corruptions) == members), None)
    return {"corruptions": group or corruptions, "severities": severities}


def absent_cells(present: Collection[tuple[str, int]], chosen: list[str]) -> list[str]:
    """What a published set lacks of the standard corruptions, and of the chosen extra ones."""
    by_levels = defaultdict(list)
    for name in (*STANDARD, *(name for name in chosen if name in EXTRA)):
        if levels := ", ".join(str(level) for level in SEVERITIES if (name, level) not in present):
            by_levels[levels].append(name)
    return [f"no severity {levels} of {', '.join(names)}" for levels, names in by_levels.items()]
