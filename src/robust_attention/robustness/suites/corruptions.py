"""The common corruptions, generated on the validation images."""

from dataclasses import dataclass
from functools import cache
from importlib.metadata import version
from typing import Literal

from robust_attention.errors import UserError
from robust_attention.hardware import require_opencv
from robust_attention.robustness.cells.images import ImageCell
from robust_attention.robustness.corruptions.definitions import LIBRARY
from robust_attention.robustness.corruptions.generators import SMALLEST_SIZE, Corrupt, CorruptBatch, runs_in_torch
from robust_attention.robustness.subject import Subject
from robust_attention.robustness.suites.base import register_suite
from robust_attention.robustness.suites.grid import GridSuite, grid_protocol
from robust_attention.robustness.trials import Trial

# Raise the number when a definition or its draws change, so that no stored score is reused.
_TORCH_GENERATOR = "torch generator 1"


@register_suite("corruptions")
@dataclass(frozen=True, kw_only=True)
class Corruptions(GridSuite):
    generator: Literal["library", "torch"] = "library"

    def require_size(self, subject: Subject) -> None:
        if subject.image_size < SMALLEST_SIZE:
            raise UserError(
                f"The corruptions need images of {SMALLEST_SIZE} px or more, and the model takes "
                f"{subject.image_size}; use suite=patch_corruption, or a larger model.image_size."
            )

    def trials(self, subject: Subject) -> list[Trial]:
        self.require_size(subject)
        require_opencv("suite=corruptions")
        corruptions, severities = self.grid()
        cells = [self._cell(subject, name, level) for name in corruptions for level in severities]
        cells.append(self.validation_cell(subject, "clean", reference=True))
        protocol = grid_protocol(corruptions, severities) | self._made(subject, _library())
        if self.generator == "torch":
            protocol["generated_by"] = f"{_TORCH_GENERATOR}, with {_library()}"
        note = "These corruptions are generated, so the scores are not comparable with those on published files."
        return [self.validation_trial(subject, protocol, cells, [note])]

    def _made(self, subject: Subject, generator: str) -> dict[str, str | int]:
        # A blur of so many pixels is stronger on a smaller image.
        return {"generated_by": generator, "seed": self.seed, "image_size": subject.image_size}

    def _cell(self, subject: Subject, name: str, level: int) -> ImageCell:
        title, which = f"{name}/{level}", {"corruption": name, "severity": level}
        if self.generator == "torch" and runs_in_torch(name, level):
            options = self._made(subject, _TORCH_GENERATOR) | which
            return self.validation_cell(
                subject, title, options=options, distort_batch=CorruptBatch(name, level, self.seed)
            )
        options = self._made(subject, _library()) | which
        return self.validation_cell(subject, title, options=options, distort=Corrupt(name, level, self.seed))


@cache
def _library() -> str:
    return f"{LIBRARY} {version(LIBRARY)}"
