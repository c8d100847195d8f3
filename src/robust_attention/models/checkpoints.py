"""The checkpoint format: what makes a file enough to rebuild its model."""

import copy
import io
import logging
import os
import pickle
import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from robust_attention.attention import variant_class, variant_names
from robust_attention.errors import DamagedFile, UserError, some_of
from robust_attention.files import atomic_write
from robust_attention.hashing import digest
from robust_attention.models.base import Model, backbone_class, backbone_names
from robust_attention.models.behaviour import measure_code
from robust_attention.models.exports import CONFIG_NAME, WEIGHTS_NAME, misfits_of, read_export, state_hash
from robust_attention.models.hf.backbones import HFBackbone, load_hf_model
from robust_attention.models.pretrained import load_timm_model, names_published_model, names_timm_model
from robust_attention.models.swap import change_attention
from robust_attention.options import from_options, require_choice
from robust_attention.plugins.copies import find_plugin_copy
from robust_attention.plugins.loading import NEWER_VARIANTS, advice_to_load, has_changed, load_plugins, plugin_of
from robust_attention.runs.checkpoint_summary import add_summary, read_summary
from robust_attention.runs.folder import RunFolder, require_format_version
from robust_attention.runs.identity import Identity, same_code
from robust_attention.runs.settings import canonical

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
WEIGHTS_KEYS = {"raw": "state_dict", "ema": "ema_state_dict"}


class ForeignFile(DamagedFile):
    """It is no checkpoint of ours, though it may be whole."""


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
    if is_published := names_published_model(path):
        require_choice("weights of a published model", weights, ["raw"])
        model = load_timm_model(str(path)) if names_timm_model(path) else load_hf_model(str(path))
    else:
        file = checkpoint_file(Path(path))
        model = model_from_checkpoint(
            read_checkpoint(file), file, weights=weights, backend="auto" if changes else backend
        )
    if changes:
        changes |= {} if backend == "auto" else {"backend": backend}
        for sentence in change_attention(model, changes, trained_here=not is_published)[1]:
            log.warning("%s", sentence)
    return model


def checkpoint_file(path: Path) -> Path:
    path = path.expanduser()
    if path.is_file():
        return path
    if not path.is_dir():
        raise UserError(f"{path} does not exist; give a run folder, a checkpoint, timm/<name> or hf/<name>.")
    last = RunFolder(path).last_checkpoint
    if not last.is_file() and (path / WEIGHTS_NAME).is_file():
        return path / WEIGHTS_NAME
    if RunFolder(path).is_swap:
        raise UserError(f"{path} holds only scores; give the run's own folder, and in eval add attention=<variant>.")
    if not last.is_file():
        others = [str(file) for file in RunFolder(path).checkpoints()]
        advice = f"give one of its others ({some_of(others)})" if others else "give a run that has saved one"
        raise UserError(f"{path} has no checkpoints/last.ckpt; {advice}.")
    return last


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
    if stored["architecture"] not in backbone_names():
        raise UserError(f"{file} holds a model of the kind '{stored['architecture']}'; upgrade robust-attention.")
    backbone = backbone_class(stored["architecture"])
    shape = from_options(backbone.config_class, "model", stored["shape"])
    return backbone.model_class.from_stored(stored, lambda outputs: backbone(shape, outputs, attention))


def read_checkpoint(file: Path) -> dict[str, Any]:
    """Tensors and plain data only: nothing in the file is run."""
    if file.suffix == ".safetensors":
        if not file.with_name(CONFIG_NAME).is_file():
            raise ForeignFile(f"{file} has no {CONFIG_NAME} beside it; give a folder that `export` wrote.")
        return read_export(file)
    foreign = ForeignFile(f"{file} is not a robust-attention checkpoint; give one that train.py or `import` wrote.")
    damaged = DamagedFile(f"{file} is cut short or damaged; copy it again, or use the run's other checkpoint.")
    with file.open("rb") as stream:
        if not b"PK\x03\x04".startswith(stream.read(4)):
            raise foreign
    try:
        with zipfile.ZipFile(file) as archive:
            # torch.load ignores the checksums, and would return damaged weights without a word.
            broken_member = archive.testzip()
    except (zipfile.BadZipFile, EOFError, OSError, ValueError, NotImplementedError, RuntimeError) as error:
        raise damaged from error
    if broken_member is not None:
        raise damaged
    try:
        checkpoint = torch.load(file, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError) as error:
        raise foreign from error
    if not isinstance(checkpoint, dict) or not {"format_version", "model", "state_dict"} <= checkpoint.keys():
        raise foreign
    require_format_version(file, checkpoint["format_version"], FORMAT_VERSION)
    return checkpoint


def write_checkpoint_file(file: Path, checkpoint: dict[str, Any]) -> None:
    # In memory first, for torch.save turns a full disk into an error that does not say so.
    torch.save(checkpoint, buffer := io.BytesIO())
    add_summary(buffer, {"hashes": _hashes_of(checkpoint)})
    with atomic_write(file) as stream:
        stream.write(buffer.getbuffer())


def stored_hashes(file: Path) -> dict[str, str]:
    """The hash of a checkpoint's raw weights, and of any EMA. Only a file without a summary is read whole."""
    summary = read_summary(file)
    return _hashes_of(read_checkpoint(file)) if summary is None else summary["hashes"]


def _hashes_of(checkpoint: dict[str, Any]) -> dict[str, str]:
    return {kind: state_hash(checkpoint[key]) for kind, key in WEIGHTS_KEYS.items() if key in checkpoint}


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
    needs: list[tuple[str, str, Any, list[str], Callable[[str], type]]] = [
        ("variant", stored["attention"]["name"], stored.get("plugin"), variant_names(), variant_class),
        ("backbone", stored["architecture"], stored.get("backbone_plugin"), backbone_names(), backbone_class),
    ]
    if others := _others(stored["attention"]):
        needs.append(("variant", others["name"], stored.get("others_plugin"), variant_names(), variant_class))
    for kind, name, plugin, known, find in needs:
        is_plugin = name in known and plugin_of(find(name)) is not None
        if plugin is None:
            if is_plugin and name in NEWER_VARIANTS:
                raise UserError(
                    f"{file} was trained with the built-in {kind} '{name}', which a plug-in replaces here; "
                    "leave that plug-in out, or rename its variant."
                )
            continue
        if not is_plugin:
            kept = find_plugin_copy(file, plugin["file"])
            advice = advice_to_load(plugin) + (f", or read its copy and add plugins={kept}" if kept else "")
            raise UserError(
                f"{file} needs the {kind} '{name}' of the plug-in {plugin['file']}, and never runs code by itself; "
                f"{advice}."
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
