"""The pipelines that augment or decode on the GPU, against timm's."""

import pytest

from tests.commands import run
from tests.gpu.jobs import photographs, sized, training_loss

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("pipeline", ["hybrid", "gpu"])
def test_a_pipeline_trains_to_timms_loss(pipeline):
    size = sized(["model.depth=2", "batch_size=64", "data.workers=4"], ["model.image_size=32"])
    overrides = "task=imagenet", "attention=softmax", photographs(512), "compile=false", "trainer.max_steps=4", *size
    for name in ("timm", pipeline):
        assert f"the {name} pipeline" in run("train", *overrides, f"data.pipeline={name}", run_dir=name)
    assert training_loss(pipeline) == pytest.approx(training_loss("timm"), rel=0.01)


def test_resident_images_train_to_the_loss_of_the_fast_pipeline():
    overrides = "task=digits", "attention=softmax", "augment=cifar", "compile=false", "trainer.max_steps=4", *sized()
    for name in ("fast", "resident"):
        assert f"the {name} pipeline" in run("train", *overrides, f"data.pipeline={name}", run_dir=name)
    assert training_loss("resident") == pytest.approx(training_loss("fast"), rel=0.02)
