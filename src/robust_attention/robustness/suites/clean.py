"""Accuracy on the validation images as they are."""

from robust_attention.robustness.subject import Subject
from robust_attention.robustness.suites.base import Suite, register_suite
from robust_attention.robustness.trials import Trial


@register_suite("clean")
class Clean(Suite):
    def trials(self, subject: Subject) -> list[Trial]:
        return [self.validation_trial(subject, {}, [self.validation_cell(subject, "clean")])]
