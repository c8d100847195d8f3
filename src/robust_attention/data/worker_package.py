"""Sends a loader's workers their dataset, and the parts of the job's state that a fork would have given them.

Plug-ins and their helpers run again in a worker, from the source that the job loaded. The classes and functions of a
script or a notebook travel by value. The plain global variables of the user's modules are copied.
"""

import functools
import mmap
import operator
import os
import pickle
import sys
import warnings
from collections.abc import Sequence
from multiprocessing import reduction
from pathlib import Path, PurePath
from typing import Any

import cloudpickle
import numpy as np

from robust_attention.errors import UserError, explain, first_line
from robust_attention.plugins import helpers as plugin_helpers
from robust_attention.plugins import loading as plugins

_ALIGNMENT = 64
_LEAST_SHARED_ENTRIES = 1024
_MOST_ITEMS_IN_A_GLOBAL = 10_000

failure: UserError | None = None  # in a worker: why it could not rebuild its dataset


class Package:
    """Objects in a file, which a worker gets as an open descriptor. Unpickling this gives the objects."""

    def __init__(self, objects: Sequence[Any], file: Any) -> None:
        self._file, self._count = file, len(objects)
        self._arrays: list[tuple[int, int]] = []  # the start and the end of each in the file
        buffers: list[pickle.PickleBuffer] = []
        pickler = _Pickler(file, protocol=5, buffer_callback=buffers.append)
        try:
            # The list of the script's classes is filled while the objects before it are pickled.
            pickler.dump([objects, _users_globals(), _Later(pickler.script_classes)])
        except (pickle.PicklingError, TypeError, RuntimeError, NotImplementedError) as error:
            raise UserError(
                f"The dataset cannot be sent to the loader's workers ({first_line(error)}); "
                "open such an object on first use in __getitem__, or set data.workers=0."
            ) from error
        for buffer in buffers:
            start = file.seek(-file.tell() % _ALIGNMENT, os.SEEK_CUR)
            self._arrays.append((start, start + file.write(buffer.raw())))
        file.truncate()
        file.flush()

    def items(self) -> list["_Item"]:
        """A stand-in for each object, which unpickles to it."""
        return [_Item(self, index) for index in range(self._count)]

    def __reduce__(self) -> tuple[Any, ...]:
        filters = [one for one in warnings.filters if one[2].__module__ == "builtins"]
        process_state = dict(os.environ), filters, plugins.loaded_code()
        return _open, (reduction.DupFd(self._file.fileno()), self._arrays, self._count, *process_state)


class _Item:
    def __init__(self, package: Package, index: int) -> None:
        self._place = package, index

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, self._place


class _Later:
    """Unpickles to a list, as that is when the pickler reaches it."""

    def __init__(self, items: list[Any]) -> None:
        self._items = items

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (tuple(self._items),)


def _open(
    descriptor: Any,
    arrays: list[tuple[int, int]],
    count: int,
    environment: dict[str, str],
    warning_filters: list[Any],
    code: dict[str, plugin_helpers.Helper],
) -> Any:
    """Runs in a worker. An error here would end it without a word to the job, so it is kept in `failure`."""
    global failure
    os.environ.clear()
    os.environ.update(environment)
    warnings.filters = warning_filters
    content = memoryview(mmap.mmap(descriptor.detach(), 0, access=mmap.ACCESS_COPY))
    try:
        plugins.load_again(code)
        objects, variables, classes = pickle.loads(content, buffers=[content[start:end] for start, end in arrays])
    except Exception as error:
        failure = UserError(f"A loader worker cannot rebuild the dataset ({explain(error)}); set data.workers=0.")
        return [None] * count
    for name in variables.keys() & sys.modules.keys():
        vars(sys.modules[name]).update(variables[name])
    # A batch or an error of such a class goes back by its name.
    vars(sys.modules["__main__"]).update({one.__name__: one for one in classes})
    return objects


def _users_globals() -> dict[str, dict[str, Any]]:
    """The plain variables of each module that is no library's. A script or a plug-in may have set them."""
    libraries = (sys.prefix, sys.base_prefix, str(Path(__file__).parents[1]))
    found = {}
    for name, module in list(sys.modules.items()):
        variables = getattr(module, "__dict__", {})
        file = variables.get("__file__")
        if name != "__main__" and isinstance(file, str) and not file.startswith(libraries) and "-packages" not in file:
            found[name] = {key: one for key, one in variables.items() if not key.startswith("__") and _is_plain(one)}
    return found


def _is_plain(value: Any, depth: int = 4) -> bool:
    import torch

    if type(value) in (list, tuple, set, frozenset, dict):
        parts = [*value, *value.values()] if isinstance(value, dict) and len(value) < _MOST_ITEMS_IN_A_GLOBAL else value
        return depth > 0 and len(value) < _MOST_ITEMS_IN_A_GLOBAL and all(_is_plain(one, depth - 1) for one in parts)
    if isinstance(value, np.ndarray):
        return not value.dtype.hasobject
    if type(value) is torch.Tensor:
        return value.is_cpu and not value.requires_grad
    return value is None or type(value) in (bool, int, float, str, bytes) or isinstance(value, PurePath | np.generic)


class _Pickler(cloudpickle.Pickler):
    """Keeps the bytes of tensors out of the stream, as pickle does for arrays, and maps a mapped file again."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.script_classes: list[type] = []

    def reducer_override(self, value: Any) -> Any:
        import torch

        if isinstance(value, np.memmap):
            return _reduce_memmap(value)
        is_dense = type(value) is torch.Tensor and value.is_cpu and value.layout == torch.strided
        if is_dense and value.numel() >= _LEAST_SHARED_ENTRIES:
            as_bytes = value.detach().contiguous().view(-1).view(torch.uint8).numpy()
            return _tensor_from_bytes, (as_bytes, value.dtype, tuple(value.shape))
        if isinstance(value, type) and value.__module__ == "__main__":
            self.script_classes.append(value)
        # cloudpickle can send neither of these by value.
        if isinstance(value, functools.cached_property):
            return _cached_property, (value.func, value.attrname)
        if isinstance(value, functools._lru_cache_wrapper) and value.__module__ == "__main__":
            return _cached_function, (value.__wrapped__, value.cache_parameters())
        return super().reducer_override(value)


def _reduce_memmap(array: np.memmap) -> tuple[Any, ...]:
    whole: Any = array
    while isinstance(whole.base, np.memmap):
        whole = whole.base
    is_on_disk = isinstance(whole.base, mmap.mmap) and whole.mode != "c" and whole.filename is not None
    if not is_on_disk or not array.size or not Path(whole.filename).is_file():
        return np.asarray, (np.asarray(array),)
    offset = whole.offset + array.ctypes.data - whole.ctypes.data
    return _mapped_array, (whole.filename, array.shape, array.dtype, offset, array.strides)


def _mapped_array(file: str, shape: tuple[int, ...], dtype: Any, offset: int, strides: tuple[int, ...]) -> np.ndarray:
    return np.ndarray(shape, dtype, np.memmap(file, mode="r"), offset, strides)


def _tensor_from_bytes(array: np.ndarray, dtype: Any, shape: tuple[int, ...]) -> Any:
    import torch

    return torch.from_numpy(array).view(dtype).view(shape)


def _cached_property(function: Any, name: str) -> Any:
    cached = functools.cached_property(function)
    cached.attrname = name
    return cached


def _cached_function(function: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)
