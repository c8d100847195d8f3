"""Other schedules of the kernels, beside the shipped ones: timed on a GPU, and compiled anywhere."""

import math
from collections.abc import Iterator
from functools import partial
from statistics import median
from typing import Any

import torch

from robust_attention.diagnostics.operators import (
    COMPILED,
    KERNEL,
    REFERENCE,
    Case,
    Operator,
    Trial,
    fourier_implementations,
    rpc_implementations,
    task_case,
    task_cases,
)
from robust_attention.diagnostics.setting import Setting
from robust_attention.diagnostics.timing import OFF_ITS_REFERENCE, CannotRun, Comparison, Implementation, Row, compare
from robust_attention.errors import first_line
from robust_attention.ops.fourier import fused as fourier_fused
from robust_attention.ops.kernel_check.cache import Timings
from robust_attention.ops.kernels.calls import case_of
from robust_attention.ops.kernels.schedules import Schedule, Tiles, forced, shipped_schedule
from robust_attention.ops.rpc import fused as rpc_fused

_CAPABILITIES = (80, 90)
SHIPPED, _RESIDENT = "shipped", "resident"
# Another schedule replaces the shipped one only if it leads by more than timings vary.
_CLEAR_LEAD = 0.02
_FORWARD_TILES = (Tiles(64, 64, 4, 3, 168), Tiles(64, 32, 4, 3, 128), Tiles(128, 64, 8, 3))
_BACKWARD_TILES = (Tiles(64, 32, 4, 3, 168), Tiles(64, 64, 4, 3), Tiles(128, 32, 8, 3))
_FOURIER_TILES = (Tiles(16, 16, 2, 1), Tiles(64, 32, 4, 1), Tiles(64, 64, 8, 1))


def _shipped(operator: str, dtype: torch.dtype, case: Case) -> Schedule:
    return shipped_schedule(case_of(operator, dtype, case.width, case.tokens, case.causal))


def _candidates(operator: str, shipped: Schedule) -> dict[str, Schedule]:
    """Each differs from the shipped one in one way."""
    forward, backward = (_FORWARD_TILES, _BACKWARD_TILES) if operator == "RPC" else (_FOURIER_TILES, _FOURIER_TILES)
    candidates = {
        SHIPPED: shipped,
        **{f"forward {one}": shipped._replace(forward=one) for one in forward if one != shipped.forward},
        **{f"backward {one}": shipped._replace(backward=one) for one in backward if one != shipped.backward},
    }
    if operator == "RPC":
        candidates[_RESIDENT] = shipped._replace(resident=True)
    return candidates


def _under(schedule: Schedule, trial: Trial, kernel: Operator) -> Implementation:
    from triton.runtime.errors import OutOfResources

    try:
        with forced(schedule):
            implementation = trial.implementation(KERNEL, kernel, backward=True)
    except OutOfResources as error:
        raise CannotRun(first_line(error)) from error
    assert implementation.work is not None
    return Implementation(
        forced(schedule)(implementation.clock), forced(schedule)(implementation.work), implementation.error
    )


def schedules(setting: Setting) -> Iterator[Comparison]:
    for task, case in task_cases(setting).items():
        for name, operators in (
            ("RPC", rpc_implementations(case.causal)),
            ("Fourier", fourier_implementations(case.causal)),
        ):
            trial = Trial(case, operators[REFERENCE], setting)
            candidates = _candidates(name, _shipped(name, setting.dtype, case))
            implementations = {
                title: partial(_under, one, trial, operators[KERNEL]) for title, one in candidates.items()
            }
            title = f"{name}'s schedules at {case}: forward and backward"
            yield Comparison(f"schedules/{name.lower()}/{task}", title, None, compare(implementations, setting))


def find_fastest(case: Case, dtype: torch.dtype, setting: Setting) -> tuple[Timings, list[Row]]:
    """Times RPC's kernel beside its reference: in the type of training, also other schedules and the compiler."""
    operators, shipped = rpc_implementations(case.causal), _shipped("RPC", dtype, case)
    trial, trains = Trial(case, operators[REFERENCE], setting, dtype), dtype == setting.dtype
    candidates = _candidates("RPC", shipped) if trains else {SHIPPED: shipped}
    implementations = {title: partial(_under, one, trial, operators[KERNEL]) for title, one in candidates.items()}
    references = [REFERENCE]
    if trains and setting.trainer.compilation.enabled:
        references.append(f"{REFERENCE}, {COMPILED}")
    implementations |= {name: partial(trial.implementation, name, operators[REFERENCE], True) for name in references}
    rows = compare(implementations, setting)
    seconds = {row.name: median(row.seconds) if row.seconds else math.inf for row in rows}

    # The two passes are launched apart, so what each one's best tiles save adds up.
    best, total = shipped, seconds[SHIPPED]
    for direction in ("forward", "backward"):
        name = min(
            (name for name in candidates if name.startswith(direction)), key=seconds.__getitem__, default=SHIPPED
        )
        if seconds[name] < seconds[SHIPPED] * (1 - _CLEAR_LEAD):
            best = best._replace(**{direction: getattr(candidates[name], direction)})
            total = min(seconds[name], total + seconds[name] - seconds[SHIPPED]) if total < math.inf else seconds[name]
    if seconds.get(_RESIDENT, math.inf) < total * (1 - _CLEAR_LEAD):
        best, total = candidates[_RESIDENT], seconds[_RESIDENT]
    # The schedules share their code, so a wrong result under one casts doubt on all.
    if any(OFF_ITS_REFERENCE in (row.not_run or "") for row in rows if row.name in candidates):
        total = math.inf
    return Timings(best, total, seconds[REFERENCE], seconds.get(f"{REFERENCE}, {COMPILED}", math.inf)), rows


def _launch_rpc(x: torch.Tensor, case: Case) -> None:
    masks = case.causal, None, 0.0, None
    out, _, *saved = rpc_fused.rpc_forward(x, x, torch.ones(x.shape[:3]), 4, True, *masks)
    rpc_fused.rpc_backward(out, x, *saved, *masks)


def _launch_fourier(x: torch.Tensor, case: Case) -> None:
    masks, wide = (case.causal, None, 0.0, None), x.float()
    out, normalisers = fourier_fused.fourier_forward(wide, wide, x, 0.0, *masks)
    fourier_fused.fourier_backward(out, wide, wide, x, out, normalisers, *masks)


def resources(setting: Setting) -> Iterator[dict[str, Any]]:
    """The most that any launch of a pass takes, in bfloat16 at the image model's shape."""
    from robust_attention.diagnostics.registers import compiling_for

    case = task_case("images", setting)._replace(batch=1)
    x = torch.zeros(case[:4], dtype=torch.bfloat16)
    for name, schedule, launch in (
        ("RPC", _shipped("RPC", x.dtype, case), _launch_rpc),
        ("RPC, resident", _shipped("RPC", x.dtype, case)._replace(resident=True), _launch_rpc),
        ("Fourier", _shipped("Fourier", x.dtype, case), _launch_fourier),
    ):
        for capability in _CAPABILITIES:
            with forced(schedule), compiling_for(capability) as launches:
                launch(x, case)
            for direction in ("forward", "backward"):
                own = [one._asdict() for one in launches if one.kernel.endswith(direction)]
                most = {key: max(one[key] for one in own) for key in ("registers", "spilled_bytes", "shared_bytes")}
                yield {"kernel": name, "pass": direction, "gpu": f"sm_{capability}", **most}
