"""Checks each fused kernel in each type, and times RPC's against its reference."""

import math
from collections.abc import Iterator

import torch

from robust_attention.benchmarks import tuning
from robust_attention.benchmarks.operators import task_case, task_cases
from robust_attention.benchmarks.setting import Setting
from robust_attention.doctor.findings import FAILED, OK, SKIPPED, Finding
from robust_attention.ops.backends import choose_backend
from robust_attention.ops.calls import KernelCall, case_of
from robust_attention.ops.comparison import tolerance
from robust_attention.ops.kernel_cache import check_kernel, write_timings
from robust_attention.precision import PRECISIONS, allowing_tf32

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
                problem, errors = check_kernel(call, setting.device, use_cache=False)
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
                timings, rows = tuning.find_fastest(shape, dtype, setting)
                data = [row.as_data() for row in rows]
                if math.isinf(timings.kernel) or math.isinf(timings.reference):
                    reason = next(row.not_run for row in rows if row.not_run)
                    yield Finding(name, FAILED, f"it cannot be timed ({reason}); see the lines above", data)
                    continue
                write_timings(case_of("RPC", dtype, shape.width, shape.tokens, shape.causal), setting.device, timings)
            seconds = {"kernel": timings.kernel, "reference": timings.reference, "compiled": timings.compiled_reference}
            figures = ", ".join(f"{key} {1000 * value:.2f} ms" for key, value in seconds.items() if value < math.inf)
            if timings.reference_wins(compiled=False):
                choice = "the reference"
            elif timings.reference_wins(compiled=True):
                choice = "the reference in a compiled step, and otherwise the kernel"
            else:
                choice = "the kernel"
            yield Finding(
                name, OK, f"{figures}; auto takes {choice}", {"schedule": str(timings.schedule), "rows": data}
            )
