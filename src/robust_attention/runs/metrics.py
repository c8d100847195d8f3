"""Each metric's title and direction, and the formulas of those that need more than a count.

To add a metric, return it from an outcome's or a trial's `metrics`, and declare it with `register_metric`.
"""

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from statistics import fmean
from typing import Any

import numpy as np

from robust_attention.options import require

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Metric:
    title: str
    lower_is_better: bool | None  # None if nobody has declared it; it then has no winner
    headline: bool = True  # whether `report` tabulates it without `--metrics`
    usual_split: str = "validation"  # a score's title names any other
    shown_with: Sequence[str] = ()  # the keys of its protocol without which it cannot be compared
    in_percent: bool = False  # whether it is known to lie between 0 and 100


_BUILT_IN = {
    "top1": Metric("top-1", False),
    "top5": Metric("top-5", False, headline=False),
    "ece": Metric("ECE", True, headline=False),
    "mce": Metric("mCE", True),
    "relative_mce": Metric("relative mCE", True),
    "aupr": Metric("AUPR", False),
    "auroc": Metric("AUROC", False),
    "fpr95": Metric("FPR at 95%", True, headline=False),
    "miou": Metric("mIoU", False),
    "mean_accuracy": Metric("mean accuracy", False, headline=False),
    "pixel_accuracy": Metric("pixel accuracy", False),
    "perplexity": Metric("perplexity", True, usual_split="test", shown_with=("context", "stride", "vocabulary_size")),
    "word_perplexity": Metric("perplexity per word", True),
    "success_rate": Metric("attack's success rate", True),
    "queries": Metric("queries", False, headline=False),
    "clean_top1": Metric("clean top-1", False, headline=False),
    "validation_perplexity": Metric("validation perplexity", True),
    "clean_perplexity": Metric("clean perplexity", True, headline=False),
}
_PERCENT = ("top1", "top5", "ece", "aupr", "auroc", "fpr95", "miou", "mean_accuracy", "pixel_accuracy")
_BUILT_IN |= {name: replace(_BUILT_IN[name], in_percent=True) for name in (*_PERCENT, "success_rate", "clean_top1")}
_registered: dict[str, Metric] = {}


def register_metric(name: str, *, title: str | None = None, lower_is_better: bool, headline: bool = True) -> None:
    """Declares a metric of a plug-in's suite. Its records keep the declaration, so `report` needs no plug-in.

    Args:
        name: its key in an outcome's `metrics`.
        title: for tables and plots; by default the name.
        lower_is_better: decides which row wins.
        headline: whether `report` tabulates it without `--metrics`.
    """
    require(f"lower_is_better of the metric '{name}'", lower_is_better, bool)
    if name in _BUILT_IN and _BUILT_IN[name].lower_is_better != lower_is_better:
        log.warning("'%s' is your own metric here, with the opposite direction of the built-in one.", name)
    _registered[name] = Metric(str(title or name), lower_is_better, require("headline", headline, bool))


def declarations(names: Iterable[str]) -> dict[str, dict[str, Any]]:
    """What a record stores of those metrics that plug-ins have declared."""
    return {
        name: {key: value for key, value in asdict(_registered[name]).items() if key != "in_percent"}
        for name in names
        if name in _registered
    }


def metric_of(record: Mapping[str, Any], name: str) -> Metric:
    if declared := record.get("declared_metrics", {}).get(name):
        return Metric(declared["title"], declared["lower_is_better"], declared["headline"])
    return _BUILT_IN.get(name) or Metric(name, None, headline=False)


# Corruption errors are those of Hendrycks and Dietterich, arXiv:1903.12261, in percent.
# AlexNet's top-1 errors, averaged over the five severities, as quoted in google-research/augmix.
ALEXNET_ERRORS = {
    "gaussian_noise": 88.6428,
    "shot_noise": 89.4468,
    "impulse_noise": 92.2640,
    "defocus_blur": 81.9880,
    "glass_blur": 82.6268,
    "motion_blur": 78.5948,
    "zoom_blur": 79.8360,
    "snow": 86.6816,
    "frost": 82.6572,
    "fog": 81.9324,
    "brightness": 56.4592,
    "contrast": 85.3204,
    "elastic_transform": 64.6056,
    "pixelate": 71.7840,
    "jpeg_compression": 60.6500,
}
ALEXNET_CLEAN_ERROR = 43.48


def mean_corruption_error(errors: Mapping[str, float]) -> float:
    """`errors` holds each of the 15 corruptions' top-1 error, averaged over all five severities."""
    return 100 * fmean(errors[name] / alexnet for name, alexnet in ALEXNET_ERRORS.items())


def relative_corruption_error(errors: Mapping[str, float], clean_error: float) -> float:
    return 100 * fmean(
        (errors[name] - clean_error) / (alexnet - ALEXNET_CLEAN_ERROR) for name, alexnet in ALEXNET_ERRORS.items()
    )


def detection_metrics(outlier_scores: Sequence[float], inlier_scores: Sequence[float]) -> dict[str, float]:
    """Outliers are the positives, and should score higher. `fpr95` is the false alarms at 95% recall."""
    from sklearn.metrics import average_precision_score, roc_auc_score, roc_curve

    scores = np.concatenate([outlier_scores, inlier_scores])
    is_outlier = np.arange(len(scores)) < len(outlier_scores)
    false_alarms, recall, _ = roc_curve(is_outlier, scores, drop_intermediate=False)
    return {
        "aupr": 100 * float(average_precision_score(is_outlier, scores)),
        "auroc": 100 * float(roc_auc_score(is_outlier, scores)),
        "fpr95": 100 * float(false_alarms[np.argmax(recall >= 0.95)]),
    }
