"""The common corruptions, generated on the validation images by the `imagecorruptions` library."""

from dataclasses import dataclass
from importlib.metadata import version

import numpy as np
import torch
from torch import Tensor

from robust_attention.errors import UserError
from robust_attention.hashing import derive_seed
from robust_attention.robustness.subject import Subject
from robust_attention.robustness.suites.base import register_suite
from robust_attention.robustness.suites.grid import GridSuite, grid_protocol
from robust_attention.robustness.trials import Trial

_LIBRARY = "imagecorruptions-imaug"
_SMALLEST_SIZE = 32
# These two ignore NumPy's global generator, and most others refuse a seed.
_TAKE_A_SEED = ("impulse_noise", "glass_blur")


@dataclass(frozen=True)
class Corrupt:
    name: str
    severity: int
    seed: int

    def __call__(self, pixels: Tensor, index: int) -> Tensor:
        from imagecorruptions import corrupt

        seed = derive_seed("corruption", self.seed, self.name, self.severity, index)
        np.random.seed(seed)
        options = {"seed": seed} if self.name in _TAKE_A_SEED else {}
        _, height, width = pixels.shape
        # The library refuses a smaller image, and a set of scenes may hold one.
        margins = [(0, max(_SMALLEST_SIZE - side, 0)) for side in (height, width)]
        image = np.ascontiguousarray(np.pad(pixels.permute(1, 2, 0).numpy(), [*margins, (0, 0)], "symmetric"))
        try:
            with np.errstate(invalid="raise" if self.name == "spatter" else None):
                corrupted = corrupt(image, self.severity, self.name, **options)
            return torch.tensor(corrupted[:height, :width]).permute(2, 0, 1)
        except FloatingPointError:
            # No drop fell on a small image. The library would divide 0 by 0, and return it black.
            return pixels


@register_suite("corruptions")
class Corruptions(GridSuite):
    def require_size(self, subject: Subject) -> None:
        if subject.image_size < _SMALLEST_SIZE:
            raise UserError(
                f"The corruptions need images of {_SMALLEST_SIZE} px or more, and the model takes "
                f"{subject.image_size}; use suite=patch_corruption, or a larger model.image_size."
            )

    def trials(self, subject: Subject) -> list[Trial]:
        self.require_size(subject)
        corruptions, severities = self.grid()
        # A blur of so many pixels is stronger on a smaller image.
        made = {
            "generated_by": f"{_LIBRARY} {version(_LIBRARY)}",
            "seed": self.seed,
            "image_size": subject.image_size,
        }
        cells = [
            self.validation_cell(
                subject,
                f"{name}/{level}",
                options=made | {"corruption": name, "severity": level},
                distort=Corrupt(name, level, self.seed),
            )
            for name in corruptions
            for level in severities
        ]
        cells.append(self.validation_cell(subject, "clean", reference=True))
        note = "These corruptions are generated, so the scores are not comparable with those on published files."
        return [self.validation_trial(subject, grid_protocol(corruptions, severities) | made, cells, [note])]
