"""An analysis as rows of text, for the terminal and the page."""

from collections.abc import Mapping
from typing import Any

from robust_attention.analysis.verdicts import JUDGED

CONTROL_TITLES = {
    "learned": "learned",
    "gaussian": "Gaussian",
    "shuffled": "shuffled",
    "planted": "planted",
    "noisy": "planted + 1% noise",
    "untrained": "untrained",
    "untrained_gaussian": "its Gaussian",
}
LOSS_TERMS = {
    "log10_feature_norm": "log₁₀ ‖φ(q)‖²",
    "log10_output_norm": "log₁₀ ‖h‖²",
    "log10_reconstruction_norm": "log₁₀ hᵀ(VᵀEV)h",
    "log10_short": "log₁₀ |short loss|",
    "short_sign": "sign of the short loss",
    "log10_short_absolute": "log₁₀ short loss, each token's size",
    "log10_full": "log₁₀ full loss",
    "log10_full_own_output": "log₁₀ full loss of the layer's own output",
    "explained": "share of φ(q) explained",
}


def figure(mean: float | None, margin: float | None = None) -> str:
    if mean is None:
        return "failed"
    style = ".0e" if 0 < abs(mean) < 5e-4 else ".3f" if abs(mean) < 10 else ".1f"
    return format(mean, style) + ("" if margin is None else f" ± {margin:{style}}")


def _cells(by_control: Mapping[str, Any]) -> list[str]:
    found = (by_control.get(control) for control in CONTROL_TITLES)
    return ["–" if one is None else figure(one["mean"], one["margin"]) for one in found]


def score_rows(part: Mapping[str, Any]) -> list[list[str]]:
    """Of the whole model, or of one layer."""
    rows = [[title, *_cells(part["scores"][score]), part["verdicts"][score]["text"]] for score, title in JUDGED.items()]
    return [["score", *CONTROL_TITLES.values(), "the learned values"], *rows]


def loss_rows(part: Mapping[str, Any]) -> list[list[str]]:
    rows = [[title, *_cells(part["scores"][score])] for score, title in LOSS_TERMS.items()]
    return [["term", *CONTROL_TITLES.values()], *rows]


def failure_rows(analysis: Mapping[str, Any]) -> list[list[str]]:
    """Every head that failed, with the most samples that it lost on any score."""
    rows = [["layer", "head", "trained", "untrained"]]
    for layer in analysis["layers"]:
        for head in range(layer["heads"]):
            scores = layer["by_head"].values()
            counts = [max(score[model]["failed"][head] for score in scores) for model in ("learned", "untrained")]
            if any(counts):
                rows.append(
                    [str(layer["number"]), str(head), *(f"{count} of {analysis['samples']}" for count in counts)]
                )
    return rows


def failure_note(analysis: Mapping[str, Any]) -> str:
    heads, failing = sum(layer["heads"] for layer in analysis["layers"]), len(failure_rows(analysis)) - 1
    if not failing:
        return f"None of the {heads} heads failed numerically."
    lost = max(one["failed"] for score in analysis["scores"].values() for one in score.values())
    return (
        f"{failing} of {heads} heads failed numerically on some sample, so a mean lacks up to {lost:,} of its "
        f"{analysis['heads_scored']:,} figures. Mostly, float64 does not resolve all of such a head's D eigenvectors."
    )
