"""Accuracy on the validation images as they are."""

from robust_attention.robustness.subject import Subject
from robust_attention.robustness.suites.base import register_suite
from robust_attention.robustness.suites.image_suite import ImageSuite
from robust_attention.robustness.trials import Trial


@register_suite("clean")
class Clean(ImageSuite):
    def trials(self, subject: Subject) -> list[Trial]:
        return [self.validation_trial(subject, {}, [self.validation_cell(subject, "clean")])]
