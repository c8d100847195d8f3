"""All that knows mmsegmentation. Importing this package makes it work without a compiled mmcv."""

import importlib.machinery
import importlib.util
import os
import sys
import tempfile
import types
from typing import Any, NoReturn
from unittest import mock

from robust_attention.errors import UserError
from robust_attention.hardware import require_opencv

_NEEDED = ("mmseg", "mmcv", "mmengine", "ftfy", "regex")
_EXTENSION = "mmcv._ext"


def _compiled_operation(*_: Any, **__: Any) -> NoReturn:
    raise UserError("This part of mmsegmentation needs mmcv's compiled operations; install mmcv in place of mmcv-lite.")


class _ExtensionStandIn(types.ModuleType):
    """mmsegmentation imports compiled operations that Segmenter never calls, and checks that each exists."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return _compiled_operation


def _import_yapf() -> None:
    """Imports yapf, which mmengine needs, with a cache folder of this process's own.

    yapf renames its cache file into place before it flushes it. Of several ranks that start together with one
    cache, one can read that file empty and stop with an EOFError.
    """
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, XDG_CACHE_HOME=folder):
        importlib.import_module("yapf")


def _prepare() -> None:
    if missing := [name for name in _NEEDED if importlib.util.find_spec(name) is None]:
        raise UserError(
            f"Segmentation needs {', '.join(missing)}; pip install 'robust-attention[ade20k]', "
            "or pip install -e '.[ade20k]' in a checkout."
        )
    require_opencv("Segmentation")
    _import_yapf()
    try:
        importlib.import_module("mmseg")
    except AssertionError as error:  # Its check of mmcv's and mmengine's versions.
        raise UserError(
            f"mmsegmentation refuses to start ({error}); pip install 'robust-attention[ade20k]'."
        ) from error
    if _EXTENSION not in sys.modules and importlib.util.find_spec(_EXTENSION) is None:
        stand_in = sys.modules[_EXTENSION] = _ExtensionStandIn(_EXTENSION)
        stand_in.__spec__ = importlib.machinery.ModuleSpec(_EXTENSION, None)


_prepare()
