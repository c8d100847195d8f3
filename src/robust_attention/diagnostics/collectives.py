"""Checks that the ranks of a launcher reach each other."""

import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import distributed

from robust_attention.diagnostics.findings import FAILED, OK, SKIPPED, Finding
from robust_attention.distributed.collectives import Ranks, cpu_group
from robust_attention.distributed.env import CONNECT_TIMEOUT
from robust_attention.errors import first_line

_ELEMENTS = 2**22  # about a bucket of DDP's gradients
_HEAD_START_SECONDS = 5  # for rank 0 to report, since a launcher ends all ranks when one exits


def check_collectives(ranks: Ranks, on_hang: Callable[[Finding], None]) -> Iterator[Finding]:
    """`on_hang` is called from another thread, and must end the process: nothing interrupts a call into NCCL."""
    if ranks.count == 1:
        how = "torchrun --nproc-per-node=gpu -m robust_attention doctor"
        yield Finding("Gloo and NCCL", SKIPPED, f"this is one process; for several, run `{how}`, or use srun")
        return
    yield _all_reduce("Gloo", ranks, torch.device("cpu"), cpu_group(), "set GLOO_SOCKET_IFNAME to the nodes' network")
    if ranks.device.type != "cuda":
        yield Finding("NCCL", SKIPPED, "the ranks run on CPUs")
        return
    fix = "run with NCCL_DEBUG=INFO, and set NCCL_SOCKET_IFNAME to the nodes' network or try NCCL_P2P_DISABLE=1"
    seconds = CONNECT_TIMEOUT.read().total_seconds()
    hung = Finding("NCCL", FAILED, f"an all-reduce has not ended after {seconds:.0f} s; {fix}")
    watchdog = threading.Timer(seconds + (_HEAD_START_SECONDS if ranks.index else 0), on_hang, [hung])
    watchdog.start()
    try:
        finding = _all_reduce("NCCL", ranks, ranks.device, None, fix)
    finally:
        watchdog.cancel()
    yield finding


def _all_reduce(name: str, ranks: Ranks, device: torch.device, group: Any, fix: str) -> Finding:
    total = torch.full((_ELEMENTS,), ranks.index + 1.0, device=device)
    try:
        distributed.all_reduce(total, group=group)
        right = bool((total == ranks.count * (ranks.count + 1) / 2).all())
    except RuntimeError as error:
        return Finding(name, FAILED, f"an all-reduce fails ({first_line(error)}); {fix}")
    if not right:
        return Finding(name, FAILED, f"an all-reduce gives a wrong sum; {fix}")
    return Finding(name, OK, f"an all-reduce over {ranks.count} ranks gives the right sum")
