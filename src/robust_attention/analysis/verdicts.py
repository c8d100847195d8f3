"""What a score says of the claim, once it is placed between chance and the planted case."""

import math
from collections.abc import Mapping
from typing import Any

# The scores that the claim predicts, with their titles. All run from about 0 to about 1.
JUDGED = {
    "direct_cosine": "direct cosine",
    "direct_cosine_max": "direct cosine, largest",
    "optimal_cosine": "optimal cosine",
    "optimal_cosine_max": "optimal cosine, largest",
    "linear_cka": "linear CKA",
    "kernel_cka": "kernel CKA",
    "column_match": "column match",
    "subspace_overlap": "subspace overlap",
    "gamma_absolute": "γ test, absolute",
    "gamma_relative": "γ test, relative",
    "eigenvector_residual": "eigenvector residual",
}
SMALLEST_GAP = 0.1

_LOWER_IF_PLANTED = ("gamma_absolute", "gamma_relative", "eigenvector_residual")
_BLIND_TO_ORDER = ("optimal_cosine", "optimal_cosine_max")


def differences(by_control: Mapping[str, Any]) -> dict[str, Any]:
    """Taken within each head and sample, so that they get intervals of their own."""
    lead = by_control["learned"] - by_control["gaussian"]
    return {
        "planted_minus_gaussian": by_control["planted"] - by_control["gaussian"],
        "learned_minus_gaussian": lead,
        "learned_minus_shuffled": by_control["learned"] - by_control["shuffled"],
        "lead_over_untrained": lead - (by_control["untrained"] - by_control["untrained_gaussian"]),
    }


def verdict(score: str, by_control: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    """`position` is 0 at the Gaussian values and 1 at the planted ones."""
    sign = -1 if score in _LOWER_IF_PLANTED else 1

    def clearly_ahead(name: str) -> bool:
        mean, margin = by_control[name]["mean"], by_control[name]["margin"]
        return margin is not None and sign * mean > margin

    gap, lead = by_control["planted_minus_gaussian"], by_control["learned_minus_gaussian"]
    if gap["mean"] is None:
        return {"tells": False, "position": None, "text": "failed on every head"}
    if sign * gap["mean"] < SMALLEST_GAP:
        return {"tells": False, "position": None, "text": "cannot tell the planted case from chance"}
    position = lead["mean"] / gap["mean"]
    margin = math.inf if lead["margin"] is None else abs(lead["margin"] / gap["mean"])
    if not clearly_ahead("planted_minus_gaussian") or margin > max(abs(position), SMALLEST_GAP):
        text = "too few samples to say"
    elif abs(position) <= margin:
        text = "at chance"
    elif position < 0:
        text = "further from the planted case than chance is"
    else:
        text = f"{position:.1%} ± {margin:.1%} of the way to the planted case"
        baselines = {"learned_minus_shuffled": "shuffled values"} if score not in _BLIND_TO_ORDER else {}
        baselines["lead_over_untrained"] = "the untrained model"
        if matched := [title for name, title in baselines.items() if not clearly_ahead(name)]:
            text += f", but no further than {' or '.join(matched)}"
    return {"tells": True, "position": position, "text": text}
