import shutil
from pathlib import Path

import pytest
import torch

from robust_attention import load_model
from robust_attention.data.images.cropping import evaluation_crop
from robust_attention.data.images.splits import ImageData
from robust_attention.robustness.attacks.patch_fool import patch_fool
from robust_attention.robustness.attacks.runner import AttackRunner, Target
from tests.commands import mistake, records, run


@pytest.fixture
def checkpoint(trained_run):
    return shutil.copytree(trained_run, Path("run"))


def target_of(model, rows):
    images, crop = ImageData(source="digits").validation(), evaluation_crop(32, 1.0, "bicubic", "center")
    pixels = torch.stack([crop(images.decode(row)) for row in rows]) / 255
    return Target(model, pixels, torch.tensor(images.labels[rows]), [torch.Generator().manual_seed(n) for n in rows])


def by_patch(images):
    return images.abs().view(-1, 3, 4, 8, 4, 8).sum((1, 3, 5)).flatten(1)


def test_it_changes_only_the_patches_of_the_largest_gradient_whatever_the_batch(trained_run):
    model = load_model(trained_run).eval()
    options = {"patch_size": 8, "ranking": "gradient", "steps": 4, "lr": 0.22, "std": model.preprocessing.std}
    target = target_of(model, list(range(8)))
    found = patch_fool(target, 3, stops_early=False, **options)
    gradients = by_patch(target.gradient(target.images))
    assert torch.equal(by_patch(found - target.images) > 0, gradients >= gradients.topk(3).values[:, -1:])
    assert 0 <= found.min() <= found.max() <= 1
    alone = patch_fool(target_of(model, [5]), 3, stops_early=False, **options)
    torch.testing.assert_close(alone[0], found[5], atol=1e-3, rtol=0)


def test_an_attack_that_leaves_its_patches_is_stopped():
    runner = AttackRunner(perturb=lambda target, _: target.images / 2, norm="patches", budget=3, seed=0, patch_size=8)
    with pytest.raises(RuntimeError, match=r"budget of 3 \(4\)"):
        runner(None, torch.ones(1, 3, 16, 16), torch.zeros(1), [0])


def score(checkpoint, *options):
    shared = "samples=100", "patches=[1,2]"
    return run(
        "eval", *(f"suites.patch_fool.{one}" for one in shared + options), checkpoint=checkpoint, suite="patch_fool"
    )


def test_it_beats_random_patches(checkpoint):
    assert "patch_fool 2 patches" in score(checkpoint, "steps=20")
    assert "Gradients may be hidden" not in score(checkpoint, "steps=0", "ranking=random")
    top1 = {
        (one["protocol"]["ranking"], one["protocol"]["patches"]): one["metrics"]["top1"]
        for one in records("run", "patch_fool")
    }
    assert top1["gradient", 2] < top1["gradient", 1] < top1["random", 1] - 30
    assert top1["gradient", 2] < top1["random", 2] - 30


def test_hidden_gradients_are_found(checkpoint, monkeypatch):
    true = Target.logits_and_gradient
    with monkeypatch.context() as patch:
        patch.setattr(Target, "logits_and_gradient", lambda self, x: (true(self, x)[0], torch.zeros_like(x)))
        assert "they vanish on 100 of 100 images" in score(checkpoint, "steps=2")
    assert "(transferred) is stronger than patch_fool at 2 patches" in score(checkpoint, "steps=20", "source=unchanged")


def test_more_patches_than_tokens_are_refused(checkpoint):
    said = mistake("eval", "suites.patch_fool.patches=[1,17]", checkpoint=checkpoint, suite="patch_fool")
    assert "has 17, but an image has 16 patches of 8 px; give at most 16" in said
