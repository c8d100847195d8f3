"""Corruption errors (Hendrycks and Dietterich, arXiv:1903.12261) and outlier detection. All in percent."""

from collections.abc import Mapping, Sequence
from statistics import fmean

import numpy as np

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
