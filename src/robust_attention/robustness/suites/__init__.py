"""The benchmarks. A suite is one small class here, and its options in `conf/suites/<name>.yaml`."""

from robust_attention.robustness.suites import (  # noqa: F401  (importing one registers its suites)
    adversarial,
    cascade,
    cifar_c,
    corruptions,
    imagenet_c,
    patch_corruption,
    patch_fool,
    perplexity,
    published,
    segmentation,
    sentences,
)
from robust_attention.robustness.suites.base import (
    Suite,
    register_suite,
    require_suite,
    suite_class,
    suite_names,
    trials_of,
)
from robust_attention.robustness.suites.dataset_suite import DatasetSuite
from robust_attention.robustness.suites.image_suite import ImageSuite
from robust_attention.robustness.suites.perplexity import TextSuite
from robust_attention.robustness.suites.segmentation import SceneSuite

__all__ = [
    "DatasetSuite",
    "ImageSuite",
    "SceneSuite",
    "Suite",
    "TextSuite",
    "register_suite",
    "require_suite",
    "suite_class",
    "suite_names",
    "trials_of",
]
