"""Reads files of weights that other code has written. Only tensors and plain data are unpickled."""

import argparse
import logging
import math
import pickle
import re
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from robust_attention.errors import UserError, first_line, some_of
from robust_attention.models.vit import ViTConfig

log = logging.getLogger(__name__)

_FIRST_WEIGHT = "patch_embed.proj.weight"
# Where training scripts keep the weights, among the optimiser's state and the like.
_STATE_KEYS = ("model", "state_dict", "model_state_dict", "module", "net")
# torch.compile, FSDP and activation checkpointing wrap modules at any depth.
_INNER_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")


def load_safely(file: Path) -> Any:
    try:
        if file.suffix == ".safetensors":
            return safetensors.torch.load_file(file)
        if zipfile.is_zipfile(file):
            with zipfile.ZipFile(file) as archive:
                if archive.testzip() is not None:
                    raise UserError(f"{file} is damaged; fetch it again.")
        # A Namespace only holds attributes. Anything else that is not plain data is refused unread.
        with torch.serialization.safe_globals([argparse.Namespace]):
            return torch.load(file, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        found = re.search(r"GLOBAL (\S+)", str(error))
        cause = f"holds a {found[1]}, and loading that could run code" if found else "is no PyTorch checkpoint"
        raise UserError(f"{file} {cause}; give a file with only tensors, plain data and args.") from error
    except safetensors.SafetensorError as error:
        raise UserError(f"{file} is cut short or damaged ({first_line(error)}); fetch it again.") from error
    except (RuntimeError, EOFError, OSError, LookupError, zipfile.BadZipFile) as error:
        raise UserError(f"{file} is cut short, or no PyTorch checkpoint; fetch it again.") from error


def read_state_dict(file: Path) -> dict[str, Tensor]:
    """The raw weights of a bare state dict or of a training checkpoint, under the model's own names."""
    content = load_safely(file)
    candidates = [content, *map(content.get, _STATE_KEYS)] if isinstance(content, dict) else []
    for state in candidates:
        if isinstance(state, dict) and state and all(isinstance(value, Tensor) for value in state.values()):
            return without_wrappers(state)
    raise UserError(f"{file} has no state dict, bare or under {' or '.join(_STATE_KEYS[:3])}; give a file that has.")


def without_wrappers(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Removes what DDP, Lightning, torch.compile, averaging and the like put in front of every name."""
    state = {_INNER_WRAPPERS.sub("", str(name)): tensor for name, tensor in state.items() if name != "n_averaged"}
    prefixes = [name.removesuffix(_FIRST_WEIGHT) for name in state if name.endswith(f".{_FIRST_WEIGHT}")]
    prefixes = [prefix for prefix in prefixes if f"{prefix}pos_embed" in state]
    if len(prefixes) == 1 and (outside := [name for name in state if not name.startswith(prefixes[0])]):
        log.warning("The model is under '%s', so these tensors are not loaded: %s.", prefixes[0], some_of(outside))
        state = {name: tensor for name, tensor in state.items() if name not in outside}
    if len(prefixes) > 1:
        raise UserError(f"The file holds several models, under {some_of(prefixes)}; save one of them alone.")
    while len({name.partition(".")[0] for name in state}) == 1 and all("." in name for name in state):
        state = {name.partition(".")[2]: tensor for name, tensor in state.items()}
    return state


def vit_shape(state: Mapping[str, Tensor], heads: int, file: Path) -> ViTConfig:
    """The weights give every size but the number of heads."""
    try:
        width, _, _, patch_size = state["patch_embed.proj.weight"].shape
        image_size = patch_size * math.isqrt(state["pos_embed"].shape[1] - 1)
        mlp_ratio = len(state["blocks.0.mlp.fc1.weight"]) / width
    except (KeyError, IndexError, AttributeError, ValueError) as error:
        raise UserError(
            f"The weights in {file} are not a ViT's ({first_line(error)}); give a ViT with timm's names."
        ) from error
    depth = len({name.split(".")[1] for name in state if name.startswith("blocks.")})
    if width % heads:
        raise UserError(f"The weights in {file} are {width} wide, which {heads} heads do not divide; check the model.")
    return ViTConfig(
        image_size=image_size, patch_size=patch_size, width=width, depth=depth, heads=heads, mlp_ratio=mlp_ratio
    )
