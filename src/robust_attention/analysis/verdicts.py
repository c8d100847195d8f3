"""What a score says of the claim, once it is placed between chance and the planted case."""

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
    "explained": "share of φ(q) explained",
}
# Differences within each head and sample, which have narrower intervals than their two sides.
DIFFERENCES = (("planted", "gaussian"), ("learned", "gaussian"), ("learned", "shuffled"))
SMALLEST_GAP = 0.1

_UNTRAINED_PLACE = ("untrained", "untrained_gaussian", "planted")


def _excludes_zero(estimate: Mapping[str, Any]) -> bool:
    return estimate["margin"] is not None and abs(estimate["mean"]) > estimate["margin"]


def verdict(by_control: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    """`position` is 0 at the Gaussian values and 1 at the planted ones."""
    gap, lead, beyond_shuffling = (by_control[f"{one}_minus_{other}"] for one, other in DIFFERENCES)
    if gap["mean"] is None or lead["mean"] is None:
        return {"tells": False, "position": None, "text": "failed on every head"}
    if abs(gap["mean"]) < SMALLEST_GAP or (gap["margin"] is not None and not _excludes_zero(gap)):
        return {"tells": False, "position": None, "text": "cannot tell the planted case from chance"}
    position = lead["mean"] / gap["mean"]
    if lead["margin"] is None:
        text = "one sample gives no interval"
    elif not _excludes_zero(lead):
        text = "at chance, within its interval"
    elif position < 0:
        text = "further from the planted case than chance is"
    else:
        text = f"{position:.1%} of the way to the planted case"
        if not (_excludes_zero(beyond_shuffling) and beyond_shuffling["mean"] / gap["mean"] > 0):
            text += ", but no nearer than shuffled values"
        untrained, its_chance, planted = (by_control[one]["mean"] for one in _UNTRAINED_PLACE)
        if None not in (untrained, its_chance) and (untrained - its_chance) / (planted - its_chance) >= position:
            text += "; the untrained model gets further"
    return {"tells": True, "position": position, "text": text}
