"""Times other schedules of the kernels beside the shipped ones, and picks the fastest."""

import math
from collections.abc import Callable, Iterator
from functools import partial

import torch

from robust_attention.diagnostics.operators import (
    COMPILED,
    KERNEL,
    REFERENCE,
    Operator,
    OperatorInputs,
    OperatorShape,
    fourier_implementations,
    rpc_implementations,
    task_shapes,
)
from robust_attention.diagnostics.setting import Setting
from robust_attention.diagnostics.timing import (
    OFF_ITS_REFERENCE,
    Benchmark,
    CannotRun,
    Implementation,
    Measurement,
    compare,
)
from robust_attention.errors import first_line
from robust_attention.ops.kernel_check.cache import Timings
from robust_attention.ops.kernels.calls import case_of
from robust_attention.ops.kernels.schedules import Schedule, Tiles, forced, shipped_schedule

SHIPPED, _RESIDENT = "shipped", "resident"
_COMPILED_REFERENCE = f"{REFERENCE}, {COMPILED}"
# Another schedule replaces the shipped one only if it leads by more than timings vary.
_CLEAR_LEAD = 0.02
_FORWARD_TILES = (Tiles(64, 64, 4, 3, 168), Tiles(64, 32, 4, 3, 128), Tiles(128, 64, 8, 3))
_BACKWARD_TILES = (Tiles(64, 32, 4, 3, 168), Tiles(64, 64, 4, 3), Tiles(128, 32, 8, 3))
_FOURIER_TILES = (Tiles(16, 16, 2, 1), Tiles(64, 32, 4, 1), Tiles(64, 64, 8, 1))


def shipped_for(operator: str, dtype: torch.dtype, shape: OperatorShape) -> Schedule:
    return shipped_schedule(case_of(operator, dtype, shape.width, shape.tokens, shape.causal))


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


def _under(schedule: Schedule, inputs: OperatorInputs, kernel: Operator) -> Implementation:
    from triton.runtime.errors import OutOfResources

    try:
        with forced(schedule):
            implementation = inputs.implementation(KERNEL, kernel, backward=True)
    except OutOfResources as error:
        raise CannotRun(first_line(error)) from error
    assert implementation.work is not None
    return Implementation(
        forced(schedule)(implementation.clock), forced(schedule)(implementation.work), implementation.error
    )


def _implementations(
    candidates: dict[str, Schedule], inputs: OperatorInputs, kernel: Operator
) -> dict[str, Callable[[], Implementation]]:
    return {title: partial(_under, schedule, inputs, kernel) for title, schedule in candidates.items()}


def schedules(setting: Setting) -> Iterator[Benchmark]:
    for task, shape in task_shapes(setting).items():
        for name, operators in (
            ("RPC", rpc_implementations(shape.causal)),
            ("Fourier", fourier_implementations(shape.causal)),
        ):
            inputs = OperatorInputs(shape, operators[REFERENCE], setting)
            candidates = _candidates(name, shipped_for(name, setting.dtype, shape))
            rows = compare(_implementations(candidates, inputs, operators[KERNEL]), setting)
            title = f"{name}'s schedules at {shape}: forward and backward"
            yield Benchmark(f"schedules/{name.lower()}/{task}", title, None, rows)


def find_fastest(shape: OperatorShape, dtype: torch.dtype, setting: Setting) -> tuple[Timings, list[Measurement]]:
    """Times RPC's kernel beside its reference: in the type of training, also other schedules and the compiler."""
    operators, shipped = rpc_implementations(shape.causal), shipped_for("RPC", dtype, shape)
    inputs, trains = OperatorInputs(shape, operators[REFERENCE], setting, dtype), dtype == setting.dtype
    candidates = _candidates("RPC", shipped) if trains else {SHIPPED: shipped}
    references = [REFERENCE]
    if trains and setting.trainer.compilation.enabled:
        references.append(_COMPILED_REFERENCE)
    implementations = _implementations(candidates, inputs, operators[KERNEL])
    implementations |= {name: partial(inputs.implementation, name, operators[REFERENCE], True) for name in references}
    rows = compare(implementations, setting)

    seconds = {row.name: row.median for row in rows}
    best, total = _best_schedule(candidates, seconds)
    # The schedules share their code, so a wrong result under one casts doubt on all.
    if any(OFF_ITS_REFERENCE in (row.not_run or "") for row in rows if row.name in candidates):
        total = math.inf
    return Timings(best, total, seconds[REFERENCE], seconds.get(_COMPILED_REFERENCE, math.inf)), rows


def _best_schedule(candidates: dict[str, Schedule], seconds: dict[str, float]) -> tuple[Schedule, float]:
    """The fastest combination of the candidates, and its seconds."""
    # The two passes are launched apart, so what each one's best tiles save adds up.
    best, total = candidates[SHIPPED], seconds[SHIPPED]
    for direction in ("forward", "backward"):
        name = min(
            (name for name in candidates if name.startswith(direction)), key=seconds.__getitem__, default=SHIPPED
        )
        if seconds[name] < seconds[SHIPPED] * (1 - _CLEAR_LEAD):
            best = best._replace(**{direction: getattr(candidates[name], direction)})
            total = min(seconds[name], total + seconds[name] - seconds[SHIPPED]) if total < math.inf else seconds[name]
    if seconds.get(_RESIDENT, math.inf) < total * (1 - _CLEAR_LEAD):
        best, total = candidates[_RESIDENT], seconds[_RESIDENT]
    return best, total
