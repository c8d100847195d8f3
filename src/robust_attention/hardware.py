"""Precisions, why a GPU cannot be used, and the software and hardware that a number came from."""

import importlib
import importlib.util
import os
import platform
import re
import shutil
import sysconfig
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from robust_attention.errors import UserError, first_line
from robust_attention.version import VERSION, code_version

# The type of autocast. `tf32` is float32 whose matrix products and convolutions run on tensor cores.
PRECISIONS = {
    "32-true": torch.float32,
    "tf32": torch.float32,
    "bf16-mixed": torch.bfloat16,
    "16-mixed": torch.float16,
}


@contextmanager
def allowing_tf32(allowed: bool) -> Iterator[None]:
    """Switches TF32 on or off for matrix products and for convolutions, where PyTorch has it on by default."""
    # PyTorch has an older and a newer set of switches. Libraries read both, and the older ones raise once the two
    # disagree. So both are set, and the older ones are restored only if they could be read.
    backends: Any = torch.backends
    older: dict[str, Any] = {"matmul": "highest", "cudnn": True}
    with suppress(RuntimeError):
        older["matmul"] = torch.get_float32_matmul_precision()
    with suppress(RuntimeError):
        older["cudnn"] = backends.cudnn.allow_tf32
    overall, backends.fp32_precision = backends.fp32_precision, "none"
    switches = backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn, backends.mkldnn.matmul
    newer = [switch.fp32_precision for switch in switches]
    _set_older_switches("high" if allowed else "highest", allowed)
    for switch in switches:
        switch.fp32_precision = "tf32" if allowed else "ieee"
    try:
        yield
    finally:
        _set_older_switches(**older)
        for switch, precision in zip(switches, newer, strict=True):
            switch.fp32_precision = precision
        backends.fp32_precision = overall


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    """Autocast to `dtype`, which float32 switches off."""
    return torch.autocast(device.type, dtype, enabled=dtype != torch.float32)


@contextmanager
def own_grad_mode() -> Iterator[None]:
    """Switches off a caller's `inference_mode`, `no_grad` and autocast, on which no result may depend."""
    with ExitStack() as stack:
        if torch.is_inference_mode_enabled():
            stack.enter_context(torch.inference_mode(False))
        for device in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
            stack.enter_context(torch.autocast(device, enabled=False))
        with torch.enable_grad():
            yield


def _set_older_switches(matmul: str, cudnn: bool) -> None:
    torch.set_float32_matmul_precision(matmul)
    torch.backends.cudnn.allow_tf32 = cudnn


_CUDA_12 = "install PyTorch's CUDA 12 build, as the README shows"
# The oldest driver that runs each major version of CUDA.
_OLDEST_DRIVERS = {"12": 525, "13": 580}


def driver_problem() -> str | None:
    """For a machine that is meant to have a GPU."""
    if torch.version.cuda is None:
        return f"PyTorch {torch.__version__} was built without CUDA; install its default build from PyPI."
    try:
        torch.cuda.init()
    except RuntimeError as error:
        major = torch.version.cuda.partition(".")[0]
        driver = f"NVIDIA driver {_OLDEST_DRIVERS[major]} or later" if major in _OLDEST_DRIVERS else "a recent driver"
        cause = first_line(error).partition(". ")[0]
        fix = "check that nvidia-smi works, and update the driver" + (f" or {_CUDA_12}" if major != "12" else "")
        return f"CUDA does not start ({cause}). This PyTorch is built for CUDA {major}, which needs {driver}; {fix}."
    return None


def architecture_problem(device: torch.device) -> str | None:
    """Machine code runs on later GPUs of its own major version, and PTX on all later ones."""
    gpu, built = torch.cuda.get_device_properties(device), torch.cuda.get_arch_list()
    own = 10 * gpu.major + gpu.minor
    targets = [(kind, int(number)) for kind, number in re.findall(r"(sm|compute)_(\d+)", " ".join(built))]
    if not targets or any(n <= own and (kind == "compute" or n // 10 == gpu.major) for kind, n in targets):
        return None
    fix = _CUDA_12 if own < min(n for _, n in targets) else "install a build for a later CUDA"
    return f"The {gpu.name} is sm_{own}, and this PyTorch has code for {', '.join(built)}; {fix}."


def compiler_problem() -> str | None:
    """Triton builds a small C module for its kernels, and so for every compiled step on a GPU."""
    if named := os.environ.get("CC"):
        if shutil.which(named) is None:
            return f"CC is {named}, which is no program here, and Triton needs a C compiler; unset CC, or correct it"
    elif not (shutil.which("gcc") or shutil.which("clang")):
        return "Triton needs a C compiler, and there is none; install gcc, or set CC"
    if not Path(sysconfig.get_config_var("INCLUDEPY"), "Python.h").is_file():
        return "Triton needs Python's C headers, and there are none; install them, as the package python3-dev"
    return None


_PACKAGES = ("torch", "torchvision", "timm", "lightning", "numpy", "pillow")


def environment(device: torch.device) -> dict[str, Any]:
    libraries = {name: version(name) for name in _PACKAGES}
    return {
        "versions": {"python": platform.python_version(), "robust-attention": VERSION, **libraries},
        "commit": code_version().commit,
        "source": code_version().source,
        "hardware": hardware_name(device),
    }


def triton_version() -> str | None:
    """Asks the module, because some builds of PyTorch ship it under another package name."""
    if importlib.util.find_spec("triton") is None:
        return None
    import triton

    return triton.__version__


def now() -> str:
    """Sorts as text."""
    return datetime.now(UTC).isoformat(timespec="microseconds")


def hardware_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    if device.type == "cpu":
        return f"CPU ({platform.machine()}, {torch.get_num_threads()} threads)"
    return device.type


def require_opencv(user: str) -> None:
    """`user` is what needs it, such as "suite=corruptions"."""
    try:
        importlib.import_module("cv2")
    except ImportError as error:
        raise UserError(
            f"{user} needs OpenCV, which does not load ({first_line(error)}); get its build for servers with "
            "`pip install --force-reinstall --no-deps opencv-python-headless`."
        ) from error
