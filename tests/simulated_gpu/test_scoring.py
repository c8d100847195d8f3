"""The precision, the memory and the GPU of scoring."""

import pytest
import torch

from robust_attention.robustness.cells.images import ImageCell
from robust_attention.training.module import TaskModule
from tests.commands import read, records
from tests.simulated_gpu.tiny_tasks import tiny_task

pytestmark = pytest.mark.slow

SOFTMAX = "attention=softmax"


def print_state(monkeypatch):
    for owner, name in ((TaskModule, "training_step"), (ImageCell, "step")):
        original = getattr(owner, name)

        def spy(*arguments, name=name, function=original):
            tf32 = torch.backends.cuda.matmul.fp32_precision == "tf32", torch.backends.cudnn.allow_tf32
            print(f"{name}: TF32 {tf32}, GPU {torch.cuda.current_device()}")
            return function(*arguments)

        monkeypatch.setattr(owner, name, spy)


def test_tf32_is_on_only_where_it_is_asked_for_and_is_recorded(simulated_gpu):
    job = *tiny_task("digits"), SOFTMAX, "trainer.precision=tf32", "run_dir=run"
    printed = simulated_gpu.run("train", *job, patch=print_state).stdout
    assert "training_step: TF32 (True, True)" in printed
    assert "\nstep: TF32 (False, False)" in printed
    assert read("run/status.json")["settings"]["trainer"]["precision"] == "tf32"

    assert (
        "\nstep: TF32 (True, True)" in simulated_gpu.run("train", *job, eval_precision="tf32", patch=print_state).stdout
    )
    assert [record["protocol"].get("tf32") for record in records("run")] == [None, True]
    again = simulated_gpu.run("eval", "checkpoint=run", "trainer.precision=tf32", "data.workers=0")
    assert "0 scored, 1 already done" in again.stdout
    assert "compute capability 8.0" in simulated_gpu.run("train", *job, capability=(7, 5), code=1).stderr


def run_out_of_memory(monkeypatch):
    step = ImageCell.step

    def small_gpu(cell, model, inputs, context):
        if context.batch_size > 1:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
        return step(cell, model, inputs, context)

    monkeypatch.setattr(ImageCell, "step", small_gpu)


def test_running_out_of_memory_names_a_batch_size_that_works(simulated_gpu):
    result = simulated_gpu.run("train", *tiny_task("digits"), SOFTMAX, run_dir="run", patch=run_out_of_memory, code=1)
    (line,) = result.stderr.splitlines()
    assert "ran out of memory in clean; run eval with batch_size=1" in line
    simulated_gpu.run("eval", "checkpoint=run", "batch_size=1", "data.workers=0", patch=run_out_of_memory)
    assert len(records("run")) == 1


def test_a_finished_run_is_scored_with_its_own_gpu_current(simulated_gpu):
    job = *tiny_task("digits"), SOFTMAX, "trainer.devices=[1]", "run_dir=run"
    simulated_gpu.run("train", *job, gpus=2)
    printed = simulated_gpu.run("train", *job, "suites.clean.samples=3", gpus=2, patch=print_state).stdout
    assert "is not trained again" in printed
    assert "\nstep: TF32 (False, False), GPU 1" in printed
