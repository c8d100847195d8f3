"""Writing files whole or not at all, and the folder for caches."""

import errno
import gzip
import json
import os
import tempfile
import time
import uuid
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from robust_attention.errors import DamagedFile, UserError, first_line

# NumPy reports a short write without an error number.
_OUT_OF_SPACE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, None)
# A partial file that has not grown for this long has no writer any more.
ABANDONED_SECONDS = 3600


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """Readers see the old file or the new one, whenever the writer dies."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        with naming_write_errors(path):
            with partial.open("wb") as stream:
                yield stream
                stream.flush()
                os.fsync(stream.fileno())
            partial.replace(path)
    finally:
        with suppress(OSError):
            partial.unlink()


@contextmanager
def naming_write_errors(path: Path) -> Iterator[None]:
    """Adds the path to the error of a full disk, which the operating system reports without one."""
    try:
        yield
    except OSError as error:
        is_about_path = str(error.filename).endswith(".partial") or (
            error.filename is None and error.errno in _OUT_OF_SPACE
        )
        if not is_about_path:
            raise
        raise OSError(error.errno or errno.ENOSPC, error.strerror or str(error), str(path)) from error


def remove_partial_files(folder: Path, older_than: float | None = None) -> None:
    """Deletes what killed writers left. Give `older_than`, in seconds, where another process may still be writing."""
    for file in folder.glob(".*.partial"):
        with suppress(OSError):
            if older_than is None or time.time() - file.stat().st_mtime > older_than:
                file.unlink()


def visible_files(folder: Path) -> Iterator[Path]:
    """The files at any depth, without hidden ones such as locks and partial files."""
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith(".")]
        yield from (Path(parent, name) for name in names if not name.startswith("."))


def require_writable(folder: Path, option: str) -> None:
    """Fails now, not after hours of work, if results cannot be written there."""
    if problem := _write_problem(folder):
        raise UserError(f"{folder} cannot be written ({problem}); give another {option}.")


def is_writable(folder: Path) -> bool:
    return _write_problem(folder) is None


def _write_problem(folder: Path) -> str | None:
    """Tries it, because permissions say nothing of quotas or read-only mounts. It leaves nothing behind."""
    try:
        existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
        with tempfile.TemporaryFile(dir=existing, prefix=".", buffering=0) as probe:
            probe.write(bytes(4096))
    except OSError as error:
        return error.strerror
    return None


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
    except (ValueError, RecursionError) as error:
        raise DamagedFile(f"{path} is damaged ({first_line(error)}); restore or delete it.") from error
    if not isinstance(content, dict):
        raise DamagedFile(f"{path} was not written by robust-attention; move it away.")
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
