"""The main job on two GPUs, through NCCL."""

import pytest
import torch

from tests.commands import REHEARSAL, run_process, same_scores, stored, suites
from tests.gpu.jobs import photographs, sized, training_loss

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(torch.cuda.device_count() < 2 and not REHEARSAL, reason="needs two GPUs"),
]


def test_two_ranks_train_and_score_as_one_does():
    size = sized(["batch_size=64", "data.workers=2"], ["model.image_size=32"])
    job = "task=imagenet", photographs(256), "model.depth=2", "trainer.max_steps=3", *size
    printed = run_process("train", *job, "trainer.devices=2", run_dir="two")
    assert "2 device(s)" in printed
    assert ("Step: compiled" in printed) == (not REHEARSAL)
    run_process("eval", checkpoint="two", run_dir="one")
    assert suites("two")["clean"]["metrics"] == same_scores(suites("one")["clean"]["metrics"])


def test_compiled_ranks_train_to_the_eager_loss():
    """A compiled step that bypassed DDP would leave each rank with its own gradients."""
    size = sized(["batch_size=64", "data.workers=2"], ["model.image_size=32"])
    recipe = "augment=light", "model.drop_path=0", "optim.warmup_epochs=0", "optim.reference_batch=null"
    job = "task=imagenet", photographs(1024), "model.depth=2", "trainer.max_steps=12", *recipe, *size
    run_process("train", *job, "trainer.devices=2", run_dir="compiled")
    run_process("train", *job, "trainer.devices=2", "compile=false", run_dir="eager")
    assert training_loss("compiled") == pytest.approx(training_loss("eager"), rel=0.01)
    assert stored("compiled")["progress"]["history"][-1]["val/loss"] == pytest.approx(
        stored("eager")["progress"]["history"][-1]["val/loss"], rel=0.01
    )
