"""`doctor` on a GPU, and what a job makes of its findings."""

import itertools
from functools import partial

import pytest
import torch

from robust_attention.benchmarks import operators
from robust_attention.benchmarks.timing import Rival
from robust_attention.doctor import collectives
from robust_attention.ops import comparison, schedules
from robust_attention.ops.calls import case_of
from tests.commands import read
from tests.simulated_gpu.tiny_tasks import tiny_task

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ROBUST_ATTENTION_CACHE", str(tmp_path / "cache"))


def doctor(simulated_gpu, *parts, **options):
    result = simulated_gpu.run("doctor", *parts, "size=smoke", out="found.json", **options)
    return result, {one["name"]: one for one in read("found.json")["findings"]}


def fail_float16(monkeypatch):
    """In place of the comparison, which is slow in Triton's interpreter and has tests of its own."""
    monkeypatch.setattr(comparison, "kernel_errors", lambda call, _: {"output": float(call.dtype == torch.float16)})


def test_two_ranks_check_their_links_kernels_and_steps(simulated_gpu):
    result, found = doctor(simulated_gpu, "ranks", "kernels", ranks=2, patch=fail_float16, code=1)
    failed = [name for name, one in found.items() if one["status"] != "ok"]
    assert failed == ["RPC kernel in 16-mixed", "Fourier kernel in 16-mixed"]
    assert {"Gloo", "NCCL", "RPC kernel in tf32"} <= found.keys()
    assert result.stdout.count("NCCL") == result.stderr.count("error:") == 1


def break_nccl(monkeypatch):
    all_reduce = collectives.distributed.all_reduce

    def lossy(tensor, *arguments, **options):
        return None if tensor.is_cuda else all_reduce(tensor, *arguments, **options)

    monkeypatch.setattr(collectives.distributed, "all_reduce", lossy)


def test_a_wrong_sum_fails_with_nccls_variables(simulated_gpu):
    _, found = doctor(simulated_gpu, "ranks", ranks=2, patch=break_nccl, code=1)
    assert (found["Gloo"]["status"], found["NCCL"]["status"]) == ("ok", "FAILED")
    assert "NCCL_SOCKET_IFNAME" in found["NCCL"]["detail"]


def test_each_task_steps_on_the_kernel(simulated_gpu):
    _, found = doctor(simulated_gpu, "system", "steps", patch=fail_float16)
    assert [found[name]["status"] for name in ("driver", "GPUs", "cache")] == ["ok"] * 3
    steps = [one for name, one in found.items() if "steps" in name]
    assert [(one["status"], "back end: triton" in one["detail"]) for one in steps] == [("ok", True)] * 3


def old_driver(monkeypatch):
    def init():
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 12040). Please update it.")

    monkeypatch.setattr(torch.cuda, "init", init)


def test_an_old_driver_or_gpu_is_one_line_with_the_fix(simulated_gpu):
    _, found = doctor(simulated_gpu, "steps", patch=old_driver, code=1)
    assert (found["driver"]["status"], found["the other checks"]["status"]) == ("FAILED", "skipped")
    for options, cause in (({"patch": old_driver}, "too old (found version 12040)"), ({"capability": (3, 7)}, "sm_37")):
        (line,) = simulated_gpu.run("train", *tiny_task("digits"), code=1, **options).stderr.splitlines()
        assert cause in line
        assert "update the driver" in line or "CUDA 12" in line


def set_clocks(monkeypatch):
    """In bfloat16 a backward pass with 128 rows wins, and in float32 the reference."""

    def rival(trial, name, operator, backward):
        if name.startswith(operators.REFERENCE):
            seconds = 1.0 if trial.dtype == torch.float32 else 4.0
        else:
            seconds = 2.0 if schedules.schedule_for(()).backward.rows == 128 else 3.0
        return Rival(itertools.repeat(seconds).__next__, lambda: None)

    monkeypatch.setattr(operators.Trial, "rival", rival)


def train_and_get_schedule(*argv):
    from robust_attention.cli import main

    main("train", argv)
    return schedules.schedule_for(case_of("RPC", torch.bfloat16, 16, 5, False))


def test_auto_takes_what_won(simulated_gpu):
    _, found = doctor(simulated_gpu, "speed", patch=set_clocks)
    assert found["RPC for ImageNet in bfloat16"]["detail"].endswith("4000.00 ms; auto takes the kernel")
    assert found["RPC for ImageNet in float32"]["detail"].endswith("auto takes the reference")

    job = *tiny_task("imagenet"), "attention.iterations=1", "trainer.max_steps=1", "run_dir=run"
    result = simulated_gpu.call(partial(train_and_get_schedule, *job), patch=fail_float16)
    assert "RPC back end: triton" in result.stdout
    assert result.value.backward.rows == 128
    (scored_with,) = read("run/results.json")["suites"]["clean"]["environment"]["attention"]
    assert scored_with == "RPC back end: reference (doctor found it faster than the kernel on this GPU)"
