"""Finds the faults of a variant that no loss curve shows."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import torch

from robust_attention.attention.checks import dependence, derivatives, execution
from robust_attention.attention.checks.probe import Fault, NotFinite, Probe
from robust_attention.attention.interface import Site
from robust_attention.attention.plan import AttentionPlan
from robust_attention.attention.registry import variant_class, variant_options
from robust_attention.errors import UserError, explain
from robust_attention.plugins.loading import line_of

_DEPTH = 12
_MANY_TOKENS = 150  # more than a usual block or window
_NOT_CHECKED = "Not checked"
# These compare outputs and gradients with padding, so one NaN there would fail them all.
_NEED_FINITE_NUMBERS = ("gradients", "compile", "checkpointing")
_SCALES = (0.1, 1.0, 4.0)


class Finding(NamedTuple):
    check: str
    fault: str | None
    remarks: list[str]  # worth knowing, but no fault

    @property
    def was_checked(self) -> bool:
        """False if an earlier fault would have made it fail too."""
        return not any(remark.startswith(_NOT_CHECKED) for remark in self.remarks)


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
    if any(key.partition(".")[0] == "others" for key in options.keys() - variant_options(variant_class(name))):
        raise UserError(
            "check takes one variant at a time; leave attention.others out, and check that one by its name."
        )
    plan = AttentionPlan(_DEPTH, name, **{"layers": "all", **options})
    first = Probe(plan, Site(heads=2, head_dim=16, tokens=20, layer=plan.layers[0])).at()
    first.variant()  # A bad option is the user's mistake, not a finding.
    remarks = []
    try:
        first.output(first.inputs())
    except Exception:
        first, remarks = replace(first, dtype=torch.float32), ["It does not run in float64, so float32 was used."]
    with suppress(Exception):  # The first check reports it.
        first = replace(first, has_state=first.returns_state())
    findings: list[Finding] = []
    blocked: dict[str, str] = {}  # each check that cannot say anything, and the one whose fault is the cause
    for title, check in _CHECKS.items():
        if title in blocked:
            findings.append(Finding(title, None, [f"{_NOT_CHECKED}, since it depends on '{blocked[title]}'."]))
            continue
        finding, is_not_finite = _apply(title, check, first)
        findings.append(finding)
        if title == "runs" and finding.fault:
            blocked = dict.fromkeys(_CHECKS, title)
        elif is_not_finite:
            blocked = dict.fromkeys(_NEED_FINITE_NUMBERS, title)
    if not findings[0].fault:
        findings[0].remarks.extend(remarks)
    return findings


def _situations(first: Probe, everywhere: bool) -> Iterator[Probe]:
    """The variant's first layer may lack the previous values, so the next one is tried too. A third reads its state."""
    layers = first.plan.layers[: 3 if first.has_state else 2]
    if not everywhere:
        yield from (first.at(layer=layers[-1], causal=causal) for causal in (False, True))
        return
    for layer, causal, training, scale in product(layers, (False, True), (True, False), _SCALES):
        yield replace(first.at(layer=layer, causal=causal), training=training, scale=scale)
    for causal in (False, True):
        yield first.at(layer=first.plan.layers[-1], causal=causal)
        yield first.at(layer=layers[-1], causal=causal, tokens=_MANY_TOKENS)
        yield replace(first.at(layer=layers[-1], causal=causal), dropout=0.2)


def _apply(title: str, check: _Check, first: Probe) -> tuple[Finding, bool]:
    """Also whether its fault is a number that is not finite."""
    remarks: dict[str, None] = {}
    for probe in _situations(first, check.everywhere):
        if probe.site.causal and (refusal := probe.refusal()):
            remarks |= {f"It refuses causal text: {refusal}": None} if title == "future" else {}
            continue
        try:
            remarks |= dict.fromkeys(check.run(probe) or [])
        except Fault as fault:
            return Finding(title, f"{fault} ({probe})", list(remarks)), isinstance(fault, NotFinite)
        except Exception as error:  # Whatever a plug-in's code raises is the finding.
            place = _where(error, first.plan.name)
            return Finding(title, f"It raises {explain(error)}{place} ({probe})", list(remarks)), False
    return Finding(title, None, list(remarks)), False


def _where(error: Exception, name: str) -> str:
    try:
        file = Path(inspect.getfile(variant_class(name)))
    except (OSError, TypeError):
        return ""
    line = line_of(error, file)
    return f", at line {line} of {file.name}" if line else ""
