"""Short names for scores, and their tables in a terminal."""

from collections.abc import Sequence
from typing import Any

from robust_attention.core.printing import aligned
from robust_attention.robustness.attacks.budgets import spell_budget

METRIC_NAMES = {
    "top1": "top-1",
    "top5": "top-5",
    "mce": "mCE",
    "relative_mce": "relative mCE",
    "aupr": "AUPR",
    "auroc": "AUROC",
    "fpr95": "FPR at 95%",
    "miou": "mIoU",
    "mean_accuracy": "mean accuracy",
    "pixel_accuracy": "pixel accuracy",
    "validation_perplexity": "validation perplexity",
    "clean_perplexity": "clean perplexity",
}
LOWER_IS_BETTER = ("mce", "relative_mce", "fpr95", "perplexity", "validation_perplexity", "clean_perplexity")
_BESIDE_PERPLEXITY = ("context", "stride", "vocabulary_size")


def score_title(suite: str, protocol: dict[str, Any], with_budget: bool = True) -> str:
    """The suite, and the parts of its protocol that a reader must never miss."""
    words = [suite]
    if with_budget and "eps" in protocol:
        words.append(spell_budget(protocol["eps"]))
    if with_budget and "radius" in protocol:
        words.append(f"{protocol['threat']['norm']} {protocol['radius']:g}")
    if "rate" in protocol:
        words.append(f"{100 * protocol['rate']:g}%")
    usual_split = "test" if "context" in protocol else "validation"
    remarks = [
        *(["generated"] if "generated_by" in protocol else []),
        *(["normalised space"] if protocol.get("space") == "normalised" else []),
        *(["transferred"] if "source" in protocol else []),
        *([protocol["split"]] if protocol.get("split", usual_split) != usual_split else []),
        *([protocol["preset"]] if protocol.get("preset", "full") != "full" else []),
        *(["multi-scale"] if len(protocol.get("scales", ())) > 1 else []),
        *(["variant's code edited"] if "edited_variant" in protocol else []),
        *(["flip"] if protocol.get("flip") else []),
        *(
            f"{key.removesuffix('_size')} {protocol[key]}"
            for key in _BESIDE_PERPLEXITY
            if key in protocol and "context" in protocol
        ),
        *protocol.get("attacks", []),
    ]
    return " ".join(words) + (f" ({', '.join(remarks)})" if remarks else "")


def score_table(records: Sequence[dict[str, Any]]) -> str:
    """An evaluation's scores, with what is missing from each, its notes and its warnings."""
    rows = [["suite", "samples", "scores"]]
    remarks: dict[str, None] = {}
    for record in records:
        title = score_title(record["suite"], record["protocol"])
        scores = "  ".join(f"{METRIC_NAMES.get(name, name)} {value:.2f}" for name, value in record["metrics"].items())
        rows.append([title + " (partial)" * record["partial"], f"{record['samples']:,}", scores])
        remarks |= {f"{record['suite']} is partial: {text}.": None for text in record["missing"]}
        remarks |= dict.fromkeys(record["notes"])
        remarks |= {f"WARNING, {title}: {text}": None for text in record["warnings"]}
    return "\n".join([aligned(rows), *remarks])
