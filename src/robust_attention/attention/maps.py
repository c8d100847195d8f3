"""The attention weights of each layer of a model."""

import warnings
from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from robust_attention.attention.interface import Context, Variant, declares_for_its_forward
from robust_attention.errors import UserError


def map_of(variant: Variant, q: Tensor, k: Tensor, v: Tensor, context: Context) -> Tensor | None:
    """None too for a subclass with a `forward` of its own, since the map that it inherits is another variant's."""
    return variant.attention_map(q, k, v, context) if declares_for_its_forward(variant, "attention_map") else None


@torch.no_grad()
def attention_maps(model: nn.Module, inputs: Any, **arguments: Any) -> dict[str, Tensor | None]:
    """Runs `model(inputs, **arguments)` in eval mode, and returns each attention layer's [B, H, N, N] weights.

    The keys are the layers' names, in the order in which they run. A variant that has no weights gives None, with a
    warning. A layer that runs several times, as under a sliding window, has all of its calls along the batch.

    Args:
        model: one of ours, or one that `swap_attention` has changed.
        inputs: a batch, or a tokenizer's dict of them.
    """
    if not isinstance(model, nn.Module):
        raise UserError(
            f"attention_maps takes a model, not a {type(model).__name__}; give run.model, or load_model(...)."
        )
    variants = {name: module for name, module in model.named_modules() if isinstance(module, Variant)}
    if not variants:
        raise UserError('This model has none of our attention layers; call swap_attention(model, "softmax") first.')
    calls: dict[str, list[Any]] = {}

    def record(name: str, variant: Variant, given: Any) -> None:
        calls.setdefault(name.removesuffix(".variant"), []).append(map_of(variant, *given))

    with ExitStack() as stack:
        for module in model.modules():
            stack.callback(setattr, module, "training", module.training)
        for name, variant in variants.items():
            stack.enter_context(variant.register_forward_pre_hook(partial(record, name)))
        if isinstance(inputs, Mapping):
            model.eval()(**inputs, **arguments)
        else:
            model.eval()(inputs, **arguments)
    maps = {name: None if found[0] is None else torch.cat(found) for name, found in calls.items()}
    if missing := [name for name, weights in maps.items() if weights is None]:
        warnings.warn(
            f"There is no attention map of {', '.join(missing)}, whose variant draws its weights at random, or has no "
            "method attention_map.",
            stacklevel=3,
        )
    return maps
