"""Finds the faults of a variant that no loss curve shows."""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import torch

from robust_attention.attention.checks import dependence, derivatives, execution
from robust_attention.attention.checks.probe import Fault, Probe
from robust_attention.attention.interface import Site
from robust_attention.attention.plan import AttentionPlan
from robust_attention.attention.registry import variant_class
from robust_attention.core.plugins import line_of
from robust_attention.errors import explain

_DEPTH = 12
_MANY_TOKENS = 150  # more than a usual block or window
_SCALES = (0.1, 1.0, 4.0)


class Finding(NamedTuple):
    check: str
    fault: str | None
    remarks: list[str]  # worth knowing, but no fault


class _Check(NamedTuple):
    # Raises `Fault`, and returns its remarks.
    run: Callable[[Probe], list[str] | None]
    everywhere: bool  # at every scale and in both modes, or once for each kind of layer


_CHECKS = {
    "runs": _Check(execution.runs, True),
    "future": _Check(dependence.future, True),
    "batch": _Check(dependence.batch, True),
    "padding": _Check(dependence.padding, True),
    "gradients": _Check(derivatives.gradients_are_right, True),
    "half precision": _Check(execution.half_precision, False),
    "compile": _Check(execution.compiles, False),
    "checkpointing": _Check(execution.checkpointing, False),
}


def check_variant(name: str, **options: Any) -> list[Finding]:
    """One finding for each check, on the CPU. `options` are the variant's `attention.*` options."""
    plan = AttentionPlan(_DEPTH, name, **{"layers": "all", **options})
    first = Probe(plan, Site(heads=2, head_dim=16, tokens=20, layer=plan.layers[0]))
    first.variant()  # A bad option is the user's mistake, not a finding.
    remarks = []
    try:
        first.output(first.inputs())
    except Exception:
        first, remarks = replace(first, dtype=torch.float32), ["It does not run in float64, so float32 was used."]
    findings = []
    for title, check in _CHECKS.items():
        findings.append(_apply(title, check, first))
        if title == "runs":
            if findings[0].fault:
                break
            findings[0].remarks.extend(remarks)
    return findings


def _situations(first: Probe, everywhere: bool) -> Iterator[Probe]:
    """The variant's first layer may lack the previous values, so the next one is tried too."""
    layers = first.plan.layers[:2]
    if not everywhere:
        yield from (first.at(layer=layers[-1], causal=causal) for causal in (False, True))
        return
    for layer, causal, training, scale in product(layers, (False, True), (True, False), _SCALES):
        yield replace(first.at(layer=layer, causal=causal), training=training, scale=scale)
    for causal in (False, True):
        yield first.at(layer=first.plan.layers[-1], causal=causal)
        yield first.at(layer=layers[-1], causal=causal, tokens=_MANY_TOKENS)
        yield replace(first.at(layer=layers[-1], causal=causal), dropout=0.2)


def _apply(title: str, check: _Check, first: Probe) -> Finding:
    remarks: dict[str, None] = {}
    for probe in _situations(first, check.everywhere):
        try:
            remarks |= dict.fromkeys(check.run(probe) or [])
        except Fault as fault:
            return Finding(title, f"{fault} ({probe})", list(remarks))
        except Exception as error:  # Whatever a stranger's code raises is the finding.
            return Finding(
                title, f"It raises {explain(error)}{_where(error, first.plan.name)} ({probe})", list(remarks)
            )
    return Finding(title, None, list(remarks))


def _where(error: Exception, name: str) -> str:
    try:
        file = Path(inspect.getfile(variant_class(name)))
    except (OSError, TypeError):
        return ""
    line = line_of(error, file)
    return f", at line {line} of {file.name}" if line else ""
