"""`compile=graphs`, whose replays overwrite what the step before returned."""

import pytest

from tests.commands import REHEARSAL, run
from tests.gpu.jobs import photographs, sized, training_loss

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("accumulation", [1, 2])
def test_cuda_graphs_train_to_the_eager_loss(accumulation):
    size = sized(["model.depth=2", "batch_size=64", "data.workers=4"], ["model.image_size=32", "batch_size=4"])
    # Without stochastic depth the runs draw nothing on the GPU, and at this rate a lost gradient would show.
    recipe = "augment=light", "model.drop_path=0", "optim.warmup_epochs=0", "optim.reference_batch=null"
    overrides = "task=imagenet", photographs(1024), "trainer.max_steps=12", *recipe, *size
    overrides += (f"trainer.accumulate_grad_batches={accumulation}",)
    run("train", *overrides, compile="false", run_dir="eager")
    run("train", *overrides, compile="false" if REHEARSAL else "graphs", run_dir="graphs")
    assert training_loss("graphs") == pytest.approx(training_loss("eager"), rel=0.01)
