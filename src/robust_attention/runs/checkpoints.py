"""Reads and writes checkpoint files. Nothing in one is ever run."""

import io
import pickle
import zipfile
from pathlib import Path
from typing import Any

import torch

from robust_attention.errors import DamagedFile
from robust_attention.files import atomic_write
from robust_attention.runs.exports import CONFIG_NAME, read_export, state_hash
from robust_attention.runs.folder import FORMAT_VERSION, add_summary, read_summary, require_format_version

WEIGHTS_KEYS = {"raw": "state_dict", "ema": "ema_state_dict"}


class ForeignFile(DamagedFile):
    """It is no checkpoint of ours, though it may be whole."""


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
