"""Starts loader workers from a fork server, and sends them their dataset.

A job has threads, such as Gloo's, and a fork of it can hang on a lock that one of them held. The fork server is a
fresh process that has only imported this package. This module imports no torch, so the server can start early.
"""

import mmap
import multiprocessing
import operator
import os
import pickle
import signal
import sys
import tempfile
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from multiprocessing import forkserver, reduction, resource_tracker
from types import ModuleType
from typing import Any
from unittest import mock

import cloudpickle
import numpy as np

from robust_attention.core import plugin_helpers, plugins
from robust_attention.distributed.signals import SIGNALS
from robust_attention.errors import UserError, first_line

_ALIGNMENT = 64
# Not multiprocessing's own, which the user's program may use too, and whose processes must get their signals.
_server = forkserver.ForkServer()


def start_server() -> None:
    """Returns at once. The server does its imports while this process goes on."""
    _server.set_forkserver_preload(["robust_attention.tasks"])
    variables = {"PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": "1"}
    with mock.patch.dict(os.environ, variables):
        for helper in (resource_tracker, _server):
            # A scheduler signals every process of a job. These two and the workers inherit the mask, and so live on
            # while the job saves.
            before = signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
            try:
                helper.ensure_running()
            finally:
                signal.pthread_sigmask(signal.SIG_SETMASK, before)


@contextmanager
def sending_to_workers(*objects: Any) -> Iterator[list[Any]]:
    """A stand-in for each object, for the workers that start within this block. In a worker it becomes the object.

    The objects are pickled once, and all workers map the same copy of their arrays.
    """
    start_server()
    ours = mock.patch.object(forkserver, "connect_to_new_process", _server.connect_to_new_process)
    with tempfile.TemporaryFile() as file, ours:
        package = _Package(objects, file)
        # multiprocessing would run the user's script again in each worker. Its classes are in the package instead.
        main, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
        try:
            yield [_Item(package, index) for index in range(len(objects))]
        finally:
            sys.modules["__main__"] = main


class _Pickler(cloudpickle.Pickler):
    """Pickles memory-mapped arrays and tensors as plain arrays, whose bytes pickle keeps out of its stream."""

    def reducer_override(self, value: Any) -> Any:
        import torch

        if isinstance(value, np.memmap):
            return np.asarray, (np.asarray(value),)
        if type(value) is torch.Tensor and value.is_cpu and value.layout == torch.strided and value.ndim:
            as_bytes = value.detach().contiguous().view(torch.uint8).numpy()
            return _tensor_from_bytes, (as_bytes, value.dtype)
        return super().reducer_override(value)


def _tensor_from_bytes(array: np.ndarray, dtype: Any) -> Any:
    import torch

    return torch.from_numpy(array).view(dtype)


class _Package:
    """Objects in a file, which a worker gets as an open descriptor. Unpickling this gives the objects."""

    def __init__(self, objects: Sequence[Any], file: Any) -> None:
        self._file = file
        self._arrays: list[tuple[int, int]] = []  # the start and the end of each in the file
        buffers: list[pickle.PickleBuffer] = []
        # A worker cannot import a plug-in by name, and its file may have been edited since it was loaded.
        for module in plugins.loaded_modules():
            cloudpickle.register_pickle_by_value(module)
        try:
            _Pickler(file, protocol=5, buffer_callback=buffers.append).dump(objects)
        except (pickle.PicklingError, TypeError, RuntimeError, NotImplementedError) as error:
            raise UserError(
                f"The dataset cannot be sent to the loader's workers ({first_line(error)}); "
                "open such an object on first use in __getitem__, or set data.workers=0."
            ) from error
        finally:
            for module in plugins.loaded_modules():
                cloudpickle.unregister_pickle_by_value(module)
        for buffer in buffers:
            start = file.seek(-file.tell() % _ALIGNMENT, os.SEEK_CUR)
            self._arrays.append((start, start + file.write(buffer.raw())))
        file.truncate()
        file.flush()

    def __reduce__(self) -> tuple[Any, ...]:
        filters = [one for one in warnings.filters if one[2].__module__ == "builtins"]
        process_state = dict(os.environ), filters, plugins.loaded_helpers()
        return _open_package, (reduction.DupFd(self._file.fileno()), self._arrays, *process_state)


def _open_package(
    descriptor: Any,
    arrays: list[tuple[int, int]],
    environment: dict[str, str],
    warning_filters: list[Any],
    helpers: dict[str, plugin_helpers.Helper],
) -> Any:
    """Runs in a worker, which first takes on the parts of the job's state that a fork would have inherited."""
    os.environ.clear()
    os.environ.update(environment)
    warnings.filters = warning_filters
    plugin_helpers.make_importable(helpers)
    content = memoryview(mmap.mmap(descriptor.detach(), 0, access=mmap.ACCESS_COPY))
    return pickle.loads(content, buffers=[content[start:end] for start, end in arrays])


class _Item:
    """Unpickles to one of a package's objects."""

    def __init__(self, package: _Package, index: int) -> None:
        self._place = package, index

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, self._place


def end_with_job(_worker: int) -> None:
    """A `worker_init_fn`. The worker ends when the job does, or at a SIGTERM from the job itself."""
    job = multiprocessing.parent_process()
    assert job is not None

    def wait_for_job() -> None:
        job.join()
        os._exit(0)

    def wait_for_sigterm() -> None:
        while signal.sigwaitinfo([signal.SIGTERM]).si_pid != job.pid:
            pass
        os._exit(0)

    signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)  # A fork server that died is started again without the mask.
    threading.Thread(target=wait_for_job, daemon=True).start()
    if hasattr(signal, "sigwaitinfo"):
        threading.Thread(target=wait_for_sigterm, daemon=True).start()
    else:  # macOS does not say who sent a signal.
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
