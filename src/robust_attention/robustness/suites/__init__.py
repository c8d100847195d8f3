"""The benchmarks. A suite is one small class here, and its options in `conf/suites/<name>.yaml`."""

from robust_attention.robustness.suites import (  # noqa: F401  (they register themselves)
    adversarial,
    clean,
    corruptions,
    imagenet_c,
    imagenet_o,
    natural_shifts,
    patch_corruption,
    perplexity,
    segmentation,
)
from robust_attention.robustness.suites.base import Suite, require_suite, suite_class, suite_names

__all__ = ["Suite", "require_suite", "suite_class", "suite_names"]
