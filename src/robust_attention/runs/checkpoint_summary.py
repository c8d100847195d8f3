"""A few facts that a checkpoint stores beside its weights, so that they can be read without loading it."""

import json
import zipfile
from pathlib import Path
from typing import Any, BinaryIO

from robust_attention.errors import DamagedFile

_NAME = "robust_attention_summary.json"


def add_summary(checkpoint: BinaryIO, summary: dict[str, Any]) -> None:
    """Adds a member to the zip archive that `torch.save` wrote. `torch.load` passes over it."""
    with zipfile.ZipFile(checkpoint, "a") as archive:
        folder = archive.namelist()[0].partition("/")[0]
        archive.writestr(zipfile.ZipInfo(f"{folder}/{_NAME}"), json.dumps(summary))


def read_summary(file: Path) -> dict[str, Any] | None:
    """`hashes` has the hash of the raw weights, and of any EMA. None for a checkpoint that has no summary."""
    try:
        with zipfile.ZipFile(file) as archive:
            name = next((name for name in archive.namelist() if name.endswith(f"/{_NAME}")), None)
            return None if name is None else json.loads(archive.read(name))
    except (zipfile.BadZipFile, EOFError, ValueError) as error:
        raise DamagedFile(f"{file} is cut short or damaged; copy it again, or delete it.") from error
