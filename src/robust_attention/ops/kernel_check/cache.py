"""What has been found out about the kernels on a GPU, kept in the cache folder: checks' verdicts, and timings.

An entry holds for one GPU model, torch, Triton and source of the kernels. Each is a file of its own, so that ranks and
jobs can write at once.
"""

import logging
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch

from robust_attention.errors import UserError, explain
from robust_attention.files import cache_folder, read_json, write_json
from robust_attention.hardware import compiler_problem, triton_version
from robust_attention.hashing import digest
from robust_attention.ops.kernel_check import comparison
from robust_attention.ops.kernels.calls import Case, KernelCall, uses_tf32
from robust_attention.ops.kernels.schedules import Schedule, Tiles, schedule_for

log = logging.getLogger(__name__)


class Verdict(NamedTuple):
    problem: str | None  # as in "The kernel <problem>"
    errors: dict[str, float]


class Timings(NamedTuple):
    """The seconds of a forward and backward pass, infinite for what was not timed.

    An infinite `kernel` means that it failed at the task's full size.
    """

    schedule: Schedule  # the kernel's fastest
    kernel: float
    reference: float
    compiled_reference: float

    def reference_wins(self, compiled: bool) -> bool:
        return self.reference < self.kernel or (compiled and self.compiled_reference < self.kernel)


def check_kernel(call: KernelCall, device: torch.device, *, use_cache: bool = True) -> Verdict:
    """Compares the kernel with the reference, unless that has been done. A failure to build is tried again."""
    file = _file("check", device, call.dtype, [str(call), call.heads, call.dropout, schedule_for(call.case)])
    if use_cache and (saved := _read(file, Verdict._fields)):
        return Verdict(saved["problem"], {name: float(error) for name, error in saved["errors"].items()})
    try:
        errors = comparison.kernel_errors(call, device)
    except torch.OutOfMemoryError as error:
        raise UserError("The GPU has no memory left for even a small check; see what else runs on it.") from error
    except Exception as error:
        if _has_crashed(device):
            _write(file, Verdict(f"crashed the GPU ({explain(error)})", {})._asdict())
            raise UserError(
                f"The {call} crashed the GPU ({explain(error)}); from now on, backend=auto takes the reference."
            ) from error
        cause = compiler_problem() if device.type == "cuda" else None
        return Verdict(f"does not build ({cause or explain(error)})", {})
    worst, allowed = max(errors, key=lambda name: errors[name]), comparison.tolerance(call.dtype)
    problem = None
    if errors[worst] > allowed:
        problem = f"gives wrong results (its {worst} is off by {errors[worst]:.2%}, and {allowed:.2%} is allowed)"
    _write(file, Verdict(problem, errors)._asdict())
    return Verdict(problem, errors)


def read_timings(case: Case, device: torch.device) -> Timings | None:
    if not (saved := _read(_file("timings", device, case[1], str(case)), Timings._fields)):
        return None
    forward, backward, *rest = saved["schedule"]
    seconds = (float(saved[name]) for name in Timings._fields[1:])
    return Timings(Schedule(Tiles(*forward), Tiles(*backward), *rest), *seconds)


def write_timings(case: Case, device: torch.device, timings: Timings) -> None:
    _write(_file("timings", device, case[1], str(case)), timings._asdict())


def _has_crashed(device: torch.device) -> bool:
    """After an illegal memory access, every CUDA call of the process fails."""
    try:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
    except RuntimeError:
        return True
    return False


@cache
def source_hash() -> str:
    return digest([file.read_text(encoding="utf-8") for file in sorted(Path(__file__).parents[1].rglob("*.py"))])


def _file(kind: str, device: torch.device, dtype: torch.dtype, subject: object) -> Path:
    gpu = torch.cuda.get_device_name(device) if device.type == "cuda" else "Triton's interpreter"
    key = [gpu, torch.__version__, torch.version.cuda, triton_version(), source_hash(), uses_tf32(dtype), subject]
    return cache_folder() / "kernels" / f"{kind}-{digest(key)}.json"


def _read(file: Path, fields: tuple[str, ...]) -> dict[str, Any] | None:
    if not file.is_file():
        return None
    try:
        saved = read_json(file)
    except (UserError, OSError):
        saved = {}
    if saved.keys() != set(fields):
        log.warning("%s cannot be read, and is ignored; `robust-attention doctor` writes it again.", file)
        return None
    return saved


def _write(file: Path, content: dict[str, Any]) -> None:
    try:
        write_json(file, content)
    except OSError as error:
        log.warning(
            "What was found out about the kernels cannot be kept in %s (%s); set ROBUST_ATTENTION_CACHE to a folder "
            "that you can write to.",
            file.parent,
            error.strerror,
        )
