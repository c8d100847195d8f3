"""Short names for scores, and their tables in a terminal."""

from collections.abc import Mapping, Sequence
from typing import Any

from robust_attention.printing import aligned
from robust_attention.runs.metrics import metric_of


def spell_budget(budget: float) -> str:
    levels = round(budget * 255, 9)
    return f"{levels:g}/255" if (levels * 4).is_integer() else f"{budget:g}"


def spell_threat(protocol: Mapping[str, Any]) -> str:
    """An attack's budget in any norm, or nothing for a protocol that has none."""
    if "eps" in protocol:
        return spell_budget(protocol["eps"])
    if "radius" in protocol:
        return f"{protocol['threat']['norm']} {protocol['radius']:g}"
    if "patches" in protocol and "threat" in protocol:
        return "1 patch" if protocol["patches"] == 1 else f"{protocol['patches']} patches"
    return ""


def score_title(score: Mapping[str, Any], with_budget: bool = True) -> str:
    """The suite, and the parts of its protocol that a reader must never miss.

    Args:
        score: a record, or just its `suite`, `protocol` and `main_metric`.
    """
    protocol, metric = score["protocol"], metric_of(score, score["main_metric"])
    parts = [score["suite"]]
    if with_budget and (budget := spell_threat(protocol)):
        parts.append(budget)
    if "rate" in protocol:
        parts.append(f"{100 * protocol['rate']:g}%")
    split, preset = protocol.get("split", metric.usual_split), protocol.get("preset", "full")
    possible = {
        "generated": "generated_by" in protocol,
        "normalised space": protocol.get("space") == "normalised",
        "random patches": score["suite"] == "patch_fool" and protocol.get("ranking") == "random",
        "transferred": "source" in protocol,
        split: split != metric.usual_split,
        preset: preset != "full",
        str(protocol.get("part")): score["suite"] == "advglue" and "part" in protocol,
        "multi-scale": len(protocol.get("scales", ())) > 1,
        "code edited": "edited_variant" in protocol,
        "flip": protocol.get("flip"),
    }
    remarks = [remark for remark, applies in possible.items() if applies]
    remarks += [f"{key.removesuffix('_size')} {protocol[key]}" for key in metric.shown_with if key in protocol]
    remarks += protocol.get("attacks", [])
    if remarks:
        parts.append(f"({', '.join(remarks)})")
    return " ".join(parts)


def score_table(records: Sequence[Mapping[str, Any]]) -> str:
    """An evaluation's scores, with what is missing from each, its notes and its warnings."""
    rows = [["suite", "samples", "scores"]]
    remarks: dict[str, None] = {}
    for record in records:
        title = score_title(record)
        scores = "  ".join(f"{metric_of(record, name).title} {value:.2f}" for name, value in record["metrics"].items())
        rows.append([f"{title} (partial)" if record["partial"] else title, f"{record['samples']:,}", scores])
        remarks |= {f"{record['suite']} is partial: {text}.": None for text in record["missing"]}
        remarks |= dict.fromkeys(record["notes"])
        remarks |= {f"WARNING, {title}: {text}": None for text in record["warnings"]}
    return "\n".join([aligned(rows), *remarks])
