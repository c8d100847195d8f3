"""Writing files whole or not at all, and the folder for caches."""

import gzip
import json
import os
import uuid
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from robust_attention.errors import UserError, first_line


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """Readers see the old file or the new one, whenever the writer dies."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        with partial.open("wb") as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with atomic_write(path) as stream:
        stream.write(text.encode())


def write_json(path: Path, content: Any) -> None:
    """Strict JSON, which has no infinity: `lam=inf` is written as the text "inf"."""
    strict = json.loads(json.dumps(content), parse_constant=lambda word: str(float(word)))
    write_text(path, json.dumps(strict, indent=2) + "\n")


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is damaged ({first_line(error)}); restore or delete it.") from error
    if not isinstance(content, dict):
        raise UserError(f"{path} was not written by robust-attention; move it away.")
    return content


def read_text(path: Path) -> str:
    """A user's text file, with or without a byte-order mark, with any line ends, and perhaps gzipped."""
    try:
        with (gzip.open if path.suffix == ".gz" else open)(path, "rt", encoding="utf-8-sig") as stream:
            return stream.read()
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text; save it as UTF-8.") from error
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise UserError(f"{path} is cut short or damaged; fetch it again.") from error


def cache_folder() -> Path:
    if folder := os.environ.get("ROBUST_ATTENTION_CACHE"):
        return Path(folder)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "robust-attention"
