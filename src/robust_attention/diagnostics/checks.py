"""`doctor`'s checks on the device: `bench`'s kernels, schedules and training steps, each held to a threshold."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from robust_attention.diagnostics import schedules
from robust_attention.diagnostics.findings import FAILED, OK, SKIPPED, WARNING, Diagnosis
from robust_attention.diagnostics.operators import OperatorShape, task_shape, task_shapes
from robust_attention.diagnostics.setting import SIZES, Setting
from robust_attention.diagnostics.steps import StepCase
from robust_attention.distributed.collectives import Ranks
from robust_attention.errors import UserError, explain
from robust_attention.hardware import PRECISIONS, allowing_tf32
from robust_attention.models.blocks import describe_attention
from robust_attention.models.kernel_choice import choose_for_calls
from robust_attention.ops.kernel_check.cache import check_kernel, write_timings
from robust_attention.ops.kernel_check.comparison import tolerance
from robust_attention.ops.kernels.backends import choose_backend, recording_calls
from robust_attention.ops.kernels.calls import KernelCall, case_of
from robust_attention.training.failures import for_the_user

_TASK_NAMES = {"images": "ImageNet", "scenes": "ADE20K", "text": "WikiText-103"}
_USE_REFERENCE = "backend=auto takes the reference, and please report this"
_STEPS = 3
_LARGEST_BATCH = 8
# Between the first step's loss and the eager reference's. They draw different dropout masks.
_LOSS_TOLERANCE = 0.1


def check_kernels(setting: Setting) -> Iterator[Diagnosis]:
    """At the image model's shape. A run checks the other shapes and masks when it first uses them."""
    if (backend := choose_backend("auto", setting.device, torch.float32)).name != "triton":
        yield Diagnosis("kernels", SKIPPED, backend.reason)
        return
    _, heads, tokens, width, _ = task_shape("images", setting)
    for operator in ("RPC", "Fourier"):
        for precision, dtype in PRECISIONS.items():
            name = f"{operator} kernel in {precision}"
            with allowing_tf32(precision == "tf32"):
                call = KernelCall(operator, dtype, heads, tokens, width)
                try:
                    problem, errors = check_kernel(call, setting.device, use_cache=False)
                except UserError as error:
                    yield Diagnosis(name, FAILED, explain(error), fatal=True)
                    return
                allowed = tolerance(dtype)
            if problem:
                yield Diagnosis(name, FAILED, f"it {problem}; {_USE_REFERENCE}", errors)
            else:
                yield Diagnosis(name, OK, f"off by {max(errors.values()):.1e}, where {allowed:.0e} is allowed", errors)


def time_kernels(setting: Setting) -> Iterator[Diagnosis]:
    """In the type of training, and in float32, in which scoring runs eagerly. `auto` then takes the winners."""
    if (backend := choose_backend("auto", setting.device, torch.float32)).name != "triton":
        yield Diagnosis("speed", SKIPPED, backend.reason)
        return
    for task, shape in task_shapes(setting).items():
        for dtype in dict.fromkeys([setting.dtype, torch.float32]):
            name = f"RPC for {_TASK_NAMES[task]} in {str(dtype).removeprefix('torch.')}"
            with allowing_tf32(False):
                finding = _time_kernel(name, shape, dtype, setting)
            yield finding


def _time_kernel(name: str, shape: OperatorShape, dtype: torch.dtype, setting: Setting) -> Diagnosis:
    timings, rows = schedules.find_fastest(shape, dtype, setting)
    data = {"schedule": str(timings.schedule), "rows": [row.as_data() for row in rows]}
    problems = "; ".join(f"{row.name}: {row.not_run}" for row in rows if row.has_failed)
    if math.isinf(timings.reference):
        return Diagnosis(
            name, WARNING, f"the reference does not run ({problems or 'out of memory'}); free the GPU", data
        )
    # A tiny shape says nothing about the speed of a real one.
    is_kept = setting.size.images == SIZES["full"].images or math.isinf(timings.kernel)
    if is_kept:
        write_timings(case_of("RPC", dtype, shape.width, shape.tokens, shape.causal), setting.device, timings)
    if math.isinf(timings.kernel):
        return Diagnosis(name, FAILED, f"the kernel fails at this size ({problems}); {_USE_REFERENCE}", data)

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
        return Diagnosis(name, WARNING, f"{figures}; {outcome}. Not timed were {problems}; please report this", data)
    return Diagnosis(name, OK, f"{figures}; {outcome}", data)


def check_steps(setting: Setting) -> Iterator[Diagnosis]:
    """A few training steps of each task, on a model of two layers."""
    kind = "compiled" if setting.trainer.compilation.enabled else "eager"
    for task, title in _TASK_NAMES.items():
        model, batch = getattr(setting.size, task)
        smaller: dict[str, Any] = {task: (replace(model, depth=2), min(batch, _LARGEST_BATCH))}
        name = f"{kind} steps of {title}"
        try:
            yield _take_steps(name, task, replace(setting, size=replace(setting.size, **smaller)))
        except Exception as error:
            yield Diagnosis(name, FAILED, explain(for_the_user(error, setting.device)))


def _take_steps(name: str, task: str, setting: Setting) -> Diagnosis:
    case = StepCase(task, "rpc", setting)
    with recording_calls() as calls:
        expected = case.eager_loss()
    choose_for_calls(calls, Ranks(setting.device), compiled=setting.trainer.compilation.enabled)
    losses = torch.stack([case.step().clone() for _ in range(_STEPS)])

    fix = "train with compile=false attention.backend=reference, and please report this"
    if not losses.isfinite().all():
        return Diagnosis(name, FAILED, f"the loss is not finite; {fix}")
    if abs(losses[0].item() - expected) > _LOSS_TOLERANCE * expected:
        detail = f"the first loss is {losses[0]:.3f}, and plain PyTorch gives {expected:.3f}; {fix}"
        return Diagnosis(name, FAILED, detail)
    backends = describe_attention(case.network, setting.device, setting.dtype)
    return Diagnosis(name, OK, "; ".join([f"{_STEPS} in {setting.trainer.devices.precision}", *backends]))
