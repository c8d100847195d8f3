"""Runs the doctor's checks, and keeps their findings in a JSON file as they come."""

import logging
import os
import platform
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from robust_attention.diagnostics import checks, machine
from robust_attention.diagnostics.findings import FAILED, SKIPPED, STATUSES, Diagnosis
from robust_attention.diagnostics.setting import setting_here
from robust_attention.distributed.collectives import Ranks
from robust_attention.distributed.env import DistributedEnv
from robust_attention.distributed.process_group import joined
from robust_attention.errors import UserError, explain
from robust_attention.hardware import environment, now, triton_version
from robust_attention.runs.folder import write_versioned

log = logging.getLogger(__name__)

_ON_THE_DEVICE = {"kernels": checks.check_kernels, "speed": checks.time_kernels, "steps": checks.check_steps}
PARTS = ("system", "ranks", *_ON_THE_DEVICE)
_ROUNDS = 3
_REST_SKIPPED = Diagnosis("the other checks", SKIPPED, "mend what failed above, and run this again")
# The variables that steer the GPU's libraries. No others go into the file, since they may hold secrets.
_VARIABLES = ("CUDA_VISIBLE_DEVICES", "NCCL_", "GLOO_", "TORCH_NCCL_", "PYTORCH_CUDA_ALLOC_CONF", "TRITON_INTERPRET")


def run_doctor(parts: Sequence[str], out: Path, size: str = "auto", compile: bool | str = "auto") -> list[Diagnosis]:
    """Under a launcher every rank checks its own GPU, and rank 0 reports the worst finding of each line."""
    report: dict[str, Any] = {"started": now(), "machine": _describe_machine(), "findings": []}
    findings: list[Diagnosis] = []
    env, clock = DistributedEnv.given(), time.monotonic()

    def record(finding: Diagnosis) -> None:
        nonlocal clock
        findings.append(finding)
        log.info("%s", finding)
        seconds, clock = time.monotonic() - clock, time.monotonic()
        report["findings"].append(finding._asdict() | {"seconds": round(seconds, 1)})
        if env is None or env.rank == 0:
            write_versioned(out, report)

    def record_and_exit(finding: Diagnosis) -> None:
        record(finding)
        log.info("The findings are in %s.", out)
        os._exit(1)

    with ExitStack() as stack:
        try:
            stack.enter_context(joined(env, {}))
        except UserError as error:
            if "system" in parts:
                for finding in machine.check_system():
                    record(finding)
            record(Diagnosis("Gloo and NCCL", FAILED, explain(error)))
            record(_REST_SKIPPED)
            return findings
        ranks = Ranks.of_job()
        for own in _check(parts, ranks, size, compile, record_and_exit):
            of_ranks = ranks.all_gather(lambda own=own: own)  # type: ignore[misc]
            record(_worst(of_ranks))
            if any(finding.fatal for finding in of_ranks):
                record(_REST_SKIPPED)
                break
    return findings


def _worst(of_ranks: Sequence[Diagnosis]) -> Diagnosis:
    """The finding that stands for all ranks: the first of the worst status."""
    rank = max(range(len(of_ranks)), key=lambda index: STATUSES.index(of_ranks[index].status))
    finding = of_ranks[rank]
    return finding._replace(detail=f"on rank {rank}, {finding.detail}") if rank else finding


def _check(
    parts: Sequence[str], ranks: Ranks, size: str, compile: bool | str, on_hang: Callable[[Diagnosis], None]
) -> Iterator[Diagnosis]:
    found = list(machine.check_system())
    unusable = [finding for finding in found if finding.status == FAILED and finding.name in ("driver", "GPUs")]
    yield from found if "system" in parts or any(ranks.all_gather(lambda: unusable)) else []
    if any(ranks.all_gather(lambda: unusable)):
        yield _REST_SKIPPED
        return

    if size == "auto" and not torch.cuda.is_available():
        size = "smoke"
    env = DistributedEnv.given()
    with setting_here(size, compile, rounds=_ROUNDS, gpu=env.local_rank if env else 0) as (_, setting):
        if "ranks" in parts:
            yield from machine.check_collectives(Ranks.current(setting.device), on_hang)
        for part, check in _ON_THE_DEVICE.items():
            if part in parts:
                yield from check(setting)


def _describe_machine() -> dict[str, Any]:
    versions = environment(torch.device("cpu"))
    versions["versions"] |= {"triton": triton_version(), "cuda": torch.version.cuda, "driver": machine.driver_version()}
    variables = {name: value for name, value in os.environ.items() if name.startswith(_VARIABLES)}
    return versions | {"platform": platform.platform(), "variables": variables}
