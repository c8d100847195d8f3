"""`task=imagenet attention=rpc` with its defaults: DeiT-tiny, compiled, in bfloat16 and on the fused kernel."""

import signal

import pytest

from robust_attention.ops.rpc import launch as rpc_launch
from robust_attention.training.module import TaskModule
from tests.commands import REHEARSAL, read, run, stored, suites
from tests.gpu.jobs import on_the_kernel, photographs, sized, training_loss

pytestmark = pytest.mark.gpu

STEPS = 3 if REHEARSAL else 24


def main_job(*overrides):
    schedule = f"trainer.max_steps={STEPS}", "optim.warmup_epochs=0", "optim.lr=2e-4"
    return (
        "task=imagenet",
        "attention=rpc",
        *schedule,
        *sized(tiny=["model.image_size=32", "suites.fgsm.samples=2"]),
        *overrides,
    )


def test_it_trains_stops_resumes_and_is_scored(monkeypatch, capsys):
    overrides, training_step = main_job(photographs(8192), *on_the_kernel()), TaskModule.training_step

    def signalled_step(module, *arguments):
        if module.global_step == STEPS // 2:
            signal.raise_signal(signal.SIGTERM)
        return training_step(module, *arguments)

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(TaskModule, "training_step", signalled_step)
        run("train", *overrides, run_dir="run")
    assert (read("run/status.json")["state"], stored("run")["global_step"]) == ("stopped", STEPS // 2 + 1)

    printed = run("train", *overrides, "suite=fgsm", run_dir="run")
    assert f"from step {STEPS // 2 + 1}" in printed
    assert "bf16-mixed" in printed
    assert "RPC backend: triton" in printed
    assert "kernel" not in capsys.readouterr().err
    history, scores = stored("run")["progress"]["history"], suites("run")
    assert scores["fgsm"]["cells"]["attacked"]["top1"] <= scores["fgsm"]["cells"]["clean"]["top1"]
    if REHEARSAL:
        return
    assert "Step: compiled" in printed
    assert history[-1]["val/loss"] < history[0]["val/loss"]

    samples, top1 = scores["clean"]["samples"], scores["clean"]["metrics"]["top1"]
    for index, change in enumerate(("attention.backend=reference", "trainer.precision=tf32", "trainer.precision=bf16")):
        run("eval", change, "data.workers=0", checkpoint="run", run_dir=index)
        assert suites(str(index))["clean"]["metrics"]["top1"] == pytest.approx(top1, abs=300 / samples), change


def test_the_kernel_trains_to_the_references_loss():
    overrides = main_job(photographs(256), "compile=false", *(() if REHEARSAL else ("batch_size=32", "data.workers=2")))
    for backend in ("triton", "reference"):
        run("train", *overrides, f"attention.backend={backend}", run_dir=backend)
    assert training_loss("triton") == pytest.approx(training_loss("reference"), rel=0.01)


@pytest.mark.skipif(REHEARSAL, reason="auto takes no kernel on a CPU; tests/simulated_gpu has this")
def test_with_a_fault_in_the_kernel_it_warns_and_finishes_on_the_reference(monkeypatch, capsys, tmp_path):
    backward = rpc_launch.backward

    def faulty_backward(*arguments):
        backward(*arguments)
        arguments[-2].mul_(1.2)

    monkeypatch.setenv("ROBUST_ATTENTION_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(rpc_launch, "backward", faulty_backward)
    overrides = photographs(256), "compile=false", "batch_size=32", "data.workers=2", "trainer.max_steps=2"
    assert "RPC backend: reference" in run("train", *main_job(*overrides), run_dir="run")
    assert "warning: The RPC kernel (bfloat16, 197 tokens of width 64) gives wrong results" in capsys.readouterr().err
    assert read("run/status.json")["state"] == "finished"
