"""An exported model: `model.safetensors`, and the rest of its checkpoint in `config.json`. Also the hash of weights."""

import hashlib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from robust_attention.errors import UserError, first_line
from robust_attention.files import atomic_write, read_json, visible_files
from robust_attention.plugins.copies import write_plugin_copies
from robust_attention.runs.folder import read_versioned, write_versioned


def state_hash(state: Mapping[str, Tensor]) -> str:
    """The same for equal weights, whichever file or device holds them."""
    content = hashlib.sha256()
    for name, tensor in sorted(state.items()):
        content.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        content.update(tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().tobytes())
    return content.hexdigest()[:16]


WEIGHTS_NAME, CONFIG_NAME = "model.safetensors", "config.json"

# They would give away where things lie on the author's machine, and be of no use on another.
_PATH_KEYS = ("root", "source")


def write_export(
    folder: Path, checkpoint: dict[str, Any], state: dict[str, Any], kind: str, plugin_files: Mapping[str, str]
) -> None:
    """`state` holds the checkpoint's weights of that `kind`. The config follows them, and makes the export loadable."""
    run = checkpoint["run"]
    parent = run.get("parent") and run["parent"] | {"source": run["settings"]["init_from"].get("pretrained", "a run")}
    left_out = ("plugin_files",) if checkpoint["chosen_by"] else ("plugin_files", "validated_on")
    kept = {key: value for key, value in run.items() if key not in left_out}
    content = {
        "weights": {"hash": state_hash(state), "kind": kind},
        "model": checkpoint["model"],
        "run": kept | {"config": _scoring_defaults(run["config"]), "parent": parent},
        "progress": checkpoint.get("progress"),
        "chosen_by": checkpoint["chosen_by"],
    }
    with atomic_write(folder / WEIGHTS_NAME) as stream:
        stream.write(safetensors.torch.save({name: tensor.contiguous().clone() for name, tensor in state.items()}))
    write_versioned(folder / CONFIG_NAME, content)
    write_plugin_copies(folder, plugin_files)


def exported_hash(folder: Path) -> str | None:
    """The hash of the weights that an export holds, even if it was killed before its config. None for other folders."""
    config, weights = folder / CONFIG_NAME, folder / WEIGHTS_NAME
    if config.is_file():
        stored = read_json(config).get("weights")
        return stored.get("hash") if isinstance(stored, dict) else None
    if list(visible_files(folder)) == [weights]:
        with suppress(safetensors.SafetensorError):
            return state_hash(safetensors.torch.load_file(weights))
    return None


def _scoring_defaults(config: dict[str, Any]) -> dict[str, Any]:
    data = {key: value for key, value in config.get("data", {}).items() if key != "root"}
    if isinstance(data.get("classes"), str):
        data["classes"] = Path(data["classes"]).name
    suites = {
        name: {key: value for key, value in options.items() if key not in _PATH_KEYS}
        for name, options in config.get("suites", {}).items()
    }
    return {"data": data, "suites": suites}


def read_export(file: Path) -> dict[str, Any]:
    """In the form of a checkpoint."""
    config = file.with_name(CONFIG_NAME)
    content = read_versioned(config)
    try:
        state = safetensors.torch.load(file.read_bytes())
    except safetensors.SafetensorError as error:
        raise UserError(f"{file} is cut short or damaged ({first_line(error)}); copy it again.") from error
    try:
        expected, attention = content["weights"]["hash"], content["model"]["attention"]
    except (KeyError, TypeError) as error:
        raise UserError(f"{config} is incomplete; copy it again, or export the model anew.") from error
    if state_hash(state) != expected:
        raise UserError(f"{file} does not hold the weights that {CONFIG_NAME} describes; copy both again.")
    attention |= {key: float(value) for key, value in attention.items() if value in ("inf", "-inf")}
    return content | {"state_dict": state}
