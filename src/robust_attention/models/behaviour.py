"""Measures what a model's code computes, whatever its weights, so that `runs/identity.py` can tell versions apart.

A new copy of the model runs on a CPU with fixed weights and inputs. Each variant also runs alone: in training and in
evaluation, with padding, and at several input scales, since RPC's shrinkage is idle at small ones.
"""

import logging
import platform
from collections.abc import Iterable, Mapping
from dataclasses import replace
from importlib.metadata import version
from itertools import product
from typing import Any

import torch
from torch import Tensor

from robust_attention.attention import AttentionPlan, Variant
from robust_attention.attention.checks import probe
from robust_attention.attention.plan import Choice
from robust_attention.caching import once
from robust_attention.errors import explain
from robust_attention.hardware import allowing_tf32
from robust_attention.hashing import derive_seed, digest
from robust_attention.models.base import Model
from robust_attention.models.blocks import host_modules
from robust_attention.ops.kernels.backends import recording_calls
from robust_attention.plugins.loading import helpers_of, plugin_of
from robust_attention.runs.identity import CodeVersion
from robust_attention.seeding import seeded
from robust_attention.version import code_version

log = logging.getLogger(__name__)

_CPU = torch.device("cpu")
_SCALES = (0.1, 1.0, 4.0)
_MOST_TOKENS = 400  # for a variant alone. The whole model runs at its real size.
_PROJECTIONS = 3


def measure_code(model: Model, swapped_in: AttentionPlan | None = None) -> CodeVersion:
    """`swapped_in` is the plan of a published model, which may be too large to copy, so only its variants run."""
    plan = swapped_in or model.network.plan
    definitions = [type(model.network), *(choice.variant for choice in plan.choices)]
    plugins = digest([[plugin_of(one), helpers_of(one)] for one in definitions if _is_ours(one)], 10)
    sites = [module.site for module in model.modules() if isinstance(module, Variant)]
    shape = None if swapped_in else [model.network.stored()["shape"], model.stored()]
    key: Any = "behaviour", *definitions, *sites, digest([shape, plan.hashed_settings(), plugins])
    values = once(
        key,
        lambda: _values(model, plan, whole=swapped_in is None),
    )
    return {
        "id": digest(values or plugins, 8),
        "values": values,
        "plugins": plugins,
        "source": digest([code_version().source, plugins, version("torch"), version("timm")], 10),
        "machine": digest([platform.node(), torch.get_num_threads()], 8),
    }


def _is_ours(definition: type) -> bool:
    """False for the network of a published timm model."""
    return not definition.__module__.startswith("timm.")


def _values(model: Model, plan: AttentionPlan, *, whole: bool) -> dict[str, list[float]]:
    values: dict[str, list[float]] = {}
    try:
        with seeded(0), torch.enable_grad(), torch.autocast("cpu", enabled=False), allowing_tf32(False):
            for choice in plan.choices:
                values |= _variant_values(model, choice)
            if whole:
                values |= _model_values(model, plan)
    except Exception as error:  # A plug-in may need a GPU. If it is only faulty, the job itself will say so.
        log.info("The model does not run on a CPU (%s), so its code is known by its source alone.", explain(error))
        return {}
    return values


def _default_backend(options: Mapping[str, Any], choice: Choice) -> dict[str, Any]:
    return {key: choice.defaults[key] if key == "backend" else value for key, value in options.items()}


def _variant_values(model: Model, choice: Choice) -> dict[str, list[float]]:
    sites = [module.site for module in model.modules() if type(module) is choice.variant]
    if not sites:  # A model of another library, with its own attention.
        return {}
    site = max(sites[:3], key=lambda one: one.layer)
    plan = AttentionPlan(site.layer + 1, choice.name, "all", **_default_backend(choice.options, choice))
    plan.layers = sorted({one.layer for one in sites[:3]})
    first = probe.Probe(plan, replace(site, tokens=min(site.tokens, _MOST_TOKENS)), dtype=torch.float32)
    first = replace(first, has_state=first.returns_state())
    values = {}
    for training, scale in product((True, False), _SCALES):
        situation = replace(first, training=training, scale=scale)
        variant, inputs = situation.variant(), probe.as_leaves(situation.inputs())
        # Only text is padded, and a variant that was made for images may take no mask.
        padding = situation.padding() if model.reads in ("text", "sentences", "subwords") and scale == 1 else None
        with seeded(0):
            result = probe.call(variant, inputs, padding)
        parameters = probe.trainable(variant)
        found = probe.gradients(probe.objective(result), inputs | parameters)
        name = f"{choice.key}, {'training' if training else 'evaluation'}, scale {scale:g}"
        values[f"{name}: output"] = _summary([result.output])
        values[f"{name}: auxiliary loss"] = _summary([result.auxiliary_loss])
        values[f"{name}: input gradient"] = _summary(found[key] for key in inputs)
        values[f"{name}: parameter gradient"] = _summary(found[key] for key in parameters)
    return values


def _model_values(model: Model, plan: AttentionPlan) -> dict[str, list[float]]:
    """In evaluation only, since dropout draws other numbers on other CPUs."""
    network, attention = model.network, _default_backend(plan.settings(), plan.main)
    if plan.others is not None:
        attention["others"] = _default_backend(attention["others"], plan.others)
    twin = network.model_class.from_stored(model.stored(), lambda size: type(network)(network.shape, size, attention))
    _set_weights(twin.network)
    with seeded(0):
        output = twin.eval().probe(_CPU)
    weights = torch.rand(output.shape, generator=torch.Generator().manual_seed(0)) - 0.5
    parameters = {name: weight for name, weight in sorted(twin.named_parameters()) if weight.requires_grad}
    gradients = probe.gradients((output * weights).sum(), parameters)
    return {"model: output": _summary([output - output.mean()]), "model: gradient": _summary(gradients.values())}


@torch.no_grad()
def _set_weights(network: Any) -> None:
    """Gives each tensor values of its own seed, since a library may change how it draws the first weights."""
    names = {weight: name for name, weight in network.named_parameters()}
    for weight in (weight for module in host_modules(network) for weight in module.parameters(recurse=False)):
        generator = torch.Generator().manual_seed(derive_seed("behaviour", names[weight]))
        noise = 2 * torch.rand(weight.shape, generator=generator) - 1
        if weight.ndim > 1:
            weight.copy_(noise * weight[0].numel() ** -0.5)
        else:
            weight.copy_(0.1 * noise + (0 if names[weight].endswith("bias") else 1))
    choices = {choice.variant: choice for choice in network.plan.choices}
    variants: list[Any] = [module for module in network.modules() if type(module) in choices]
    for variant in variants:
        with seeded(0):
            variant.load_state_dict(choices[type(variant)].build(variant.site).state_dict())


def _summary(tensors: Iterable[Tensor | None]) -> list[float]:
    """The norm of all of them as one vector, and its projections on fixed random directions of about that size."""
    generator, sums = torch.Generator().manual_seed(0), torch.zeros(1 + _PROJECTIONS, dtype=torch.float64)
    for flat in (tensor.detach().float().flatten() for tensor in tensors if tensor is not None):
        products = flat * (6 * torch.rand(len(flat), generator=generator) - 3)
        parts = [flat.square(), *(products[start::_PROJECTIONS] for start in range(_PROJECTIONS))]
        sums += torch.stack([part.sum(dtype=torch.float64) for part in parts])
    sums[0] = sums[0].sqrt()
    return [float(f"{value:.7g}") for value in sums.tolist()]


@torch.no_grad()
def measure_outputs(model: Model, weights_hash: str) -> dict[str, list[float]]:
    """Of a model that is on the CPU, with the weights that it has."""
    with seeded(0), recording_calls(), allowing_tf32(False):
        output = model.probe(_CPU)
    return {f"weights {weights_hash}: output": _summary([output - output.mean()])}


@torch.no_grad()
def is_random(model: Model, device: torch.device) -> bool:
    """Whether it gives two outputs for one input."""
    # Recording keeps the calls off the fused kernels, which may not have been checked in this type.
    with seeded(0, device), recording_calls():
        inputs = model.probe_input(device)
        first, second = model(inputs), model(inputs)
    return not torch.allclose(first, second, rtol=1e-6, atol=1e-7, equal_nan=True)
