"""Data loaders, and how many workers they get."""

import copy
import signal
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from threading import current_thread, main_thread
from typing import Any, Literal

import torch
from torch.utils.data import DataLoader, Dataset
from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter

from robust_attention.data.workers import sending_to_workers, start_worker
from robust_attention.distributed.env import LOADER_TIMEOUT, cores_per_rank
from robust_attention.errors import UserError
from robust_attention.options import CountOrZero, require

_MOST_WORKERS = 16


def count_workers(workers: int | str, device: torch.device, processes: int) -> int:
    """`auto` shares this machine's cores among its `processes`. A model on the CPU needs them itself."""
    require("data.workers", workers, CountOrZero | Literal["auto"])
    if isinstance(workers, int):
        return workers
    share = cores_per_rank(processes)
    return min(_MOST_WORKERS, share // 4 if device.type == "cpu" else max(share - 1, 1))


class TimedLoader(DataLoader[Any]):
    """Counts the seconds for which its reader has waited, and turns a dead or silent worker into one line."""

    waited = 0.0

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        return self._timed(super().__iter__())

    def _get_iterator(self) -> Any:
        if not self.num_workers:
            return super()._get_iterator()
        with sending_to_workers(self.dataset, self.collate_fn) as (dataset, collate), _keeping_sigchld_handler():
            loader = copy.copy(self)
            vars(loader).update(dataset=dataset, collate_fn=collate)  # DataLoader refuses to set these.
            return _WorkerIterator(loader)

    def _timed(self, batches: Iterator[Any]) -> Iterator[Any]:
        asked = time.monotonic()
        with _explaining_dead_workers():
            for batch in batches:
                self.waited += time.monotonic() - asked
                yield batch
                asked = time.monotonic()


class _WorkerIterator(_MultiProcessingDataLoaderIter):
    """Gives up on a silent worker. With DataLoader's own `timeout`, a dead one would be noticed only as late."""

    def _get_data(self) -> Any:
        self._deadline = time.monotonic() + LOADER_TIMEOUT.read().total_seconds()
        return super()._get_data()

    def _try_get_data(self, *timeout: float) -> Any:
        has_data, data = super()._try_get_data(*timeout)
        if has_data or time.monotonic() < self._deadline:
            return has_data, data
        for worker in self._workers:
            worker.kill()
        due = self._task_info.get(self._rcvd_idx)  # None at the start of an epoch
        name = f"Loader worker {due[0]} (pid {self._workers[due[0]].pid})" if due else "A loader worker"
        raise UserError(
            f"{name} delivered nothing for {LOADER_TIMEOUT.read().total_seconds():.0f} s. Check that the data can "
            f"be read, and run the job again; if loading is only slow, raise {LOADER_TIMEOUT.variable}."
        )


@contextmanager
def _keeping_sigchld_handler() -> Iterator[None]:
    """PyTorch installs a handler for good, which is of no use here: the workers are the fork server's children."""
    handler = signal.getsignal(signal.SIGCHLD)
    try:
        yield
    finally:
        if current_thread() is main_thread():
            signal.signal(signal.SIGCHLD, handler)


@contextmanager
def _explaining_dead_workers() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, OSError, EOFError) as error:
        # A batch that a dead worker had queued cannot be fetched from it any more.
        frames = traceback.extract_tb(error.__traceback__)
        is_unfetched = not isinstance(error, RuntimeError) and any(one.name == "rebuild_storage_fd" for one in frames)
        if not is_unfetched and not str(error).startswith(("DataLoader worker (pid", "Pin memory thread exited")):
            raise
        raise UserError(
            "A loader worker was killed, most often for lack of memory or of shared memory (/dev/shm); "
            "lower data.workers or give the job more, and run it again."
        ) from error


class FailedBatch:
    """Stands in for a batch that could not be loaded."""

    def __init__(self, error: Exception) -> None:
        self.error = error


class TrainingLoader(TimedLoader):
    """Yields an error as a `FailedBatch` instead of raising it, so that all ranks can save before the run ends."""

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        try:
            with _explaining_dead_workers():
                return self._until_error(super().__iter__())
        except Exception as error:
            return iter([FailedBatch(error)])

    def _until_error(self, batches: Iterator[Any]) -> Iterator[Any]:
        try:
            yield from batches
        except Exception as error:
            yield FailedBatch(error)


class ValidationLoader(TrainingLoader):
    """Ends early at an error, and keeps it in `error`."""

    error: Exception | None = None

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        return self._without_failure(super().__iter__())

    def _without_failure(self, batches: Iterator[Any]) -> Iterator[Any]:
        for batch in batches:
            if isinstance(batch, FailedBatch):
                self.error = batch.error
            else:
                yield batch


def make_loader(
    dataset: Dataset[Any],
    order: Iterable[Any] | None,
    batch_size: int | None,
    workers: int,
    device: torch.device,
    *,
    reused: bool = False,
    collate: Callable[[Any], Any] | None = None,
    kind: type[TimedLoader] = TimedLoader,
) -> TimedLoader:
    return kind(
        dataset,
        batch_size,
        sampler=order,
        num_workers=workers,
        collate_fn=collate,
        pin_memory=device.type == "cuda",
        multiprocessing_context="forkserver" if workers else None,
        worker_init_fn=start_worker,
        persistent_workers=reused and workers > 0,
    )
