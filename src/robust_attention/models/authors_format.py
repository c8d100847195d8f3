"""Reads the training checkpoints of the RPC authors' ImageNet code."""

import argparse
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from timm.data import ImageNetInfo

from robust_attention.errors import UserError, some_of
from robust_attention.models.classifier import ImageClassifier, Preprocessing
from robust_attention.models.foreign_weights import load_safely, vit_shape, without_wrappers
from robust_attention.models.loading import model_entries
from robust_attention.models.transfer import misfits_of
from robust_attention.models.vit import VisionTransformer
from robust_attention.runs.checkpoints import WEIGHTS_KEYS
from robust_attention.runs.settings import canonical

_HEADS = {"deit_tiny_patch16_224": 3, "deit_small_patch16_224": 6, "deit_base_patch16_224": 12}
_NEEDED_ARGUMENTS = ("model", "robust", "num_iter", "lambd", "layer")
# They tell two of their experiments apart in a report.
_RECORDED_ARGUMENTS = ("data_set", "epochs", "batch_size", "world_size", "lr", "weight_decay", "clip_grad")


def convert(file: Path, classes: Sequence[str] | None = None) -> dict[str, Any]:
    """A checkpoint of ours, with their raw and EMA weights. It cannot be resumed, only scored or started from."""
    content = _load(file)
    arguments, states = vars(content["args"]), {"raw": content["model"], "ema": content.get("model_ema")}
    states = {kind: without_wrappers(state) for kind, state in states.items() if state is not None}
    shape = replace(vit_shape(states["raw"], _HEADS[arguments["model"]], file), init="torch")
    count = len(states["raw"].get("head.weight", ()))
    with torch.random.fork_rng(devices=[]):
        network = VisionTransformer(shape, count, _attention(arguments, shape.depth, file))
    for state in states.values():
        if misfits := misfits_of(network, state):
            raise UserError(
                f"The weights in {file} do not fit an RPC-SymViT, whose qkv holds k and v ({some_of(misfits)}); "
                "give a checkpoint of the authors' RPC or SymViT training."
            )
    network.load_state_dict(states["raw"])
    # DeiT's script resizes only images of more than 32 px.
    view = Preprocessing(shape.image_size, 0.875 if shape.image_size > 32 else 1.0)
    entries = model_entries(ImageClassifier(network, _name_classes(count, classes, file), view))
    recorded = {key: arguments.get(key) for key in _RECORDED_ARGUMENTS} | {"epoch": content.get("epoch")}
    settings = {
        "task": "imagenet",
        "attention": network.plan.hashed_settings(),
        "model": asdict(shape),
        "imported": {key: value for key, value in recorded.items() if isinstance(value, str | int | float)},
    }
    seed = arguments.get("seed")
    run = {"seed": seed if isinstance(seed, int) else None, "settings": canonical(settings), "config": {}}
    ema = {WEIGHTS_KEYS["ema"]: {name: x.float() for name, x in states["ema"].items()}} if "ema" in states else {}
    return entries | ema | {"run": run, "chosen_by": None}


def _load(file: Path) -> dict[str, Any]:
    if not file.is_file():
        raise UserError(f"There is no file {file}; give the authors' checkpoint.pth.")
    content = load_safely(file)
    if (
        not isinstance(content, dict)
        or not isinstance(content.get("model"), dict)
        or not isinstance(content.get("args"), argparse.Namespace)
    ):
        raise UserError(
            f"{file} has no 'model' and 'args', which hold the settings; give the authors' whole checkpoint."
        )
    if missing := [name for name in _NEEDED_ARGUMENTS if not hasattr(content["args"], name)]:
        raise UserError(
            f"The args in {file} lack {some_of(missing, 5)}; give a checkpoint of the authors' RPC training."
        )
    if str(content["args"].model) not in _HEADS:
        raise UserError(
            f"{file} is of a {content['args'].model}, whose head count is unknown; import one of {', '.join(_HEADS)}."
        )
    return content


def _attention(arguments: dict[str, Any], depth: int, file: Path) -> dict[str, Any]:
    if not arguments["robust"]:
        return {"name": "symmetric"}
    layer = arguments["layer"]
    if type(layer) is not int or layer >= depth:
        raise UserError(f"{file} has RPC in layer {layer!r} of {depth}; give a checkpoint with a layer, or -1 for all.")
    options = {"iterations": arguments["num_iter"], "lam": arguments["lambd"], "threshold": "released"}
    return {"name": "rpc", "layers": "all" if layer < 0 else [layer], **options}


def _name_classes(count: int, given: Sequence[str] | None, file: Path) -> Sequence[str]:
    if given is not None and len(given) != count:
        raise UserError(f"{file} has {count} classes, and classes= names {len(given)}; give its training folder.")
    imagenet = ImageNetInfo().label_names()
    return given or (imagenet if count == len(imagenet) else list(map(str, range(count))))
