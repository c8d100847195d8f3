"""Decides, before a model is trained or scored, which of its fused kernels it may use."""

import copy
import logging
import math
from functools import partial

import torch

from robust_attention.attention import Variant
from robust_attention.distributed.collectives import Ranks
from robust_attention.errors import UserError
from robust_attention.models import Model
from robust_attention.ops.kernel_check.cache import check_kernel, read_timings
from robust_attention.ops.kernels import backends, schedules
from robust_attention.ops.kernels.calls import Case, KernelCall

log = logging.getLogger(__name__)


def choose_kernels(
    model: Model, ranks: Ranks, dtype: torch.dtype, *, training: bool, compiled: bool = False, alone: bool = True
) -> None:
    """Checks each kernel that the model would call, and has `auto` avoid those that fail, or that lost in `doctor`.

    Every rank must call this, and all take the reference if one does. The model and the random state stay as they are.

    Args:
        dtype: that of autocast, or float32.
        training: whether the model also runs in training mode, which has dropout.
        compiled: whether the reference would run under `torch.compile`.
        alone: false if an earlier model is still in use, so that what it avoids stays avoided.
    """
    calls = ranks.run_and_sync_errors(partial(_kernel_calls, model, ranks.device, dtype, training))
    choose_for_calls(calls, ranks, compiled=compiled, alone=alone)


def choose_for_calls(calls: dict[KernelCall, str], ranks: Ranks, *, compiled: bool, alone: bool = True) -> None:
    """`choose_kernels` for calls that have been recorded, each with the backend that it asks for."""
    timings = {call.case: read_timings(call.case, ranks.device) for call in calls}
    for case, timed in timings.items():
        if alone:
            backends.avoided.pop(case, None)
        schedules.tuned.pop(case, None)
        if timed is not None:
            schedules.tuned[case] = timed.schedule

    # A kernel that `doctor` saw fail at full size goes on to `_failures`, which says so.
    working = {case: timed for case, timed in timings.items() if timed is not None and math.isfinite(timed.kernel)}
    slower = {case for case, timed in working.items() if timed.reference_wins(compiled)}
    for case in set().union(*ranks.all_gather(lambda: slower)):
        backends.avoided[case] = "doctor found it faster than the kernel on this GPU"

    wanted = {call: asked for call, asked in calls.items() if asked == "triton" or call.case not in backends.avoided}
    for rank, failures in enumerate(ranks.all_gather(partial(_failures, wanted, ranks.device))):
        where = f" on rank {rank}" if rank else ""
        for case, failure in failures.items():
            if case not in backends.avoided:
                backends.avoided[case] = f"the {failure}{where}"
                log.warning("The %s%s, so the reference is used; `robust-attention doctor` says more.", failure, where)


def _kernel_calls(model: Model, device: torch.device, dtype: torch.dtype, training: bool) -> dict[KernelCall, str]:
    """Runs a copy of the model on one sample, which also finds the calls that a plug-in makes."""
    has_variants = any(isinstance(module, Variant) for module in model.modules())
    if not has_variants or not backends.can_run_kernels(device):
        return {}
    twin = copy.deepcopy(model).to(device)
    with (
        torch.random.fork_rng([device] if device.type == "cuda" else [], device_type="cuda"),
        torch.autocast(device.type, dtype, enabled=dtype != torch.float32),
        torch.no_grad(),
        backends.recording_calls() as calls,
    ):
        twin.eval().run_example(device)
        if training:
            twin.train().run_example(device)
    return calls


def _failures(calls: dict[KernelCall, str], device: torch.device) -> dict[Case, str]:
    failures = {}
    for call, requested in calls.items():
        timed = read_timings(call.case, device)
        if timed is not None and math.isinf(timed.kernel):
            problem: str | None = "failed at full size in `doctor speed`"
        else:
            problem = check_kernel(call, device).problem
        if problem:
            if requested == "triton":
                raise UserError(f"The {call} {problem}; use attention.backend=auto or reference.")
            failures[call.case] = f"{call} {problem}"
    return failures
