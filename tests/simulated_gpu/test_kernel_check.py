"""No job uses a fused kernel that has not been compared with the reference."""

import os
from pathlib import Path

import pytest
import torch

from robust_attention.ops.kernel_check import comparison
from robust_attention.ops.rpc import launch as rpc_launch
from tests.commands import read, stored, suites
from tests.simulated_gpu.tiny_tasks import REFERENCE, tiny_task

pytestmark = pytest.mark.slow

WRONG = "RPC kernel (bfloat16, 5 tokens of width 16) gives wrong results (its gradient of v is off by"


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    """A planted fault leaves the kernel's source as it is, so its verdict must not reach another test."""
    monkeypatch.setenv("ROBUST_ATTENTION_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def job():
    """One type for training and scoring, which makes one check."""
    return *tiny_task("imagenet"), "attention.iterations=1", "trainer.max_steps=2", "eval_precision=bf16-mixed"


def spoil_gradient(monkeypatch):
    backward = rpc_launch.backward

    def faulty(*arguments):
        backward(*arguments)
        arguments[-2].mul_(1.2)

    monkeypatch.setattr(rpc_launch, "backward", faulty)


def spoil_gradient_on_rank_1(monkeypatch):
    monkeypatch.setenv("ROBUST_ATTENTION_CACHE", f"cache{os.environ['RANK']}")
    if os.environ["RANK"] == "1":
        spoil_gradient(monkeypatch)


def forbid_checks(monkeypatch):
    monkeypatch.setattr(comparison, "kernel_errors", lambda *_: pytest.exit("The kernel was checked again."))


def fail_to_build(monkeypatch):
    def launch(*_, **__):
        raise RuntimeError("ptxas fatal: no such target")

    monkeypatch.setattr(rpc_launch, "launch", launch)


def remove_compiler(monkeypatch):
    fail_to_build(monkeypatch)
    monkeypatch.setenv("CC", "no-such-compiler")


def crash(monkeypatch):
    def illegal_access(*_, **__):
        monkeypatch.setattr(torch.cuda, "synchronize", illegal_access)
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    monkeypatch.setattr(rpc_launch, "launch", illegal_access)


def test_a_wrong_kernel_gets_a_warning_and_the_run_is_the_references(simulated_gpu, job):
    job = *job, "model.dropout=0.1"  # It draws from the GPU's generator, which the check must leave alone.
    result = simulated_gpu.run("train", *job, run_dir="run", patch=spoil_gradient)
    (warning,) = result.stderr.splitlines()
    assert warning.startswith(f"warning: The {WRONG}")
    trained_with = read("run/results.json")["training"]["environment"]["attention"]
    for (line,) in (trained_with, suites("run")["clean"]["environment"]["attention"]):
        assert line.startswith(f"RPC backend: reference (the {WRONG}")
    simulated_gpu.run("train", *job, REFERENCE, run_dir="reference", patch=forbid_checks)
    torch.testing.assert_close(stored("run")["state_dict"], stored("reference")["state_dict"], atol=0, rtol=0)

    # The verdict is cached, for eval too, and backend=triton stops at it.
    again = "checkpoint=run", "trainer.precision=bf16-mixed", "data.workers=0", "run_dir=again"
    result = simulated_gpu.run("eval", *again, patch=forbid_checks)
    assert (result.stderr.splitlines(), result.launches) == ([warning], [])
    result = simulated_gpu.run("train", *job, "attention.backend=triton", run_dir="asked", patch=forbid_checks, code=1)
    assert result.stderr.startswith(f"error: The {WRONG}")
    assert not Path("asked/checkpoints").exists()


def test_all_ranks_take_the_reference_if_one_has_to(simulated_gpu, job):
    result = simulated_gpu.run("train", *job, ranks=2, run_dir="run", patch=spoil_gradient_on_rank_1)
    assert "is allowed) on rank 1, so the reference is used" in result.stderr
    assert "RPC backend: reference" in result.stdout
    assert read("run/status.json")["state"] == "finished"


def test_a_failure_to_build_is_tried_again_and_a_pass_is_not(simulated_gpu, job):
    for patch, cause in ((fail_to_build, "RuntimeError: ptxas fatal"), (remove_compiler, "CC is no-such-compiler")):
        result = simulated_gpu.run("train", *job, run_dir=patch.__name__, patch=patch)
        assert f"does not build ({cause}" in result.stderr
        assert "RPC backend: reference" in result.stdout
    for folder, patch in (("mended", None), ("cached", forbid_checks)):
        result = simulated_gpu.run("train", *job, run_dir=folder, patch=patch)
        assert ("RPC backend: triton" in result.stdout, result.stderr) == (True, "")


def test_a_kernel_that_crashes_the_gpu_does_so_once(simulated_gpu, job):
    assert "from now on" in simulated_gpu.run("train", *job, run_dir="run", patch=crash, code=1).stderr
    assert "crashed the GPU" in simulated_gpu.run("train", *job, run_dir="run", patch=crash).stderr
    assert read("run/status.json")["state"] == "finished"


def test_a_plugins_own_call_and_a_transfer_attacks_source_are_checked(simulated_gpu, job):
    Path("mine.py").write_text(
        "from robust_attention.attention import Variant, register\n"
        "from robust_attention.ops import rpc_attention\n"
        "@register('mine')\n"
        "class Mine(Variant):\n"
        "    def forward(self, q, k, v, context):\n"
        "        return rpc_attention(q + k, v, iterations=1, causal=True)\n"
    )
    job = [override for override in job if not override.startswith("attention")]
    result = simulated_gpu.run("train", *job, "attention=mine", plugins="mine.py", run_dir="mine", patch=fail_to_build)
    assert "RPC kernel (bfloat16, 5 tokens of width 16, causal) does not build" in result.stderr

    simulated_gpu.run("train", *job, "attention=softmax", run_dir="softmax")
    attack = "suite=fgsm", "suites.fgsm.source=mine", "suites.fgsm.samples=2", "data.workers=0", "plugins=mine.py"
    result = simulated_gpu.run("eval", *attack, checkpoint="softmax", patch=fail_to_build)
    assert "RPC kernel (float32, 5 tokens of width 16, causal) does not build" in result.stderr
