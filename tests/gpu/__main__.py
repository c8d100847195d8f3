"""Runs everything that only a real GPU can show, the most important first: `make test-gpu`."""

import argparse
import importlib.util
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import torch

from robust_attention.distributed.env import usable_cores
from robust_attention.files import write_json

CHECKOUT = Path(__file__).parents[2]
_SECONDS_FOR_A_COMMAND = 900
# Compiling for the ratios beside the earlier parts takes this much.
_SPARE_CORES, _SPARE_BYTES = 12, 60 * 2**30


class Part(NamedTuple):
    libraries: tuple[str, ...]
    tests: tuple[str, ...] = ()
    benchmarks: tuple[tuple[str, ...], ...] = ()


_KERNEL_TESTS = "rpc_gpu", "comparison", "rpc_kernel", "rpc_masks", "fourier"
_STEP = "step", "tasks=images"
PARTS = {
    "kernels": Part(("triton",), tuple(f"tests/ops/test_{name}.py" for name in _KERNEL_TESTS)),
    "main": Part(("triton", "hydra"), ("tests/gpu/test_main_job.py",)),
    "ratios": Part(("triton", "hydra"), benchmarks=(("operator",), (*_STEP, "variants=[rpc,symmetric]"))),
    "tasks": Part(("triton", "hydra"), ("tests/gpu/test_tasks.py",)),
    "pipelines": Part(("hydra",), ("tests/gpu/test_pipelines.py",)),
    "robustness": Part(("triton", "hydra"), ("tests/gpu/test_robustness.py",)),
    "doctor": Part(("triton",), ("tests/gpu/test_doctor.py",)),
    "graphs": Part(("triton", "hydra"), ("tests/gpu/test_graphs.py",)),
    "ranks": Part(("triton", "hydra"), ("tests/gpu/test_ranks.py",)),
}
# The same code as the ratios time, in pieces that compile side by side.
_WARM_UPS = (
    *((*_STEP, f"variants={name}") for name in ("rpc", "symmetric")),
    *(("operator", f"tasks={task}") for task in ("images", "scenes", "text")),
)


def _bench(arguments, out, *options):
    return [sys.executable, "-m", "robust_attention", "bench", *arguments, f"out={out}", *options]


def _commands(part, folder, rehearse):
    if part.tests:
        workers = max(1, usable_cores() * 3 // 4)
        if torch.cuda.is_available():  # Each has a context of its own there, and its own tensors.
            workers = min(workers, max(1, torch.cuda.get_device_properties(0).total_memory // (6 * 2**30)))
        if part is not PARTS["kernels"]:
            workers = min(workers, 5)
        yield [sys.executable, "-m", "pytest", "-v", "--durations=5", f"--numprocesses={workers}", *part.tests]
    options = ("size=smoke", "compile=false") if rehearse else ("rounds=3",)
    for arguments in part.benchmarks:
        yield _bench(arguments, folder / f"{arguments[0]}.json", *options)


def _start_warm_ups(folder):
    """Fills the compiler's cache for the ratios while the parts before them run. These timings are thrown away."""
    if usable_cores() < _SPARE_CORES or torch.cuda.get_device_properties(0).total_memory < _SPARE_BYTES:
        return []
    environment = os.environ | {"TORCHINDUCTOR_COMPILE_THREADS": "2"}
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    commands = (_bench(one, folder / f"warm-up/{index}.json", "rounds=1") for index, one in enumerate(_WARM_UPS))
    return [subprocess.Popen(command, env=environment, **quiet) for command in commands]


def _run(commands, log):
    """Whether all succeeded. A failure does not stop the next."""
    passed = True
    with log.open("wb", buffering=0) as stream:
        for command in commands:
            try:
                options = {"stdout": stream, "stderr": stream, "timeout": _SECONDS_FOR_A_COMMAND}
                passed &= subprocess.run(command, cwd=CHECKOUT, **options).returncode == 0
            except subprocess.TimeoutExpired as error:
                stream.write(f"\n{error}\n".encode())
                passed = False
    return passed


def run_parts(names, folder, rehearse=False):
    """Each part's result, which `summary.json` holds as soon as it is known."""
    results, warm_ups = {}, []
    if "ratios" in names[1:] and not rehearse and importlib.util.find_spec("hydra"):
        warm_ups = _start_warm_ups(folder)
    try:
        for name in names:
            part, log, start = PARTS[name], folder / f"{name}.log", time.monotonic()
            for process in warm_ups if part.benchmarks else []:
                process.wait()
            if missing := [library for library in part.libraries if importlib.util.find_spec(library) is None]:
                result = f"skipped: {' and '.join(missing)} is not installed"
            else:
                result = "passed" if _run(_commands(part, folder, rehearse), log) else "FAILED"
            results[name] = {"result": result, "seconds": round(time.monotonic() - start)}
            write_json(folder / "summary.json", results)
            print(f"{name:12}{result} ({results[name]['seconds']} s)", flush=True)
            for line in log.read_text().splitlines() if log.exists() else []:
                if line.startswith(("FAILED", "ERROR", "SKIPPED", "error:")):
                    print(f"{'':10}{line}", flush=True)
    finally:
        for process in warm_ups:
            process.kill()
    return results


def main(argv=None):
    parser = argparse.ArgumentParser("make test-gpu", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"some of {', '.join(PARTS)}; by default all")
    parser.add_argument("--rehearse", action="store_true", help="at tiny sizes on the CPU, to try this command itself")
    parser.add_argument("--out", type=Path, default=Path("runs/test-gpu", time.strftime("%Y%m%d-%H%M%S")))
    given = parser.parse_args(argv)
    if unknown := [name for name in given.parts if name not in PARTS]:
        parser.error(f"there is no part {unknown[0]}; choose from {', '.join(PARTS)}")
    if given.out.exists():
        parser.error(f"{given.out} exists; give a new folder")
    if given.rehearse:
        os.environ.update(ROBUST_ATTENTION_REHEARSAL="1", CUDA_VISIBLE_DEVICES="")
    elif not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU; see `robust-attention doctor`, or add REHEARSE=1")
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    given.out.mkdir(parents=True)
    results = run_parts([name for name in PARTS if name in (given.parts or PARTS)], given.out.resolve(), given.rehearse)
    print(f"The logs and figures are in {given.out}.")
    return int(any(one["result"] == "FAILED" for one in results.values()))


if __name__ == "__main__":
    sys.exit(main())
