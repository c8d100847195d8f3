"""A plug-in's helpers: the user's own modules that it imports, as opposed to installed libraries.

They are read once, when the plug-in is loaded, and imported from those bytes. So the code that runs is the code that
was hashed, even if a file is edited meanwhile.
"""

import ast
import importlib
import importlib.util
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType
from typing import Any, NamedTuple

from robust_attention.hashing import digest
from robust_attention.version import PACKAGE, snapshot_record


class Helper(NamedTuple):
    file: Path
    source: bytes

    @property
    def hash(self) -> str:
        return digest(self.source.replace(b"\r\n", b"\n").decode(errors="surrogateescape"), 10)


_importable: dict[str, Helper] = {}
_plugin_folders: set[str] = set()  # those that have been added to `sys.path`


def find_helpers(file: Path, package: str = "") -> dict[str, Helper]:
    """By module name: all that the file imports, directly or not, from beside it or from a folder on `sys.path`."""
    importlib.invalidate_caches()
    folders = [*(folder for folder in sys.path if folder not in _plugin_folders), str(file.parent)]
    found: dict[str, Helper | None] = {}
    pending = [(file.read_bytes(), package)]
    while pending:
        for name in _imported_names(*pending.pop()):
            if name not in found:
                found[name] = helper = _locate(name, folders)
                if helper is not None:
                    is_package = helper.file.name == "__init__.py"
                    pending.append((helper.source, name if is_package else name.rpartition(".")[0]))
    return {name: one for name, one in sorted(found.items()) if one and one.file.resolve() != file.resolve()}


def make_importable(helpers: Mapping[str, Helper], folder: Path | None = None) -> None:
    """`folder` is the plug-in's. It comes last on the path, so that no file in it hides a library."""
    if any(_importable.get(name, helper) != helper for name, helper in helpers.items()):
        for name in helpers.keys() & _importable.keys():
            sys.modules.pop(name, None)
    _importable.update(helpers)
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)
    if helpers and folder is not None and str(folder) not in sys.path:
        _plugin_folders.add(str(folder))
        sys.path.append(str(folder))


def forget_helpers() -> None:
    """They are read and imported again when a plug-in next is."""
    for name in _importable:
        sys.modules.pop(name, None)
    _importable.clear()


def loaded_helper(module: str) -> Helper | None:
    return _importable.get(module)


class _Loader(SourceFileLoader):
    def get_code(self, fullname: str) -> CodeType:
        return compile(_importable[fullname].source, self.path, "exec", dont_inherit=True)


class _Finder:
    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in _importable:
            return None
        file = str(_importable[name].file)
        return importlib.util.spec_from_file_location(name, file, loader=_Loader(name, file))


def _imported_names(source: bytes, package: str) -> Iterator[str]:
    """Every module that the source may import, also inside functions, each after its parent packages."""
    try:
        nodes = list(ast.walk(ast.parse(source)))
    except (SyntaxError, ValueError):  # Importing it will say so.
        return
    names = []
    for node in nodes:
        match node:
            case ast.Import():
                names += [alias.name for alias in node.names]
            case ast.ImportFrom():
                with suppress(ImportError):
                    module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                    names += [f"{module}.{alias.name}" for alias in node.names]
            case ast.Call(ast.Name("import_module") | ast.Attribute(attr="import_module"), [ast.Constant(str(name))]):
                names.append(name)
    for parts in (name.split(".") for name in names):
        yield from (".".join(parts[:length]) for length in range(1, len(parts) + 1))


def _locate(name: str, folders: list[str]) -> Helper | None:
    top = name.partition(".")[0]
    if not top or top in sys.stdlib_module_names or top == "robust_attention":
        return None
    spec = PathFinder.find_spec(top, folders)
    if spec is None:
        return None
    if spec.origin is not None:  # Otherwise it is a namespace package, which may have parts in any folder.
        folders = [str(Path(spec.origin).parents[1 if spec.submodule_search_locations else 0])]
    for folder in map(Path, folders):
        path = folder.joinpath(*name.split(".")).absolute()
        for file in (path / "__init__.py", path.with_name(f"{path.name}.py")):
            if file.is_file():
                return None if _holds_libraries(folder) else Helper(file, file.read_bytes())
    return None


def _holds_libraries(folder: Path) -> bool:
    return folder.name in ("site-packages", "dist-packages") or any(folder.glob("*.dist-info"))


def frozen_copy(plugin: Path) -> Path:
    """When running from a snapshot, its copy of that file."""
    copy = snapshot_record().get("plugins", {}).get(str(plugin))
    return PACKAGE.parent / copy if copy else plugin


def frozen_helpers(plugin: Path) -> dict[str, Helper]:
    """When running from a snapshot, its copies of that plug-in's helpers. Otherwise the files as they are now."""
    copies = snapshot_record().get("helpers", {}).get(str(plugin))
    if copies is None:
        return find_helpers(plugin)
    return {
        name: Helper(Path(one["file"]), (PACKAGE.parent / one["copy"]).read_bytes()) for name, one in copies.items()
    }
