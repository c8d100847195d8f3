"""Joins the other ranks before anything else is done, so that every later error can be shared with them."""

import atexit
import logging
import os
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
from lightning.pytorch.plugins.environments import LightningEnvironment, TorchElasticEnvironment
from torch import Tensor, distributed

from robust_attention.distributed import signals
from robust_attention.distributed.collectives import connecting_gloo, cpu_group
from robust_attention.distributed.env import (
    CONNECT_TIMEOUT,
    LAUNCHER,
    RENDEZVOUS_FILE,
    STEP_TIMEOUT,
    DistributedEnv,
    check_timeouts,
)
from robust_attention.errors import UserError, first_line

log = logging.getLogger(__name__)

_FIRST_REMINDER_SECONDS = 30
# NCCL's watchdog aborts the process, so it waits longer: where Gloo is waiting too, our one line comes first.
_NCCL_MARGIN = timedelta(minutes=1)


@contextmanager
def joined(env: DistributedEnv | None, trainer: Mapping[str, Any]) -> Iterator[None]:
    """The group lasts for the process, since a sweep under torchrun or srun has the same ranks for every job."""
    if env is None or env.ranks == 1:
        log.info("%s.", env or "Rank 0 of 1, started without a launcher")
        yield
        return
    if not distributed.is_initialized():
        _join(env, trainer)
    atexit.unregister(distributed.destroy_process_group)
    try:
        yield
    except RuntimeError as error:
        # On CPUs, DDP's own collectives go through Gloo, whose timeout has no class of its own.
        if "gloo" in str(error) and "Timed out waiting" in str(error):
            raise STEP_TIMEOUT.error(env.rank) from error
        raise
    # Not after an error, when it would wait for ranks that never come.
    atexit.register(distributed.destroy_process_group)


def _join(env: DistributedEnv, trainer: Mapping[str, Any]) -> None:
    check_timeouts()
    os.environ.update(env.variables() | env.rendezvous() | {LAUNCHER: env.launcher})
    on_gpus = trainer.get("accelerator") != "cpu" and torch.cuda.is_available()
    with signals.ending_at_once():
        members: dict[str, Any] = {
            "store": _rendezvous(env),
            "rank": env.rank,
            "world_size": env.ranks,
        }
        if on_gpus:
            distributed.init_process_group("nccl", timeout=STEP_TIMEOUT.read() + _NCCL_MARGIN, **members)
        else:
            with connecting_gloo(env.rank):
                distributed.init_process_group("gloo", timeout=CONNECT_TIMEOUT.read(), **members)
            world: Any = distributed.group.WORLD
            world.set_timeout(STEP_TIMEOUT.read())
        cpu_group()


def _rendezvous(env: DistributedEnv) -> distributed.Store:
    """The job's store, once every rank has reached it. A late rank then does not count against the connect timeout."""
    variables, limit = os.environ, STEP_TIMEOUT.read()
    url = f"file://{variables[RENDEZVOUS_FILE]}" if RENDEZVOUS_FILE in variables else "env://"
    place = variables.get(RENDEZVOUS_FILE) or "MASTER_ADDR={MASTER_ADDR} MASTER_PORT={MASTER_PORT}".format(**variables)
    try:
        with _announced_wait(env, "this node" if RENDEZVOUS_FILE in variables else place):
            store, _, _ = next(distributed.rendezvous(url, env.rank, env.ranks, timeout=limit))
            store.set_timeout(limit)
            store = distributed.PrefixStore("robust_attention", store)
            store.set(f"started/{env.rank}", "")
            store.wait([f"started/{rank}" for rank in range(env.ranks)], limit)
    except RuntimeError as error:
        raise UserError(
            f"Rank {env.rank} did not meet the other ranks at {place} ({first_line(error)}); check that all "
            f"{env.ranks} have started and can use it. If some start late, raise {STEP_TIMEOUT.variable}."
        ) from error
    return store


@contextmanager
def _announced_wait(env: DistributedEnv, place: str) -> Iterator[None]:
    """Every rank prints its own lines, since rank 0 may be the one that never comes."""
    print(f"{env}, waits for the others at {place}.\n", end="", flush=True)
    met = threading.Event()

    def remind() -> None:
        pause = _FIRST_REMINDER_SECONDS
        while not met.wait(pause):
            pause *= 2
            print(
                f"Rank {env.rank} still waits at {place} until all {env.ranks} ranks have started. "
                "If nothing starts the others, stop it and use `srun`, `torchrun` or trainer.devices, or "
                "unset RANK and WORLD_SIZE to run alone.\n",
                end="",
                flush=True,
            )

    threading.Thread(target=remind, daemon=True).start()
    try:
        yield
    finally:
        met.set()


def cluster_plugins() -> list[Any]:
    """Lightning would take any process inside a SLURM job for one of its tasks."""
    if distributed.is_initialized() and "GROUP_RANK" in os.environ:
        return [TorchElasticEnvironment()]
    return [LightningEnvironment()]


def mean_in_rank_order(_state: object, bucket: distributed.GradBucket) -> torch.futures.Future[Tensor]:
    """A DDP hook. The library's order of addition follows its buckets, which are laid out anew after each start."""
    own = bucket.buffer()
    parts = [torch.empty_like(own) for _ in range(distributed.get_world_size())]
    work: Any = distributed.all_gather(parts, own, async_op=True)
    return work.get_future().then(lambda done: (done.wait(), sum(parts[1:], parts[0]) / len(parts))[1])
