"""Adversarial training, and corruptions that are generated on the GPU."""

import pytest
import torch

from robust_attention.robustness.corruptions.generators import CorruptBatch, runs_in_torch
from robust_attention.robustness.suites.grid import EXTRA, STANDARD
from tests.commands import REHEARSAL, run, stored, suites
from tests.gpu.jobs import photographs, sized, training_loss
from tests.layouts import picture

pytestmark = pytest.mark.gpu


def test_adversarial_training_is_the_same_compiled_and_eager():
    size = sized(["model.depth=2", "batch_size=64", "data.workers=2"], ["model.image_size=32"])
    recipe = "augment=light", "model.drop_path=0", "adversarial.eps=4/255", "adversarial.val_steps=2"
    overrides = "task=imagenet", photographs(512), "trainer.max_steps=6", *recipe, *size
    assert ("Step: compiled" in run("train", *overrides, run_dir="compiled")) != REHEARSAL
    run("train", *overrides, compile="false", run_dir="eager")
    assert training_loss("compiled") == pytest.approx(training_loss("eager"), rel=0.02)
    last = stored("compiled")["progress"]["history"][-1]
    assert last["val/robust_top1"] <= last["val/top1"]


@pytest.mark.parametrize("name", [name for name in STANDARD + EXTRA if runs_in_torch(name, 4)])
def test_the_torch_generator_corrupts_as_on_a_cpu(name, device):
    from torchvision.transforms.functional import pil_to_tensor

    pixels = torch.stack([pil_to_tensor(picture(seed, (64, 64))) for seed in range(3)])
    expected, found = (CorruptBatch(name, 4, 0)(one, [5, 6, 7]).cpu() for one in (pixels, pixels.to(device)))
    assert not torch.equal(found, pixels)
    assert (found.float() - expected.float()).abs().mean() < 1


def test_the_torch_generator_is_scored():
    pytest.importorskip("imagecorruptions")
    options = "suites.corruptions.generator=torch", "suites.corruptions.corruptions=[fog,shot_noise]"
    run(
        "train",
        "task=digits",
        "trainer.max_steps=2",
        "compile=false",
        *sized(),
        *options,
        suite="corruptions",
        run_dir="run",
    )
    assert len(suites("run")["corruptions"]["cells"]) == 11
