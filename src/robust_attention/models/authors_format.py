"""Reads the training checkpoints of the RPC authors' ImageNet code."""

import argparse
import math
import pickle
import re
import zipfile
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from timm.data import ImageNetInfo
from torch import Tensor

from robust_attention.errors import UserError, first_line, some_of
from robust_attention.models.checkpoints import WEIGHTS_KEYS, model_entries
from robust_attention.models.classifier import ImageClassifier, Preprocessing
from robust_attention.models.states import misfits_of
from robust_attention.models.vit import VisionTransformer, ViTShape
from robust_attention.settings import canonical

_HEADS = {"deit_tiny_patch16_224": 3, "deit_small_patch16_224": 6, "deit_base_patch16_224": 12}
_NEEDED_ARGUMENTS = ("model", "robust", "num_iter", "lambd", "layer")
# They tell two of their experiments apart in a report.
_RECORDED_ARGUMENTS = ("data_set", "epochs", "batch_size", "world_size", "lr", "weight_decay", "clip_grad")


def convert(file: Path, classes: Sequence[str] | None = None) -> dict[str, Any]:
    """A checkpoint of ours, with their raw and EMA weights. It cannot be resumed, only scored or started from."""
    content = _load(file)
    arguments, states = vars(content["args"]), {"raw": content["model"], "ema": content.get("model_ema")}
    states = {kind: _without_wrapper(state) for kind, state in states.items() if state is not None}
    try:
        shape, count = _shape(states["raw"], _HEADS[arguments["model"]]), len(states["raw"]["head.weight"])
    except (KeyError, IndexError, AttributeError) as error:
        raise UserError(
            f"The weights in {file} are not a ViT's ({first_line(error)}); give a file of the authors'."
        ) from error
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
        "attention": network.plan.settings() | {"backend": None},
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
    try:
        if zipfile.is_zipfile(file):
            with zipfile.ZipFile(file) as archive:
                if archive.testzip() is not None:
                    raise UserError(f"{file} is damaged; fetch it again.")
        # A Namespace only holds attributes. Anything else that is not plain data is refused unread.
        with torch.serialization.safe_globals([argparse.Namespace]):
            content = torch.load(file, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        found = re.search(r"GLOBAL (\S+)", str(error))
        cause = f"holds a {found[1]}, and loading that could run code" if found else "is no PyTorch checkpoint"
        raise UserError(f"{file} {cause}; give a file with only tensors, plain data and args.") from error
    except (RuntimeError, EOFError, OSError, LookupError, zipfile.BadZipFile) as error:
        raise UserError(f"{file} is cut short, or no PyTorch checkpoint; fetch it again.") from error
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


def _without_wrapper(state: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name.removeprefix("module."): tensor for name, tensor in state.items()}


def _shape(state: dict[str, Tensor], heads: int) -> ViTShape:
    width, _, _, patch_size = state["patch_embed.proj.weight"].shape
    return ViTShape(
        image_size=patch_size * math.isqrt(state["pos_embed"].shape[1] - 1),
        patch_size=patch_size,
        width=width,
        depth=len({name.split(".")[1] for name in state if name.startswith("blocks.")}),
        heads=heads,
        mlp_ratio=len(state["blocks.0.mlp.fc1.weight"]) / width,
        init="torch",
    )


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
