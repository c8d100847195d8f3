"""The project's speed targets, as ratios within one comparison."""

import fnmatch
from collections.abc import Iterator
from typing import Any, NamedTuple

from robust_attention.diagnostics import attacks, cpu_time
from robust_attention.diagnostics.commands import EVAL, LIGHTNING, ON_DEVICE, PLAIN_LOOP, TIMM_FASTEST
from robust_attention.diagnostics.operators import COMPILED_LOOP, KERNEL, ONE_CALL, PUBLISHED, REFERENCE
from robust_attention.diagnostics.published import ITERATIONS
from robust_attention.diagnostics.steps import ATTACK_STEPS, PLAIN, PUBLISHED_STYLE, RANDOM_METRIC, TIMM


class _SpeedTarget(NamedTuple):
    comparison: str  # its key, or a pattern of keys
    ours: str  # the best of the rows whose names start so
    baseline: str
    least: float  # of the baseline's figure over ours
    device: str = "cuda"
    figure: str = "median"


_JPEGS = "train.py: JPEGs"
_TARGETS = (
    _SpeedTarget("step/images", "rpc", PUBLISHED_STYLE, 6),
    _SpeedTarget("step/images", "rpc", TIMM, 1),
    _SpeedTarget("step/images", "rpc", "symmetric", 1 / 1.05),
    *(
        _SpeedTarget("step/images", variant, "softmax", 1 / 1.15, "cpu")
        # Each is on one fused product.
        for variant in ("elliptical", RANDOM_METRIC, "neutreno", "pid", "quest", "gate", "sink", "qk_norm")
    ),
    *(
        _SpeedTarget("adversarial", f"adversarial.steps={count}", PLAIN, 1 / (count + 1.3), "cpu")
        for count in ATTACK_STEPS
    ),
    _SpeedTarget("train", LIGHTNING, ON_DEVICE, 1 / 1.05),
    _SpeedTarget("train", _JPEGS, PUBLISHED_STYLE, 5),
    _SpeedTarget("train", _JPEGS, TIMM_FASTEST, 1),
    _SpeedTarget("train", "train.py: prepared", ON_DEVICE, 0.7),
    _SpeedTarget("eval", EVAL, PLAIN_LOOP, 2),
    *(
        target
        for task, lead, share in (("images", 1.5, 0.9), ("scenes", 1.25, 1), ("text", 1.25, 1))
        for target in (
            _SpeedTarget(f"operator/{task}/both", KERNEL, COMPILED_LOOP, lead),
            _SpeedTarget(f"operator/{task}/both", KERNEL, COMPILED_LOOP, 1, figure="peak_mib"),
            _SpeedTarget(f"operator/{task}/both", KERNEL, ONE_CALL, 1 / (share * ITERATIONS)),
        )
    ),
    _SpeedTarget("operator/images/both", KERNEL, PUBLISHED, 14),
    _SpeedTarget("operator/images/both", KERNEL, PUBLISHED, 4, figure="peak_mib"),
    _SpeedTarget("operator/scenes/both", KERNEL, PUBLISHED, 13),
    _SpeedTarget("operator/scenes/both", REFERENCE, PUBLISHED, 1, "cpu"),
    _SpeedTarget("operator/scenes/both", REFERENCE, PUBLISHED, 2, "cpu", "peak_mib"),
    _SpeedTarget("cpu/loading", cpu_time.FAST, cpu_time.TIMM, 3, "cpu"),
    _SpeedTarget("cpu/loading", cpu_time.FAST, cpu_time.DALI, 1, "cpu"),
    _SpeedTarget("cpu/loading", cpu_time.FAST_PREPARED, cpu_time.TIMM, 4, "cpu"),
    *(_SpeedTarget(f"cpu/sweep/{size}", cpu_time.SIX, cpu_time.ONE, 1 / 1.5, "cpu") for size in (64, 224)),
    *(
        _SpeedTarget(f"cpu/corruptions/{key}", cpu_time.TORCH, cpu_time.LIBRARY, 4, "cpu")
        for key in ("crops", "scenes")
    ),
    *(
        _SpeedTarget(f"cpu/rpc/{tokens}", cpu_time.AUTO, PUBLISHED, least, "cpu", figure)
        for tokens, time, memory in ((65, 1.25, 1), (197, 1.25, 1), (1025, 1, 5))
        for figure, least in (("median", time), ("peak_mib", memory))
    ),
    *(
        _SpeedTarget(f"cpu/{key}/{tokens}", cpu_time.AUTO, baseline, least, "cpu")
        for key, baseline, least in (
            ("rpc", COMPILED_LOOP, 1.5),
            ("rpc-bfloat16", PUBLISHED, 2),
            ("rpc-bfloat16", COMPILED_LOOP, 1.5),
        )
        for tokens in (65, 197)
    ),
    _SpeedTarget("cpu/step", "rpc, bf16-mixed", f"{TIMM}, 32-true", 2.5, "cpu"),
    _SpeedTarget("cpu/step", "rpc, bf16-mixed", f"{TIMM}, bf16-mixed", 1, "cpu"),
    _SpeedTarget("pgd/*", attacks.PGD, attacks.FOOLBOX, 5),
    _SpeedTarget("cascade/*", attacks.CASCADE, attacks.AUTOATTACK, 100),
)


def ratios(results: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Those whose two sides were measured. `met` is None on another device or size than the target's."""
    comparisons = {one["key"]: [row for row in one["rows"] if row["seconds"]] for one in results["comparisons"]}
    for target in (
        one._replace(comparison=key) for one in _TARGETS for key in fnmatch.filter(comparisons, one.comparison)
    ):
        rows = comparisons[target.comparison]
        ours = [row for row in rows if row["name"].startswith(target.ours)]
        for baseline in (row for row in rows if ours and row["name"] == target.baseline):
            best = min(ours, key=lambda row: row[target.figure])
            ratio = baseline[target.figure] / best[target.figure]
            counts = (results["device"], results["size"]) == (
                target.device,
                "small" if target.device == "cpu" else "full",
            )
            if target.comparison.startswith(("cpu/", "pgd/", "cascade/")):  # These run alike on any machine.
                counts = results["size"] != "smoke"
            stored = target._asdict()
            stored["rival"] = stored.pop("baseline")  # its name in the JSON file
            yield stored | {
                "ours": best["name"],
                "ratio": ratio,
                "met": ratio >= target.least if counts else None,
            }
