"""`doctor`'s checks of the machine: the driver, GPUs, compiler, cores, shared memory, caches, and the ranks' links."""

import os
import shutil
import subprocess
import sysconfig
import tempfile
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import distributed

from robust_attention.diagnostics.findings import FAILED, OK, SKIPPED, WARNING, Diagnosis
from robust_attention.distributed.collectives import Ranks, cpu_group
from robust_attention.distributed.env import CONNECT_TIMEOUT, DistributedEnv, cores_per_rank
from robust_attention.errors import first_line
from robust_attention.files import cache_folder
from robust_attention.hardware import architecture_problem, compiler_problem, driver_problem

_GIB = 2**30
_CORES_FOR_A_GPU = 8
# Eight loader workers keep two batches each, of 256 images of 224 × 224 bytes, for training and for validation.
_SHARED_BYTES_FOR_A_GPU = 8 * 2 * 2 * 256 * 3 * 224 * 224
_CACHE_BYTES = _GIB
_SHARED_MEMORY = Path("/dev/shm")
_REDUCED_ELEMENTS = 2**22  # about a bucket of DDP's gradients
_HEAD_START_SECONDS = 5  # for rank 0 to report, since a launcher ends all ranks when one exits


def check_system() -> Iterator[Diagnosis]:
    driver = _driver()
    yield driver
    gpus = torch.cuda.device_count() if driver.status == OK else 0
    env = DistributedEnv.given()
    ranks_here = env.per_node if env else max(gpus, 1)
    yield _architecture(gpus)
    yield _compiler(gpus)
    yield _cores(gpus, ranks_here)
    yield _shared_memory(ranks_here)
    yield _cache(gpus)


def driver_version() -> str | None:
    """None where there is no NVIDIA driver."""
    if shutil.which("nvidia-smi") is None:
        return None
    command = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    done = subprocess.run(command, capture_output=True, text=True)
    return done.stdout.partition("\n")[0] if done.returncode == 0 else None


def _driver() -> Diagnosis:
    driver, wheel = driver_version(), f"PyTorch {torch.__version__}"
    if torch.cuda.device_count() == 0:
        if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
            return Diagnosis("driver", SKIPPED, f"CUDA_VISIBLE_DEVICES hides all GPUs, so {wheel} runs on the CPU")
        if driver is None:
            return Diagnosis("driver", SKIPPED, f"there is no NVIDIA GPU, so {wheel} runs on the CPU")
    if problem := driver_problem():
        return Diagnosis("driver", FAILED, f"version {driver or 'unknown'}. {problem}")
    return Diagnosis("driver", OK, f"version {driver or 'unknown'} runs {wheel}, built for CUDA {torch.version.cuda}")


def _architecture(gpus: int) -> Diagnosis:
    if not gpus:
        return Diagnosis("GPUs", SKIPPED, "none can be used")
    for index in range(gpus):
        if problem := architecture_problem(torch.device("cuda", index)):
            return Diagnosis("GPUs", FAILED, problem)
    found = [torch.cuda.get_device_properties(index) for index in range(gpus)]
    names = [f"{gpu.name} (sm_{gpu.major}{gpu.minor}, {gpu.total_memory / _GIB:.0f} GiB)" for gpu in found]
    detail = ", ".join(f"{names.count(name)} × {name}" for name in dict.fromkeys(names))
    if min(gpu.major for gpu in found) < 8:
        return Diagnosis("GPUs", WARNING, f"{detail} trains eagerly in float16; the fused kernels need sm_80 or later")
    return Diagnosis("GPUs", OK, detail)


def _compiler(gpus: int) -> Diagnosis:
    """Builds a file as Triton does, since a compiler can be there and broken."""
    if not gpus:
        return Diagnosis("C compiler", SKIPPED, "only Triton needs one, on a GPU")
    if problem := compiler_problem():
        return Diagnosis("C compiler", FAILED, problem)
    program = os.environ.get("CC") or shutil.which("gcc") or "clang"
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "probe.c")
        source.write_text("#include <Python.h>\n")
        options = "-shared", "-fPIC", f"-I{sysconfig.get_config_var('INCLUDEPY')}", "-o", f"{folder}/probe.so"
        done = subprocess.run([program, str(source), *options], capture_output=True, text=True)
    if done.returncode:
        cause = done.stderr.strip().partition("\n")[0] or f"exit code {done.returncode}"
        return Diagnosis("C compiler", FAILED, f"{program} builds no Python module ({cause}); set CC to one that does")
    return Diagnosis("C compiler", OK, program)


def _cores(gpus: int, ranks_here: int) -> Diagnosis:
    cores = cores_per_rank(ranks_here)
    if not gpus:
        return Diagnosis("cores", OK, f"{cores} for each process")
    if cores < _CORES_FOR_A_GPU:
        fix = f"ask for {_CORES_FOR_A_GPU} to 12, under SLURM with --cpus-per-task"
        return Diagnosis("cores", WARNING, f"{cores} for each GPU, which will wait for images; {fix}")
    return Diagnosis("cores", OK, f"{cores} for each GPU")


def _shared_memory(ranks_here: int) -> Diagnosis:
    if not _SHARED_MEMORY.is_dir():
        return Diagnosis("shared memory", SKIPPED, f"this system has no {_SHARED_MEMORY}")
    free, needed = shutil.disk_usage(_SHARED_MEMORY).free, ranks_here * _SHARED_BYTES_FOR_A_GPU
    detail = f"{free / _GIB:.1f} GiB free in {_SHARED_MEMORY}"
    if free < needed:
        fix = "give Docker --ipc=host or --shm-size, or lower data.workers"
        return Diagnosis("shared memory", WARNING, f"{detail}, and ImageNet's loaders take {needed / _GIB:.1f}; {fix}")
    return Diagnosis("shared memory", OK, detail)


def _cache(gpus: int) -> Diagnosis:
    folders = {"ROBUST_ATTENTION_CACHE": cache_folder()}
    if gpus:
        home = Path(os.environ.get("TRITON_HOME") or Path.home())
        folders["TRITON_CACHE_DIR"] = Path(os.environ.get("TRITON_CACHE_DIR") or home / ".triton" / "cache")
    for variable, folder in folders.items():
        fix = f"set {variable} to another folder"
        try:
            folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
        except OSError as error:
            return Diagnosis(
                "cache", FAILED, f"{folder} cannot be written ({error.strerror or first_line(error)}); {fix}"
            )
        if (free := shutil.disk_usage(folder).free) < _CACHE_BYTES:
            return Diagnosis("cache", WARNING, f"{folder} has only {free / _GIB:.1f} GiB free; {fix}")
    return Diagnosis("cache", OK, " and ".join(map(str, folders.values())))


def check_collectives(ranks: Ranks, on_hang: Callable[[Diagnosis], None]) -> Iterator[Diagnosis]:
    """`on_hang` is called from another thread, and must end the process: nothing interrupts a call into NCCL."""
    if ranks.count == 1:
        how = "torchrun --nproc-per-node=gpu -m robust_attention doctor"
        yield Diagnosis("Gloo and NCCL", SKIPPED, f"this is one process; for several, run `{how}`, or use srun")
        return
    yield _all_reduce("Gloo", ranks, torch.device("cpu"), cpu_group(), "set GLOO_SOCKET_IFNAME to the nodes' network")
    if ranks.device.type != "cuda":
        yield Diagnosis("NCCL", SKIPPED, "the ranks run on CPUs")
        return
    fix = "run with NCCL_DEBUG=INFO, and set NCCL_SOCKET_IFNAME to the nodes' network or try NCCL_P2P_DISABLE=1"
    seconds = CONNECT_TIMEOUT.read().total_seconds()
    hung = Diagnosis("NCCL", FAILED, f"an all-reduce has not ended after {seconds:.0f} s; {fix}")
    watchdog = threading.Timer(seconds + (_HEAD_START_SECONDS if ranks.index else 0), on_hang, [hung])
    watchdog.start()
    try:
        finding = _all_reduce("NCCL", ranks, ranks.device, None, fix)
    finally:
        watchdog.cancel()
    yield finding


def _all_reduce(name: str, ranks: Ranks, device: torch.device, group: Any, fix: str) -> Diagnosis:
    total = torch.full((_REDUCED_ELEMENTS,), ranks.index + 1.0, device=device)
    try:
        distributed.all_reduce(total, group=group)
        right = bool((total == ranks.count * (ranks.count + 1) / 2).all())
    except RuntimeError as error:
        return Diagnosis(name, FAILED, f"an all-reduce fails ({first_line(error)}); {fix}")
    if not right:
        return Diagnosis(name, FAILED, f"an all-reduce gives a wrong sum; {fix}")
    return Diagnosis(name, OK, f"an all-reduce over {ranks.count} ranks gives the right sum")
