import re

import numpy as np
import pytest
import torch

from robust_attention.data.images.cropping import evaluation_crop
from robust_attention.data.images.folders import read_class_folders
from robust_attention.robustness.corruptions.generators import Corrupt
from robust_attention.robustness.suites.grid import EXTRA, STANDARD
from robust_attention.robustness.suites.patch_corruption import ReplacePatches
from tests.commands import records, run, suites
from tests.layouts import class_folders

CROP = evaluation_crop(32, 1.0, "bicubic", "center")


@pytest.fixture
def images(tmp_path):
    return read_class_folders(class_folders(tmp_path / "data", ["a", "b"], count=1))


@pytest.mark.parametrize("name", STANDARD + EXTRA)
def test_each_corruption_works_at_32_px_and_follows_its_seed(images, name):
    pixels = CROP(images.decode(0))
    for severity in range(1, 6):
        first = Corrupt(name, severity, 0)(pixels, 7)
        np.random.seed(severity)
        assert torch.equal(first, Corrupt(name, severity, 0)(pixels, 7))
        assert (first.shape, first.dtype) == (pixels.shape, torch.uint8)
    assert not torch.equal(first, pixels)
    if "noise" in name or name == "glass_blur":
        assert not torch.equal(first, Corrupt(name, 5, 1)(pixels, 7))
        assert not torch.equal(first, Corrupt(name, 5, 0)(pixels, 8))


def test_spatter_without_a_drop_leaves_the_image_as_it_is(images):
    pixels = CROP(images.decode(0))
    spattered = [Corrupt("spatter", 1, 0)(pixels, index) for index in range(30)]
    assert any(torch.equal(image, pixels) for image in spattered)
    assert all(image.any() for image in spattered)


@pytest.mark.parametrize("fill", ["noise", "zeros", "other_image"])
def test_whole_patches_are_replaced_and_larger_shares_add_to_smaller(images, fill):
    pixels, other = CROP(images.decode(0)), CROP(images.decode(1))
    quarter, half, whole = (ReplacePatches(fill, share, 8, 0, images, CROP)(pixels, 0) for share in (0.25, 0.5, 1))
    touched = [(found != pixels).view(3, 4, 8, 4, 8).any((0, 2, 4)) for found in (quarter, half)]
    assert [int(patches.sum()) for patches in touched] == [4, 8]
    assert (touched[0] <= touched[1]).all()
    assert torch.equal(whole, other) == (fill == "other_image")
    assert bool(whole.any()) == (fill != "zeros")


def test_scores_fall_and_do_not_depend_on_batches_or_workers(trained_run):
    words = "suite=[corruptions,patch_corruption]", "suites.corruptions.corruptions=[impulse_noise,contrast]"
    words += "suites.corruptions.samples=60", "suites.patch_corruption.samples=60", "suites.patch_corruption.shares=0.5"
    printed = run("eval", *words, checkpoint=trained_run, run_dir="a")
    run("eval", *words, "data.workers=1", batch_size=7, checkpoint=trained_run, run_dir="b")
    assert [one["per_sample"] for one in records("a")] == [one["per_sample"] for one in records("b")]

    for found in suites("a").values():
        cells = [cell["top1"] for name, cell in found["cells"].items() if name != "clean"]
        assert found["metrics"]["top1"] == pytest.approx(np.mean(cells))
        assert found["metrics"]["top1"] < found["cells"]["clean"]["top1"] - 5
        assert found["metrics"].keys() == {"top1", "top5", "ece"}
    assert "corruptions (generated)" in printed
    assert "ImageNet-C" not in printed
    assert "not comparable with those on published files" in printed
    assert re.search(r" 600 +top-1", printed), "The count is printed: 60 images in each of 10 cells."
