"""`load_model`, and what a checkpoint holds of a model, which is enough to rebuild it."""

import copy
import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from robust_attention.attention.registry import VARIANTS
from robust_attention.errors import UserError, some_of
from robust_attention.hashing import digest
from robust_attention.models.base import BACKBONES, Model
from robust_attention.models.behaviour import measure_code
from robust_attention.models.hf.backbones import HFBackbone, load_hf_model
from robust_attention.models.swap import change_attention
from robust_attention.models.timm.pretrained import load_timm_model
from robust_attention.models.transfer import misfits_of
from robust_attention.options import from_options, require_choice
from robust_attention.plugins.copies import find_plugin_copy
from robust_attention.plugins.loading import advice_to_load, has_changed, load_plugins, plugin_of
from robust_attention.plugins.registry import Registry
from robust_attention.runs.checkpoints import WEIGHTS_KEYS, read_checkpoint
from robust_attention.runs.exports import state_hash
from robust_attention.runs.folder import FORMAT_VERSION
from robust_attention.runs.identity import Identity, same_code
from robust_attention.runs.settings import canonical
from robust_attention.runs.weight_source import WeightSource

log = logging.getLogger(__name__)


def load_model(
    path: str | os.PathLike[str],
    *,
    weights: str = "raw",
    backend: str = "auto",
    plugins: Any = (),
    attention: str | Mapping[str, Any] | None = None,
) -> Model:
    """A model in eval mode, on the CPU. An image model takes RGB in [0, 1]; a language model scores text.

    Args:
        path: a run folder (meaning its `last.ckpt`), a checkpoint, an exported folder, `timm/<name>`, `hf/<name>`,
            or a downloaded folder of either.
        weights: "raw", or "ema" if the run kept a moving average.
        backend: for a variant that has several. The one that it was trained on does not matter.
        plugins: the file that defines its variant, or several, unless it has been imported. These are run.
        attention: changes the attention as `eval` does: a variant's name, or `attention.*` keys such as
            {"iterations": 2} or {"name": "pro", "gamma": 2}.
    """
    load_plugins(plugins)
    changes = {"name": attention} if isinstance(attention, str) else dict(attention or {})
    source = WeightSource.parse(path)
    if source.is_published:
        model = load_published(source, weights)
    else:
        file = source.checkpoint_file()
        model = model_from_checkpoint(
            read_checkpoint(file), file, weights=weights, backend="auto" if changes else backend
        )
    if changes:
        changes |= {} if backend == "auto" else {"backend": backend}
        for sentence in change_attention(model, changes, trained_here=not source.is_published)[1]:
            log.warning("%s", sentence)
    return model


def load_published(source: WeightSource, weights: str = "raw") -> Model:
    require_choice("weights of a published model", weights, ["raw"])
    return load_timm_model(source) if source.library == "timm" else load_hf_model(source)


def model_entries(model: Model) -> dict[str, Any]:
    """The part of a checkpoint that `model_from_checkpoint` reads."""
    network = model.network
    stored = network.stored() | model.stored()
    plugins = {"plugin": network.plan.plugin(), "backbone_plugin": plugin_of(type(network))}
    if network.plan.others is not None:
        plugins["others_plugin"] = plugin_of(network.plan.others.variant)
    stored |= {key: plugin for key, plugin in plugins.items() if plugin}
    return {"format_version": FORMAT_VERSION, "state_dict": network.state_dict(), "model": stored}


def _build(stored: dict[str, Any], attention: dict[str, Any], file: Path) -> Model:
    if stored["architecture"] not in BACKBONES.names():
        raise UserError(f"{file} holds a model of the kind '{stored['architecture']}'; upgrade robust-attention.")
    backbone = BACKBONES.get(stored["architecture"])
    shape = from_options(backbone.config_class, "model", stored["shape"])
    return backbone.model_class.from_stored(stored, lambda outputs: backbone(shape, outputs, attention))


def model_from_checkpoint(
    checkpoint: dict[str, Any], file: Path, *, weights: str = "raw", backend: str = "auto", warn_of_edits: bool = True
) -> Model:
    state = checkpoint.get(WEIGHTS_KEYS[require_choice("weights", weights, WEIGHTS_KEYS)])
    if exported := checkpoint.get("weights"):
        if weights not in ("raw", exported["kind"]):
            raise UserError(f"{file} holds only raw weights; leave weights out, or export the run with weights=ema.")
        state = checkpoint["state_dict"]
    if state is None:
        raise UserError(f"{file} has no EMA weights; use weights=raw, or train with ema.enabled=true.")
    stored = checkpoint["model"]
    attention = copy.deepcopy(stored["attention"])
    _require_plugins(stored, file)
    if backend != "auto" and not with_backends(attention):
        attention["backend"] = backend  # The variant refuses it by name.
    for options in with_backends(attention):
        options["backend"] = backend
    # Loading must not move the caller's random numbers on.
    with torch.random.fork_rng(devices=[]):
        model = _build(stored, attention, file)

    if misfits := misfits_of(model.network, state):
        raise UserError(f"The weights in {file} do not fit its model ({some_of(misfits)}); use an unedited copy.")
    model.network.load_state_dict(state)
    if run := checkpoint.get("run"):
        config, settings = run["config"], run["settings"]
        data = settings.get("data", {}) | config.get("data", {})
        model.training_run = {"task": settings["task"], "data": data, "suites": config.get("suites", {})}
        model.training_run |= {"chosen_by": checkpoint.get("chosen_by"), "validated_on": run.get("validated_on")}
    if warn_of_edits and has_edited_source(checkpoint, model):
        trained = (Identity.from_stored(checkpoint.get("run", {}).get("identity")) or Identity()).code
        if not trained or not same_code(trained[-1], measure_code(model)):
            verdict = "so it computes" if trained else "so it may compute"
            log.warning("The code of a plug-in has changed since %s was trained, %s something else.", file, verdict)
    return model.eval()


def has_edited_source(checkpoint: dict[str, Any], model: Model) -> bool:
    """Whether the text of a plug-in of that model, or of a helper, differs from the checkpoint's."""
    plan, stored = model.network.plan, checkpoint["model"]
    definitions = {"plugin": plan.main.variant, "backbone_plugin": type(model.network)}
    if plan.others is not None:
        definitions["others_plugin"] = plan.others.variant
    helpers = checkpoint.get("run", {}).get("plugin_helpers")
    return any(has_changed(one, stored[key]["source"], helpers) for key, one in definitions.items() if key in stored)


def with_backends(attention: dict[str, Any]) -> list[dict[str, Any]]:
    """The options of each of a model's variants that has a `backend`."""
    return [options for options in (attention, _others(attention)) if "backend" in options]


def _others(attention: dict[str, Any]) -> dict[str, Any]:
    others = attention.get("others")
    return others if isinstance(others, dict) and "name" in others else {}


def _require_plugins(stored: dict[str, Any], file: Path) -> None:
    needs: list[tuple[Registry[Any], str, Any]] = [
        (VARIANTS, stored["attention"]["name"], stored.get("plugin")),
        (BACKBONES, stored["architecture"], stored.get("backbone_plugin")),
    ]
    if others := _others(stored["attention"]):
        needs.append((VARIANTS, others["name"], stored.get("others_plugin")))
    for registry, name, plugin in needs:
        is_plugin = name in registry.names() and plugin_of(registry.get(name)) is not None
        if is_plugin and plugin is None:
            raise UserError(
                f"{file} was trained with the built-in {registry.kind} '{name}', which a plug-in replaces here; "
                "leave that plug-in out, or rename its class."
            )
        if plugin is not None and not is_plugin:
            kept = find_plugin_copy(file, plugin["file"])
            advice = advice_to_load(plugin) + (f", or read its copy and add plugins={kept}" if kept else "")
            raise UserError(
                f"{file} needs the {registry.kind} '{name}' of the plug-in {plugin['file']}, and never runs code by "
                f"itself; {advice}."
            )


def weights_hash(network: nn.Module) -> str:
    return state_hash(network.state_dict())


def model_hash(model: Model) -> str:
    """Its weights' hash. Hugging Face's folders often share their weights, so for those it also covers the rest."""
    network = model.network
    if not isinstance(network, HFBackbone):
        return weights_hash(network)
    tokenizer = network.shape.text_tokenizer.fingerprint if hasattr(network.shape, "tokenizer") else None
    attention = network.plan.hashed_settings(), network.plan.plugin_source()
    return digest(canonical([weights_hash(network), network.shape.settings(), attention, tokenizer, model.stored()]))
