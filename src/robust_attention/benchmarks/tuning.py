"""Other schedules of the kernels, beside the shipped ones: timed on a GPU, and compiled anywhere."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from robust_attention.benchmarks.operators import (
    KERNEL,
    REFERENCE,
    Case,
    Operator,
    Trial,
    fourier_rivals,
    rpc_rivals,
    task_cases,
)
from robust_attention.benchmarks.setting import Setting
from robust_attention.benchmarks.timing import CannotRun, Comparison, Rival, compare
from robust_attention.errors import first_line
from robust_attention.ops import fourier_fused, rpc_fused
from robust_attention.ops.schedules import Schedule, Tiles, forced, fourier_schedule, rpc_schedule

_CAPABILITIES = (80, 90)
_RPC_TILES = (
    Tiles(32, 32),
    Tiles(64, 32),
    Tiles(64, 64),
    Tiles(64, 64, stages=3),
    Tiles(128, 32, 8),
    Tiles(128, 64, 8),
)
_FOURIER_TILES = (Tiles(16, 16, 2, 1), Tiles(64, 32, 4, 1), Tiles(64, 64, 8, 1))


def _candidates(shipped: Schedule, tiles: tuple[Tiles, ...]) -> dict[str, Schedule]:
    """Each differs from the shipped one in one respect."""
    return {
        "shipped": shipped,
        **{f"forward {one}": shipped._replace(forward=one) for one in tiles if one != shipped.forward},
        **{f"backward {one}": shipped._replace(backward=one) for one in tiles if one != shipped.backward},
    }


def _under(schedule: Schedule, trial: Trial, kernel: Operator) -> Rival:
    from triton.runtime.errors import OutOfResources

    try:
        with forced(schedule):
            rival = trial.rival(KERNEL, kernel, backward=True)
    except OutOfResources as error:
        raise CannotRun(first_line(error)) from error
    assert rival.work is not None
    return Rival(forced(schedule)(rival.clock), forced(schedule)(rival.work), rival.error)


def schedules(setting: Setting) -> Iterator[Comparison]:
    for task, case in task_cases(setting).items():
        shipped = rpc_schedule(torch.empty(case.width, dtype=setting.dtype))
        others = {"resident": shipped._replace(resident=True), "float32 sums": shipped._replace(narrow_sums=False)}
        for name, operators, candidates in (
            ("RPC", rpc_rivals(case.causal), _candidates(shipped, _RPC_TILES) | others),
            ("Fourier", fourier_rivals(case.causal), _candidates(fourier_schedule(), _FOURIER_TILES)),
        ):
            trial = Trial(case, operators[REFERENCE], setting)
            rivals = {title: partial(_under, one, trial, operators[KERNEL]) for title, one in candidates.items()}
            title = f"{name}'s schedules at {case}: forward and backward"
            yield Comparison(f"schedules/{name.lower()}/{task}", title, None, compare(rivals, setting))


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
    from robust_attention.benchmarks.registers import compiling_for

    case = task_cases(setting)["images"]._replace(batch=1)
    x = torch.zeros(case[:4], dtype=torch.bfloat16)
    for name, schedule, launch in (
        ("RPC", rpc_schedule(x), _launch_rpc),
        ("RPC, resident", rpc_schedule(x)._replace(resident=True), _launch_rpc),
        ("Fourier", fourier_schedule(), _launch_fourier),
    ):
        for capability in _CAPABILITIES:
            with forced(schedule), compiling_for(capability) as launches:
                launch(x, case)
            for direction in ("forward", "backward"):
                own = [one._asdict() for one in launches if one.kernel.endswith(direction)]
                most = {key: max(one[key] for one in own) for key in ("registers", "spilled_bytes", "shared_bytes")}
                yield {"kernel": name, "pass": direction, "gpu": f"sm_{capability}", **most}
