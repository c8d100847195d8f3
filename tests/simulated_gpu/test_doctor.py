"""`doctor` on a GPU, and what a job makes of its findings."""

import itertools
import time
from functools import partial

import pytest
import torch

from robust_attention.diagnostics import machine, operators
from robust_attention.diagnostics.setting import SIZES
from robust_attention.diagnostics.timing import Implementation, agreed
from robust_attention.ops.kernel_check import cache as kernel_cache
from robust_attention.ops.kernel_check import comparison
from robust_attention.ops.kernels import schedules
from robust_attention.ops.kernels.calls import case_of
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
    all_reduce = machine.distributed.all_reduce

    def lossy(tensor, *arguments, **options):
        return None if tensor.is_cuda else all_reduce(tensor, *arguments, **options)

    monkeypatch.setattr(machine.distributed, "all_reduce", lossy)


def test_a_wrong_sum_fails_with_nccls_variables(simulated_gpu):
    _, found = doctor(simulated_gpu, "ranks", ranks=2, patch=break_nccl, code=1)
    assert (found["Gloo"]["status"], found["NCCL"]["status"]) == ("ok", "FAILED")
    assert "NCCL_SOCKET_IFNAME" in found["NCCL"]["detail"]


@pytest.mark.long
def test_each_task_steps_on_the_kernel(simulated_gpu):
    _, found = doctor(simulated_gpu, "system", "steps", patch=fail_float16)
    assert [found[name]["status"] for name in ("driver", "GPUs", "cache")] == ["ok"] * 3
    steps = [one for name, one in found.items() if "steps" in name]
    assert [(one["status"], "backend: triton" in one["detail"]) for one in steps] == [("ok", True)] * 3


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

    def implementation(inputs, name, operator, backward):
        if name.startswith(operators.REFERENCE):
            seconds = 1.0 if inputs.dtype == torch.float32 else 4.0
        else:
            seconds = 2.0 if schedules.schedule_for(()).backward.rows == 128 else 3.0
        return Implementation(itertools.repeat(seconds).__next__, lambda: None)

    monkeypatch.setattr(operators.OperatorInputs, "implementation", implementation)


def set_clocks_at_full_size(monkeypatch):
    set_clocks(monkeypatch)
    monkeypatch.setitem(SIZES, "full", SIZES["smoke"])


def train_and_get_schedule(*argv):
    from robust_attention.cli import main

    main("train", argv)
    return schedules.schedule_for(case_of("RPC", torch.bfloat16, 16, 5, False))


def test_auto_takes_what_won(simulated_gpu):
    _, found = doctor(simulated_gpu, "speed", patch=set_clocks_at_full_size)
    assert found["RPC for ImageNet in bfloat16"]["detail"].endswith("4000.00 ms; auto takes the kernel")
    assert found["RPC for ImageNet in float32"]["detail"].endswith("auto takes the reference")

    job = *tiny_task("imagenet"), "attention.iterations=1", "trainer.max_steps=1", "run_dir=run"
    result = simulated_gpu.call(partial(train_and_get_schedule, *job), patch=fail_float16)
    assert "RPC backend: triton" in result.stdout
    assert result.value.backward.rows == 128
    (scored_with,) = read("run/results.json")["suites"]["clean"]["environment"]["attention"]
    assert scored_with == "RPC backend: reference (doctor found it faster than the kernel on this GPU)"


def test_timings_of_tiny_shapes_decide_nothing(simulated_gpu, tmp_path):
    _, found = doctor(simulated_gpu, "speed", patch=set_clocks)
    assert found["RPC for ImageNet in float32"]["detail"].endswith("auto ignores timings at this size")
    assert not list(tmp_path.glob("cache/kernels/timings-*"))


def fail_one_schedule(monkeypatch):
    def implementation(inputs, name, operator, backward):
        if not name.startswith(operators.REFERENCE) and schedules.schedule_for(()).resident:
            agreed(name, [torch.zeros(1)], [torch.ones(1)], 0.1)
        return Implementation(itertools.repeat(1.0).__next__, lambda: None)

    monkeypatch.setattr(operators.OperatorInputs, "implementation", implementation)


def test_a_kernel_that_is_wrong_only_at_full_size_is_not_used(simulated_gpu):
    _, found = doctor(simulated_gpu, "speed", patch=fail_one_schedule, code=1)
    assert "100.00% off its reference" in found["RPC for ImageNet in bfloat16"]["detail"]
    job = *tiny_task("imagenet"), "attention.iterations=1", "trainer.max_steps=1"
    result = simulated_gpu.run("train", *job, patch=fail_float16)
    assert "failed at full size in `doctor speed`, so the reference is used" in result.stderr
    assert (
        "failed at full size" in simulated_gpu.run("train", *job, "attention.backend=triton", "seed=1", code=1).stderr
    )


def crash(monkeypatch):
    monkeypatch.setattr(comparison, "kernel_errors", lambda *_: 1 / 0)
    monkeypatch.setattr(kernel_cache, "_has_crashed", lambda _: True)


def test_a_crash_is_in_the_file_and_ends_the_checks(simulated_gpu):
    _, found = doctor(simulated_gpu, "kernels", "steps", patch=crash, code=1)
    assert [one["status"] for one in found.values()] == ["FAILED", "skipped"]
    assert "crashed the GPU" in found["RPC kernel in 32-true"]["detail"]


def hang_nccl(monkeypatch):
    all_reduce = machine.distributed.all_reduce

    def hanging(tensor, *arguments, **options):
        return time.sleep(100) if tensor.is_cuda else all_reduce(tensor, *arguments, **options)

    monkeypatch.setattr(machine.distributed, "all_reduce", hanging)
    monkeypatch.setattr(machine, "_HEAD_START_SECONDS", 1)
    monkeypatch.setenv("ROBUST_ATTENTION_CONNECT_TIMEOUT", "4")


def test_a_hanging_nccl_ends_with_its_fix(simulated_gpu):
    _, found = doctor(simulated_gpu, "ranks", ranks=2, patch=hang_nccl, code=1)
    assert "has not ended after 4 s" in found["NCCL"]["detail"]
    assert "NCCL_P2P_DISABLE=1" in found["NCCL"]["detail"]
