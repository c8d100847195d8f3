"""Checks each fused kernel in each type, and times RPC's against its reference."""

import math
from collections.abc import Iterator

import torch

from robust_attention.diagnostics import schedules
from robust_attention.diagnostics.findings import FAILED, OK, SKIPPED, WARNING, Finding
from robust_attention.diagnostics.operators import Case, task_case, task_cases
from robust_attention.diagnostics.setting import SIZES, Setting
from robust_attention.diagnostics.timing import FAILED as FAILED_ROW
from robust_attention.errors import UserError, explain
from robust_attention.hardware import PRECISIONS, allowing_tf32
from robust_attention.ops.kernel_check.cache import check_kernel, write_timings
from robust_attention.ops.kernel_check.comparison import tolerance
from robust_attention.ops.kernels.backends import choose_backend
from robust_attention.ops.kernels.calls import KernelCall, case_of

TASK_NAMES = {"images": "ImageNet", "scenes": "ADE20K", "text": "WikiText-103"}
_USE_REFERENCE = "backend=auto takes the reference, and please report this"


def check_kernels(setting: Setting) -> Iterator[Finding]:
    """At the image model's shape. A run checks the other shapes and masks when it first uses them."""
    if (backend := choose_backend("auto", setting.device, torch.float32)).name != "triton":
        yield Finding("kernels", SKIPPED, backend.reason)
        return
    _, heads, tokens, width, _ = task_case("images", setting)
    for operator in ("RPC", "Fourier"):
        for precision, dtype in PRECISIONS.items():
            name = f"{operator} kernel in {precision}"
            with allowing_tf32(precision == "tf32"):
                call = KernelCall(operator, dtype, heads, tokens, width)
                try:
                    problem, errors = check_kernel(call, setting.device, use_cache=False)
                except UserError as error:
                    yield Finding(name, FAILED, explain(error), fatal=True)
                    return
                allowed = tolerance(dtype)
            if problem:
                yield Finding(name, FAILED, f"it {problem}; {_USE_REFERENCE}", errors)
            else:
                yield Finding(name, OK, f"off by {max(errors.values()):.1e}, where {allowed:.0e} is allowed", errors)


def time_kernels(setting: Setting) -> Iterator[Finding]:
    """In the type of training, and in float32, in which scoring runs eagerly. `auto` then takes the winners."""
    if (backend := choose_backend("auto", setting.device, torch.float32)).name != "triton":
        yield Finding("speed", SKIPPED, backend.reason)
        return
    for task, shape in task_cases(setting).items():
        for dtype in dict.fromkeys([setting.dtype, torch.float32]):
            name = f"RPC for {TASK_NAMES[task]} in {str(dtype).removeprefix('torch.')}"
            with allowing_tf32(False):
                finding = _time_kernel(name, shape, dtype, setting)
            yield finding


def _time_kernel(name: str, shape: Case, dtype: torch.dtype, setting: Setting) -> Finding:
    timings, rows = schedules.find_fastest(shape, dtype, setting)
    data = {"schedule": str(timings.schedule), "rows": [row.as_data() for row in rows]}
    problems = "; ".join(f"{row.name}: {row.not_run}" for row in rows if (row.not_run or "").startswith(FAILED_ROW))
    if math.isinf(timings.reference):
        return Finding(name, WARNING, f"the reference does not run ({problems or 'out of memory'}); free the GPU", data)
    # A tiny shape says nothing about the speed of a real one.
    is_kept = setting.size.images == SIZES["full"].images or math.isinf(timings.kernel)
    if is_kept:
        write_timings(case_of("RPC", dtype, shape.width, shape.tokens, shape.causal), setting.device, timings)
    if math.isinf(timings.kernel):
        return Finding(name, FAILED, f"the kernel fails at this size ({problems}); {_USE_REFERENCE}", data)

    seconds = {"kernel": timings.kernel, "reference": timings.reference, "compiled": timings.compiled_reference}
    figures = ", ".join(f"{key} {1000 * value:.2f} ms" for key, value in seconds.items() if value < math.inf)
    if not is_kept:
        outcome = "auto ignores timings at this size"
    elif timings.reference_wins(compiled=False):
        outcome = "auto takes the reference"
    elif timings.reference_wins(compiled=True):
        outcome = "auto takes the reference in a compiled step, and otherwise the kernel"
    else:
        outcome = "auto takes the kernel"
    if problems:
        return Finding(name, WARNING, f"{figures}; {outcome}. Not timed were {problems}; please report this", data)
    return Finding(name, OK, f"{figures}; {outcome}", data)
