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

from robust_attention.core.code_version import frozen_copy, frozen_helpers
from robust_attention.core.plugin_helpers import Helper, find_helpers, loaded_helper, make_importable
from robust_attention.core.validation import as_list
from robust_attention.errors import UserError, explain
from robust_attention.hashing import digest

# A file may be edited while a job runs, so its hash is taken as it is loaded.
_sources: dict[str, str] = {}
_helpers: dict[str, dict[str, Helper]] = {}  # by the name of the module that imports them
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
    for file in named_plugins(plugins):
        if _module_name(file) in sys.modules:
            continue
        if not any(
            _is_from(module, file) or _is_from(module, frozen_copy(file)) for module in list(sys.modules.values())
        ):
            _run(file)


def note_definition(definition: type) -> None:
    module = definition.__module__
    if not module.startswith(("robust_attention.", _MODULE_PREFIX)):
        with suppress(OSError, TypeError):
            file = Path(inspect.getfile(definition)).absolute()
            if helper := loaded_helper(module):
                _sources[module] = helper.hash
            else:
                _imported[file] = None
            _helpers[module] = find_helpers(file, sys.modules[module].__package__ or "")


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


def helpers_of(definition: type) -> dict[str, str]:
    """The hash of each of the user's own modules that a plug-in imports, by the module's name."""
    helpers = _helpers.get(definition.__module__, {})
    return {name: (loaded_helper(name) or helper).hash for name, helper in helpers.items()}


def _source_hash(file: Path) -> str:
    return digest(file.read_text(encoding="utf-8", errors="surrogateescape"), 10)


def _is_from(module: object, file: Path) -> bool:
    origin = getattr(module, "__dict__", {}).get("__file__")
    return isinstance(origin, str) and origin.endswith(file.name) and Path(origin).resolve() == file.resolve()


def _module_name(file: Path) -> str:
    """Not the file's own name, which may be that of a library."""
    return _MODULE_PREFIX + digest(str(frozen_copy(file)), 8)


def _require_distinct_helpers(helpers: dict[str, Helper], plugin: Path) -> None:
    """Python has one module of each name, so a second plug-in would get the first one's."""
    for others in (others for module, others in _helpers.items() if module in sys.modules):
        for name in helpers.keys() & others.keys():
            if helpers[name].source != others[name].source and helpers[name].file != others[name].file:
                raise UserError(
                    f"The plug-in {plugin} imports {helpers[name].file}, and another has imported "
                    f"{others[name].file} under the same name; rename one."
                )


def _run(original: Path) -> None:
    name, file, helpers = _module_name(original), frozen_copy(original), frozen_helpers(original)
    _require_distinct_helpers(helpers, original)
    make_importable(helpers, original.parent)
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
    # Again, since the file may have put further folders on the path.
    _helpers[name] = frozen_helpers(original) | helpers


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
