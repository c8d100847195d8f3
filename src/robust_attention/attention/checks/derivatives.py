"""Autograd's gradients against finite differences."""

import copy
from collections.abc import Callable

import torch
from torch import Tensor

from robust_attention.attention.checks.probe import (
    Chain,
    Fault,
    NotFinite,
    Probe,
    as_leaves,
    call,
    gradients,
    objective,
    trainable,
)
from robust_attention.seeding import seeded

# A small step drowns in a float32 softmax, and a large one crosses kinks. Agreement at any one is enough.
_STEPS = (1e-6, 1e-8, 1e-4, 1e-3, 1e-2, 1e-1, 1.0)
_DIRECTIONS = 2
_TOLERANCE = 3e-3
_RARELY_USED = ("previous_values", "first_values", "layer_input")


def gradients_are_right(probe: Probe) -> list[str]:
    variant, inputs, mask = probe.variant(), as_leaves(probe.inputs()), probe.padding()
    leaves, buffers = inputs | trainable(variant), copy.deepcopy(dict(variant.named_buffers()))

    def loss() -> Tensor:
        for name, buffer in variant.named_buffers():
            buffer.data = buffers.get(name, buffer).clone()
        with seeded():
            return objective(call(variant, {name: leaf.clone() for name, leaf in inputs.items()}, mask))

    found, remarks = gradients(loss(), leaves), []
    # All inputs are of one size, so a gradient far below the others' is rounding noise.
    floor = 1e-4 * max((one.norm().item() for one in found.values() if one is not None), default=0)
    for name, gradient in found.items():
        if gradient is not None and not gradient.isfinite().all():
            raise NotFinite(f"The gradient of {name} is not finite. Give both branches of a torch.where safe arguments")
        if gradient is None and name not in inputs:
            raise Fault(f"No gradient reaches {name}, which stops training on several devices. Use it, or remove it")
        if gradient is None and name in _RARELY_USED and _ignores(loss, leaves[name]):
            continue
        size = probe.scale if name in inputs else 1.0
        if _agrees(loss, leaves[name], gradient, size, floor):
            if gradient is None and name == "q" and variant.uses_queries:
                raise Fault("It does not use q, whose projection would never learn. Set uses_queries = False")
        elif name in variant.detached_inputs:
            remarks.append(f"The gradient of {name} is cut, as it declares; gradient attacks miss that path.")
        elif isinstance(variant, Chain) and "state" in variant.detached_inputs:
            remarks.append("The gradient through its state is cut, as it declares; gradient attacks miss that path.")
        else:
            cut = f"'{name}', or 'state'," if isinstance(variant, Chain) else f"'{name}'"
            advice = f". If it is detached on purpose, add {cut} to detached_inputs" if name in inputs else ""
            raise Fault(f"The gradient of {name} is {'missing' if gradient is None else 'wrong'}{advice}")

    tied = as_leaves(probe.inputs())
    with seeded():
        found = gradients(objective(call(variant, tied | {"q": tied["k"]})), tied | trainable(variant))
    if not all(gradient is None or gradient.isfinite().all() for gradient in found.values()):
        raise Fault("Gradients are not finite where q equals k, as it does with attention.share_qk=true")
    return remarks


@torch.no_grad()
def _ignores(loss: Callable[[], Tensor], leaf: Tensor) -> bool:
    """Takes two calls, where `_agrees` takes at least four."""
    start, before = leaf.clone(), loss()
    leaf.add_(start.flip(0))
    after = loss()
    leaf.copy_(start)
    return torch.equal(before, after)


@torch.no_grad()
def _agrees(loss: Callable[[], Tensor], leaf: Tensor, gradient: Tensor | None, size: float, floor: float) -> bool:
    start = leaf.clone()
    gradient = torch.zeros_like(leaf) if gradient is None else gradient

    def slope(direction: Tensor, step: float) -> Tensor:
        ends = []
        for sign in (1, -1):
            leaf.copy_(start + sign * step * direction)
            ends.append(loss())
        leaf.copy_(start)
        return (ends[0] - ends[1]) / (2 * step)

    # Along a Gaussian direction, the slope's typical size is the gradient's norm.
    allowed = _TOLERANCE * max(gradient.norm().item(), floor) + 1e-7
    directions = torch.randn(_DIRECTIONS, *leaf.shape, generator=torch.Generator().manual_seed(2)).to(leaf.dtype)
    return all(
        any(abs(slope(direction, size * step) - (gradient * direction).sum()) <= allowed for step in _STEPS)
        for direction in directions
    )
