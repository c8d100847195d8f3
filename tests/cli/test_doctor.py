"""`doctor` on a CPU. tests/simulated_gpu has it on a GPU."""

import math
import subprocess
import sys
from pathlib import Path

import pytest

from robust_attention import hardware
from robust_attention.diagnostics.steps import StepCase
from tests.commands import mistake, read, run


def findings(file):
    return {one["name"]: one for one in read(file)["findings"]}


def test_it_runs_what_applies_and_keeps_secrets_out(monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", "a-secret")
    monkeypatch.setenv("NCCL_DEBUG", "INFO")
    printed = run("doctor", out="found.json")
    found = findings("found.json")
    assert [found[name]["status"] for name in ("driver", "kernels", "cache")] == ["skipped", "skipped", "ok"]
    assert [one["status"] for name, one in found.items() if "steps of" in name] == ["ok"] * 3
    assert all(f"{name}: {one['detail']}" in printed for name, one in found.items())
    assert read("found.json")["machine"]["variables"]["NCCL_DEBUG"] == "INFO"
    assert "a-secret" not in Path("found.json").read_text()
    assert "give a new file" in mistake("doctor", out="found.json")
    assert "choose from system" in mistake("doctor", "gpu")


@pytest.mark.parametrize(("factor", "message"), [(2, "plain PyTorch gives"), (math.nan, "not finite")])
def test_a_step_with_a_wrong_loss_fails(monkeypatch, factor, message):
    step = StepCase.step
    monkeypatch.setattr(StepCase, "step", lambda case: factor * step(case))
    assert "eager steps of ImageNet" in mistake("doctor", "steps", out="found.json")
    assert [message in one["detail"] for one in findings("found.json").values()] == [True] * 3


def test_a_cache_that_cannot_be_written_fails_with_the_fix(monkeypatch):
    Path("file").touch()
    monkeypatch.setenv("ROBUST_ATTENTION_CACHE", "file/cache")
    assert "failed, as said above: cache" in mistake("doctor", "system", out="found.json")
    assert "set ROBUST_ATTENTION_CACHE" in findings("found.json")["cache"]["detail"]


@pytest.mark.slow
@pytest.mark.long
def test_under_torchrun_it_checks_gloo():
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    subprocess.run([*torchrun, "-m", "robust_attention", "doctor", "ranks", "out=found.json"], check=True, timeout=300)
    assert {name: one["status"] for name, one in findings("found.json").items()} == {"Gloo": "ok", "NCCL": "skipped"}


def test_a_missing_compiler_is_named(monkeypatch):
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv("PATH", "")
    assert hardware.compiler_problem() == "Triton needs a C compiler, and there is none; install gcc, or set CC"
