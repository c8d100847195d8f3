"""Files outside the package that register variants or suites. Only a user names one; a checkpoint never does."""

import importlib.util
import inspect
import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from robust_attention.code_version import frozen_copy
from robust_attention.errors import UserError, explain
from robust_attention.hashing import digest
from robust_attention.options import as_list

# A file may be edited while a job runs, so its hash is taken as it is loaded.
_sources: dict[str, str] = {}
# The files of what a program has registered without `plugins=`.
_imported: dict[Path, None] = {}
_MODULE_PREFIX = "robust_attention_plugin_"


def named_plugins(plugins: Any) -> list[Path]:
    files = [Path(os.path.abspath(Path(str(name)).expanduser())) for name in as_list(plugins or [])]  # noqa: PTH100
    for file in files:
        if file.suffix != ".py" or not frozen_copy(file).is_file():
            raise UserError(f"The plug-in {file} is no Python file; give plugins=<file>.py, or a list of such.")
    return files


def load_plugins(plugins: Any) -> None:
    """Runs each file, unless this process has imported it."""
    for file in map(frozen_copy, named_plugins(plugins)):
        if not any(_is_from(module, file) for module in list(sys.modules.values())):
            _run(file)


def note_definition(definition: type) -> None:
    if not definition.__module__.startswith(("robust_attention.", _MODULE_PREFIX)):
        with suppress(OSError, TypeError):
            _imported[Path(inspect.getfile(definition)).absolute()] = None


def with_imported_plugins(config: dict[str, Any]) -> dict[str, Any]:
    """For another process, which does not run the user's script, and so needs what that has registered."""
    files = [*named_plugins(config["plugins"]), *filter(Path.is_file, _imported)]
    return config | {"plugins": list(dict.fromkeys(map(str, files)))}


def is_loading() -> bool:
    return any(
        frame.f_globals.get("__name__", "").startswith(_MODULE_PREFIX) for frame, _ in traceback.walk_stack(None)
    )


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
    name = _MODULE_PREFIX + digest(str(file), 8)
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


@contextmanager
def blaming(definition: type) -> Iterator[None]:
    """An error that passes through a plug-in's file is its author's to mend, and gets one line."""
    try:
        yield
    except Exception as error:
        if isinstance(error, UserError) or not definition.__module__.startswith(_MODULE_PREFIX):
            raise
        file = Path(inspect.getfile(definition))
        if (line := line_of(error, file)) is None:
            raise
        cause = explain(error).rstrip(".")
        raise UserError(f"The plug-in {file} fails at line {line} ({cause}); mend it, or its options.") from error


def line_of(error: BaseException, file: Path) -> int | None:
    """The last line of that file that the error passed."""
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(file)]
    return lines[-1] if lines else None


def origin_of(definition: type) -> str:
    """Where a user finds it."""
    return (plugin_of(definition) or {"file": definition.__module__})["file"]
