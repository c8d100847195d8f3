"""Files outside the package that register variants, tasks and the like. A checkpoint names one, and never runs it."""

import importlib.util
import inspect
import linecache
import os
import sys
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from robust_attention.errors import UserError, explain
from robust_attention.hashing import digest
from robust_attention.options import as_list
from robust_attention.plugins import helpers as plugin_helpers
from robust_attention.plugins.code_hash import code_hash, own_functions
from robust_attention.plugins.helpers import (
    Helper,
    find_helpers,
    frozen_copy,
    frozen_helpers,
    loaded_helper,
    make_importable,
)

# A file may be edited while a job runs, so its hash is taken as it is loaded.
_sources: dict[str, str] = {}
_texts: dict[str, bytes] = {}  # by hash
_helpers: dict[str, dict[str, Helper]] = {}  # by the name of the module that imports them
# The files of what a program has registered without `plugins=`.
_imported: dict[Path, None] = {}

_MODULE_PREFIX = "robust_attention_plugin_"
NO_FILE = "<notebook>"


@dataclass
class _Origin:
    """Where a registered class comes from."""

    name: str
    module: ModuleType | None
    file: Path | None  # None if it was typed into a notebook or a shell
    source: str


_origins: dict[type, _Origin] = {}
# The code that was first registered under each name by each version of a file.
_first_code: dict[tuple[str, str], str] = {}


class EndOfPlugin(BaseException):
    """A script that is being read as a plug-in has reached the call that started this job."""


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


def loaded_code() -> dict[str, Helper]:
    """For `load_again` in another process: the user's modules that have registered something, and their helpers."""
    code: dict[str, Helper] = {}
    for name in (name for name in _sources if name in sys.modules):
        code |= {key: loaded_helper(key) or helper for key, helper in _helpers.get(name, {}).items()}
        if name != "__main__":
            code[name] = Helper(Path(str(sys.modules[name].__file__)), _texts[_sources[name]])
    return code


def load_again(code: dict[str, Helper]) -> None:
    """Runs the plug-ins among those, and makes the others importable. Their files may have been edited since."""
    make_importable({name: one for name, one in code.items() if not name.startswith(_MODULE_PREFIX)})
    for name, (file, source) in code.items():
        if name.startswith(_MODULE_PREFIX):
            module = sys.modules[name] = ModuleType(name)
            module.__file__, _sources[name] = str(file), Helper(file, source).hash
            with suppress(EndOfPlugin):
                exec(compile(source, file, "exec"), vars(module))


def forget_edits() -> None:
    """For a process that outlives one command, such as a notebook's: the next job sees the code as it is now."""
    for definition, origin in _origins.items():
        if origin.file is None:
            origin.source = code_hash(definition)
    loaded = {name: module for name, module in sys.modules.items() if name.startswith(_MODULE_PREFIX)}
    if any(_was_edited(name, Path(str(module.__file__))) for name, module in loaded.items()):
        for name in loaded:
            del sys.modules[name]
        plugin_helpers.forget_helpers()


def _was_edited(module: str, file: Path) -> bool:
    helpers = _helpers.get(module, {}).values()
    if not file.is_file() or not all(helper.file.is_file() for helper in helpers):
        return True
    return _source_hash(file) != _sources[module] or any(one.file.read_bytes() != one.source for one in helpers)


def note_definition(kind: str, name: str, definition: type, taken_by: type | None) -> None:
    """Records where a class that is being registered comes from.

    Args:
        taken_by: the class that has the name now. A notebook, a script or a reloaded file may replace its own.
    """
    module = definition.__module__
    if taken_by is not None and not _may_replace(definition, taken_by):
        raise UserError(f"The {kind} '{name}' is already registered by {origin_of(taken_by)}; rename one.")
    if _is_built_in(definition):
        return
    file = _file_of(definition)
    if file is None:
        _origins[definition] = _Origin(name, sys.modules.get(module), None, code_hash(definition))
        return
    if not module.startswith(_MODULE_PREFIX):
        helper = loaded_helper(module)
        _sources[module] = helper.hash if helper else _source_hash(file)
        _texts[_sources[module]] = helper.source if helper else file.read_bytes()
        if helper is None:
            _imported[file] = None
        _helpers[module] = find_helpers(file, sys.modules[module].__package__ or "")
    source = _sources[module]
    if not module.startswith(_MODULE_PREFIX):
        # A script may register one name again with other code, which its file's hash would not tell apart.
        code = code_hash(definition)
        if _first_code.setdefault((source, kind + name), code) != code and taken_by is not None:
            source = digest([source, code], 10)
    _origins[definition] = _Origin(name, sys.modules.get(module), file, source)


def _may_replace(new: type, old: type) -> bool:
    if old not in _origins:
        return False
    if old.__module__.startswith(_MODULE_PREFIX):
        return sys.modules.get(old.__module__) is not _origins[old].module
    return new.__module__ == old.__module__ or (_origins[old].file is None and _file_of(new) is None)


def _is_built_in(definition: type) -> bool:
    return definition.__module__.startswith("robust_attention.")


def _file_of(definition: type) -> Path | None:
    try:
        file = Path(inspect.getfile(definition)).absolute()
    except (OSError, TypeError):
        return None
    # A cell may be run in the namespace of a module that has a file.
    written_there = all(Path(one.__code__.co_filename).name == file.name for one in own_functions(definition))
    return file if written_there and file.is_file() else None


def with_imported_plugins(config: dict[str, Any]) -> dict[str, Any]:
    """For another process, which does not run the user's script, and so needs what that has registered."""
    others = config["attention"].get("others")
    variants = config["attention"].get("name"), others.get("name") if isinstance(others, dict) else others
    used = [config.get("task"), *variants, config.get("model", {}).get("backbone")]
    latest = {origin.name: origin for origin in _origins.values()}
    for name in (*used, *as_list(config["suite"])):
        if isinstance(name, str) and name in latest and latest[name].file is None:
            raise UserError(
                f"'{name}' was not defined in a file, so other processes cannot load it; "
                "save it as one and add plugins=<file>, or use trainer.devices=1."
            )
    files = [*named_plugins(config["plugins"]), *filter(Path.is_file, _imported)]
    return config | {"plugins": list(dict.fromkeys(map(str, files)))}


def importable_name(target: str) -> str:
    """A `_target_` such as `my_file.MyCallback`, with the module under which that plug-in was loaded."""
    stem, _, rest = target.partition(".")
    for name, module in sys.modules.items():
        if name.startswith(_MODULE_PREFIX) and Path(str(module.__file__)).stem == stem:
            return f"{name}.{rest}"
    return target


def is_loading() -> bool:
    return any(
        frame.f_globals.get("__name__", "").startswith(_MODULE_PREFIX) for frame, _ in traceback.walk_stack(None)
    )


def plugin_of(definition: type) -> dict[str, str] | None:
    """The name and hash of the file that defines a class from outside the package. Without a file, its code's hash."""
    if _is_built_in(definition):
        return None
    if origin := _origins.get(definition):
        return {"file": origin.file.name if origin.file else NO_FILE, "source": origin.source}
    if file := _file_of(definition):
        return {"file": file.name, "source": _sources.get(definition.__module__) or _source_hash(file)}
    return {"file": NO_FILE, "source": code_hash(definition)}


def has_changed(definition: type, source: str | None, helpers: dict[str, str] | None) -> bool:
    """Whether a plug-in's code differs from that of a run. `helpers` is None if the run did not record them."""
    if (plugin_of(definition) or {}).get("source") != source:
        return True
    return helpers is not None and not helpers_of(definition).items() <= helpers.items()


def advice_to_load(plugin: dict[str, str]) -> str:
    if plugin["file"] in (NO_FILE, "unknown"):  # Format version 1 has the latter.
        return "run the cell that registers it, or save that as a file and add plugins=<file>"
    return f"add plugins=<path to {plugin['file']}>"


def helpers_of(definition: type) -> dict[str, str]:
    """The hash of each of the user's own modules that a plug-in imports, by the module's name."""
    if definition in _origins and _origins[definition].file is None:
        return {}
    helpers = _helpers.get(definition.__module__, {})
    return {name: (loaded_helper(name) or helper).hash for name, helper in helpers.items()}


def source_files(definitions: Iterable[type]) -> dict[str, str]:
    """The code of those of them that are plug-ins, and of their helpers, as it was loaded. By each file's name."""
    files: dict[str, bytes] = {}

    def add(name: str, content: bytes) -> None:
        if content and files.setdefault(name, content) != content:  # Two plug-ins may have one name.
            files[f"{name.removesuffix('.py')}_{digest(content.hex(), 6)}.py"] = content

    for definition in (one for one in definitions if not _is_built_in(one)):
        module, file = (
            definition.__module__,
            _origins[definition].file if definition in _origins else _file_of(definition),
        )
        if file is None:  # A notebook keeps its cells for tracebacks.
            cells = dict.fromkeys(function.__code__.co_filename for function in own_functions(definition))
            add("notebook.py", "".join(line for cell in cells for line in linecache.getlines(cell)).encode())
            continue
        add(file.name, _texts[_sources[module]] if module in _sources else file.read_bytes())
        for name, helper in _helpers.get(module, {}).items():
            ending = "/__init__.py" if helper.file.name == "__init__.py" else ".py"
            files[name.replace(".", "/") + ending] = (loaded_helper(name) or helper).source
    return {name: content.decode(errors="surrogateescape") for name, content in files.items()}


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
    _texts[_sources[name]] = file.read_bytes()
    try:
        # From the source, for cached bytecode misses an edit of equal length within a second.
        exec(compile(_texts[_sources[name]], file, "exec"), vars(module))
    except EndOfPlugin:
        pass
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
def wrap_plugin_errors(definition: type) -> Iterator[None]:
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
