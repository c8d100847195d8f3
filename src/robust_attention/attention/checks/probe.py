"""Runs one variant on made-up inputs, the same way each time, for the checks to compare."""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from robust_attention.attention.interface import Attended, Context, Site, Variant, split_result
from robust_attention.attention.plan import AttentionPlan
from robust_attention.errors import UserError
from robust_attention.seeding import seeded

Inputs = dict[str, Tensor]

INPUT_NAMES = ("q", "k", "v", "previous_values")
_FURTHER_NAMES = ("first_values", "layer_input")
BATCH = 3
_PARAMETER_NOISE = 0.3


class Fault(Exception):
    """What a check found, and how to mend it."""


class NotFinite(Fault):
    """A NaN or an infinity, which would also fail the checks that compare those numbers."""


def call(variant: Callable[..., Any], inputs: Inputs, padding: Tensor | None = None, dropout: float = 0.0) -> Attended:
    return _call_with_state(variant, inputs, padding, dropout)[0]


def _call_with_state(
    variant: Callable[..., Any], inputs: Inputs, padding: Tensor | None = None, dropout: float = 0.0
) -> tuple[Attended, Any]:
    earlier = inputs.get("previous_values"), inputs.get("first_values", inputs["v"])
    context = Context(padding, dropout, *earlier, inputs["layer_input"].transpose(1, 2).flatten(2))
    return split_result(variant(inputs["q"], inputs["k"], inputs["v"], context))


class Chain(Variant):
    """A variant that has a state, in a few layers in a row, so that each check also covers the path through it."""

    def __init__(self, layers: list[Variant]) -> None:
        super().__init__(layers[-1].site)
        self.layers: Any = nn.ModuleList(layers)
        self.uses_queries, self.detached_inputs = layers[-1].uses_queries, layers[-1].detached_inputs

    def forward(self, q: Tensor, k: Tensor, v: Tensor, context: Context) -> tuple[Attended, Any]:
        results, state = [], None
        for place, layer in enumerate(self.layers, 1 - len(self.layers)):
            qkv = [x.roll(place, 3) for x in (q, k, v)] if place else [q, k, v]  # Each layer has inputs of its own.
            given = replace(context, state=state)
            if layer.site.layer == 0:
                given = replace(given, previous_values=None, first_values=qkv[2])
            result, state = _call_keeping_state(layer, qkv, given)
            results.append(result)
        losses = [one.auxiliary_loss for one in results if one.auxiliary_loss is not None]
        output = torch.stack([one.output for one in results]).sum(0)
        return Attended(output, results[-1].statistics, torch.stack(losses).sum() if losses else None), state


def _call_keeping_state(variant: Variant, qkv: list[Tensor], context: Context) -> tuple[Attended, Any]:
    tensors = [] if torch.compiler.is_compiling() else [one for one in tree_leaves(context.state) if one is not None]
    if not all(isinstance(one, Tensor) for one in tensors):
        raise Fault("Its state must be a tensor, or a tuple, list or dict of tensors")
    kept = [one.detach().clone() for one in tensors]
    result = split_result(variant(*qkv, context))
    if tensors and not _unchanged([one for one in tree_leaves(context.state) if one is not None], kept):
        raise Fault("It changes context.state in place, which breaks activation checkpointing. Return a new state")
    return result


def _unchanged(tensors: list[Tensor], copies: list[Tensor]) -> bool:
    pairs = zip(tensors, copies, strict=False)
    return len(tensors) == len(copies) and all(torch.allclose(*pair, 0, 0, equal_nan=True) for pair in pairs)


def objective(result: Attended) -> Tensor:
    """A number that depends on every output, and on the auxiliary loss."""
    weights = torch.randn(result.output.shape, generator=torch.Generator().manual_seed(1))
    return (result.output * weights).sum() + (0 if result.auxiliary_loss is None else result.auxiliary_loss)


@dataclass(frozen=True)
class Probe:
    """One situation. Parameters are moved off their start, where a zero would hide the path behind it."""

    plan: AttentionPlan
    site: Site
    scale: float = 1.0
    training: bool = True
    dtype: torch.dtype = torch.float64
    dropout: float = 0.0
    has_state: bool = False

    def __str__(self) -> str:
        mode = "training" if self.training else "evaluation"
        if self.dropout:
            mode += " with dropout"
        layer = f"causal layer {self.site.layer}" if self.site.causal else f"layer {self.site.layer}"
        return f"{layer}, in {mode}, on {self.site.tokens} tokens of size {self.scale:g}"

    def at(self, **site: Any) -> Self:
        """A site that is not causal is an image's, with a grid that is wider than high."""
        changed = replace(self.site, **site)
        rows = math.isqrt(changed.tokens) - 1
        grid = rows, (changed.tokens - 1) // rows
        image = replace(self, site=replace(changed, grid=grid, prefix_tokens=changed.tokens - math.prod(grid)))
        return image.on_text() if changed.causal else image

    def on_text(self) -> Self:
        return replace(self, site=replace(self.site, grid=None, prefix_tokens=0))

    def refusal(self) -> str | None:
        """What the variant says if it does not take this site, as one for images does not take text."""
        try:
            with seeded():
                self.plan.build(self.site)
        except Exception as error:  # Any but a `UserError` of its own is for the checks to report.
            return str(error) if isinstance(error, UserError) and error.__cause__ is None else None
        return None

    def variant(self) -> Variant:
        with seeded(), torch.no_grad():
            variant = self.plan.build(self.site)
            earlier = [layer for layer in self.plan.layers if layer < self.site.layer][:2]
            if self.has_state and earlier:
                variant = Chain([*(self.plan.build(replace(self.site, layer=layer)) for layer in earlier), variant])
            for parameter in variant.parameters():
                parameter.add_(_PARAMETER_NOISE * torch.randn_like(parameter))
        return variant.to(self.dtype).train(self.training)

    def inputs(self, seed: int = 0) -> Inputs:
        """Views into one projection, as in a model."""
        site, names = self.site, INPUT_NAMES if self.site.layer else INPUT_NAMES[:3]
        shape = BATCH, site.tokens, len(names), site.heads, site.head_dim
        projected = self.scale * torch.randn(shape, generator=torch.Generator().manual_seed(seed))
        inputs = dict(zip(names, projected.to(self.dtype).permute(2, 0, 3, 1, 4), strict=True))
        generator = torch.Generator().manual_seed(seed + 100)
        for name in _FURTHER_NAMES if site.layer else _FURTHER_NAMES[1:]:
            inputs[name] = self.scale * torch.randn(inputs["v"].shape, generator=generator).to(self.dtype)
        return inputs

    def returns_state(self) -> bool:
        """In any of its first three layers."""
        probes = (self.at(layer=layer) for layer in self.plan.layers[:3])
        with seeded(), torch.no_grad():
            return any(_call_with_state(probe.variant(), probe.inputs())[1] is not None for probe in probes)

    def padding(self) -> Tensor:
        """On the right in the first sample, and on the left in the second."""
        tokens = self.site.tokens
        mask = torch.zeros(BATCH, tokens, dtype=torch.bool)
        mask[0, tokens - tokens // 3 :] = mask[1, : tokens // 4] = True
        return mask

    def output(self, inputs: Inputs, padding: Tensor | None = None, dropout: float = 0.0, seed: int = 0) -> Tensor:
        """Of a fresh copy of the variant, so that no call depends on an earlier one."""
        variant = self.variant()
        with seeded(seed), torch.no_grad():
            return call(variant, copy.deepcopy(inputs), padding, dropout or self.dropout).output

    def differ(self, one: Tensor, other: Tensor, slack: float = 1.0) -> bool:
        """By more than rounding. Many a variant takes its softmax in float32, whatever it is given."""
        tolerance = slack * (1e-6 if self.dtype == torch.float64 else 1e-5)
        return not (one - other).norm() <= tolerance * other.norm().clamp_min(1e-3)


def as_leaves(inputs: Inputs) -> Inputs:
    return {name: tensor.detach().clone().requires_grad_() for name, tensor in inputs.items()}


def gradients(loss: Tensor, leaves: Inputs) -> dict[str, Tensor | None]:
    if not loss.requires_grad:
        return dict.fromkeys(leaves)
    return dict(zip(leaves, torch.autograd.grad(loss, list(leaves.values()), allow_unused=True), strict=True))


def trainable(variant: Variant) -> Inputs:
    return {f"the parameter {name}": weight for name, weight in variant.named_parameters() if weight.requires_grad}
