"""Files outside the package that register variants or suites. Only a user names one; a checkpoint never does."""

import importlib.util
import inspect
import os
import sys
import traceback
from pathlib import Path
from typing import Any

from robust_attention.errors import UserError, explain
from robust_attention.hashing import digest
from robust_attention.options import as_list

# A file may be edited while a job runs, so its hash is taken as it is loaded.
_sources: dict[str, str] = {}


def plugin_files(plugins: Any) -> list[Path]:
    files = [Path(os.path.abspath(Path(str(name)).expanduser())) for name in as_list(plugins or [])]  # noqa: PTH100
    for file in files:
        if file.suffix != ".py" or not file.is_file():
            raise UserError(f"The plug-in {file} is no Python file; give plugins=<file>.py, or a list of such.")
    return files


def load_plugins(plugins: Any) -> None:
    """Runs each file, unless this process has imported it."""
    for file in plugin_files(plugins):
        if not any(_is_from(module, file) for module in list(sys.modules.values())):
            _run(file)


def plugin_of(definition: type) -> dict[str, str] | None:
    """The name and hash of the file that defines a class from outside the package."""
    if definition.__module__.startswith("robust_attention."):
        return None
    try:
        file = Path(inspect.getfile(definition))
        return {"file": file.name, "source": _sources.get(definition.__module__) or _source_hash(file)}
    except (OSError, TypeError):  # It was typed into a notebook or a shell.
        return {"file": "unknown", "source": "unknown"}


def _source_hash(file: Path) -> str:
    return digest(file.read_text(encoding="utf-8", errors="surrogateescape"), 10)


def _is_from(module: object, file: Path) -> bool:
    origin = getattr(module, "__dict__", {}).get("__file__")
    return isinstance(origin, str) and origin.endswith(file.name) and Path(origin).resolve() == file.resolve()


def _run(file: Path) -> None:
    # Not the file's own name, which may be that of a library.
    name = f"robust_attention_plugin_{digest(str(file), 8)}"
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    _sources[name] = _source_hash(file)
    try:
        # From the source, for cached bytecode misses an edit of equal length within a second.
        exec(compile(file.read_bytes(), file, "exec"), vars(module))
    except (Exception, SystemExit) as error:
        del sys.modules[name]
        line = line_of(error, file)
        place = f", at line {line}" if line else ""
        raise UserError(
            f"The plug-in {file} fails to import{place} ({explain(error).rstrip('.')}); mend it."
        ) from error


def line_of(error: BaseException, file: Path) -> int | None:
    """The last line of that file that the error passed."""
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(file)]
    return lines[-1] if lines else None


def origin_of(definition: type) -> str:
    """Where a user finds it."""
    return (plugin_of(definition) or {"file": definition.__module__})["file"]
