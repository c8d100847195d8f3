"""A suite in one file: the validation images with some of their colour taken away.

python eval.py plugins=examples/faded.py checkpoint=<run> suite=faded suites.faded.share=0.5
"""

from dataclasses import dataclass

from torch import Tensor

from robust_attention import register_suite
from robust_attention.robustness.subject import Subject
from robust_attention.robustness.suites import ImageSuite
from robust_attention.robustness.trials import Trial


@register_suite("faded")
@dataclass(frozen=True, kw_only=True)
class Faded(ImageSuite):
    share: float = 1.0

    def fade(self, pixels: Tensor, index: int) -> Tensor:
        """uint8 [3, H, W]. Seed any random draw from `index`, so that every model sees the same images."""
        colours = pixels.float()
        return colours.lerp(colours.mean(0), float(self.share)).round().byte()

    def trials(self, subject: Subject) -> list[Trial]:
        return [self.validation_trial(subject, {}, [self.validation_cell(subject, "faded", distort=self.fade)])]
