"""Whether a variant runs: at all, in half precision, compiled, and under activation checkpointing."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

from robust_attention.attention.checks.probe import (
    Fault,
    Inputs,
    Probe,
    as_leaves,
    call,
    gradients,
    objective,
    trainable,
)
from robust_attention.attention.interface import Attended
from robust_attention.errors import first_line
from robust_attention.seeding import seeded

# At DeiT's shape and these sizes, a float16 sum over one head's keys overflows.
_HALF_PRECISION_SITE = {"heads": 1, "tokens": 197, "head_dim": 64}
_HALF_PRECISION_SCALES = (0.01, 8.0)


def runs(probe: Probe) -> list[str]:
    inputs, variant = probe.inputs(), probe.variant()
    with seeded(), torch.no_grad():
        result = call(variant, inputs)
    if not isinstance(result, Attended) or result.output.shape != inputs["v"].shape:
        raise Fault("It must return a tensor of v's shape, [B, H, N, D], alone or in Attended, and may add a state")
    if not result.output.isfinite().all():
        raise Fault("Its output is not finite")
    if any(not torch.equal(inputs[name], original) for name, original in probe.inputs().items()):
        raise Fault("It changes its inputs in place, and the next layer needs the values")
    scalars = {**(result.statistics or {}), "auxiliary_loss": result.auxiliary_loss}
    for name, value in scalars.items():
        if value is not None and (not isinstance(value, Tensor) or value.numel() != 1):
            raise Fault(f"Its {name} must be a tensor with one element")
    ignores = (
        probe.training and not probe.dropout and torch.equal(probe.output(inputs, dropout=0.5), probe.output(inputs))
    )
    if ignores:
        return ["It ignores context.dropout, so model.attention_dropout does nothing in its layers."]
    return []


class _OverflowWatch(TorchDispatchMode):
    """An infinity that is divided by leaves a finite, wrong output, so each operation is watched."""

    def __torch_dispatch__(self, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        given_infinity = any(map(_has_infinity, tree_leaves([arguments, options])))
        result = function(*arguments, **options or {})
        halves = [one for one in tree_leaves(result) if isinstance(one, Tensor) and one.dtype == torch.float16]
        if not given_infinity and "empty" not in function.__name__ and any(one.isposinf().any() for one in halves):
            raise Fault(f"{function.__name__.partition('.')[0]} overflows in float16. Do that step in float32")
        return result


def _has_infinity(value: object) -> bool:
    return bool(value.isposinf().any()) if isinstance(value, Tensor) else value == math.inf


def half_precision(probe: Probe) -> None:
    """As in mixed precision: the inputs are narrow, and the parameters are not."""
    for dtype, scale in product((torch.float16, torch.bfloat16), _HALF_PRECISION_SCALES):
        large = replace(probe.at(**_HALF_PRECISION_SITE), scale=scale, dtype=torch.float32)
        variant, inputs = large.variant(), as_leaves({name: x[:1].to(dtype) for name, x in large.inputs().items()})
        try:
            with seeded(), torch.autocast("cpu", dtype), _OverflowWatch():
                result = call(variant, inputs)
        except Fault as fault:
            raise Fault(f"With {large.site.tokens} tokens of size {scale:g}, {fault}") from None
        # Gradients that are too large are loss scaling's business.
        found = gradients(objective(result) / 1024, inputs | trainable(variant))
        if not all(one is None or one.isfinite().all() for one in (result.output, *found.values())):
            raise Fault(f"With {large.site.tokens} tokens of size {scale:g}, its results are not finite in {dtype}")


def _two_passes(probe: Probe, wrap: Callable[[Any], Any]) -> Inputs:
    """Outputs, gradients and buffers. The second pass comes before the first one's backward pass."""
    variant = probe.variant()
    run, batches = wrap(variant), [as_leaves(probe.inputs(seed)) for seed in (0, 1)]
    with seeded():
        results = [call(run, batches[0], probe.padding()), call(run, batches[1])]
    found = gradients(objective(results[0]) + objective(results[1]), batches[0] | trainable(variant))
    return {
        **{f"the output of call {number}": one.output for number, one in enumerate(results, 1)},
        **{f"the gradient of {name}": gradient for name, gradient in found.items() if gradient is not None},
        **{f"the buffer {name}": buffer.double() for name, buffer in variant.named_buffers()},
    }


def _first_difference(probe: Probe, wrap: Callable[[Any], Any]) -> str | None:
    expected, found = _two_passes(probe, lambda variant: variant), _two_passes(probe, wrap)
    wrong = (name for name in expected if name not in found or probe.differ(found[name], expected[name], slack=100))
    return next(wrong, None)


def compiles(probe: Probe) -> None:
    """Traces both passes as the default backend does, without generating code."""
    torch.compiler.reset()
    try:
        wrong = _first_difference(probe, partial(torch.compile, fullgraph=True, backend="aot_eager", dynamic=False))
    except torch._dynamo.exc.TorchDynamoException as error:
        raise Fault(
            f"It does not compile as one graph: {first_line(error)}. Let no Python branch or number depend on a tensor"
        ) from None
    if wrong:
        raise Fault(f"Compiled, {wrong} differs")


def checkpointing(probe: Probe) -> None:
    if wrong := _first_difference(probe, lambda variant: partial(checkpoint, variant, use_reentrant=False)):
        raise Fault(
            f"Under activation checkpointing, {wrong} differs. The forward pass runs twice there, "
            "so it must keep nothing on the module"
        )
