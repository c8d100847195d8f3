from pathlib import Path

import numpy as np
import pytest
import torch

from robust_attention.data.images.augmentation import Augmentation
from robust_attention.data.images.folders import read_class_folders
from robust_attention.data.images.pipelines import Pipeline
from robust_attention.robustness.contamination import Contamination
from robust_attention.tasks.classification import ImageDataModule
from tests.commands import TINY, mistake, read, run, stored
from tests.layouts import class_folders


@pytest.fixture
def images():
    return read_class_folders(class_folders(Path("data"), list("abcd"), count=10, size=(32, 32)))


def pixels(images):
    return np.stack([np.asarray(images.decode(index)) for index in range(len(images))])


def changed(images, **options):
    return (pixels(Contamination(**options).apply(images)) != pixels(images)).any(3)


@pytest.mark.parametrize("kind", ["patches", "gaussian_noise", "jpeg_compression"])
def test_a_fixed_share_is_corrupted_by_the_data_seed_alone(images, kind):
    options = {"contamination": 0.25, "contamination_type": kind}
    first = pixels(Contamination(**options).apply(images))
    np.random.seed(1)
    assert np.array_equal(pixels(Contamination(**options).apply(images)), first)
    assert np.random.rand() == np.random.RandomState(1).rand()  # The augmentation's draws are left alone.
    chosen = changed(images, **options).any((1, 2))
    assert chosen.sum() == 10
    assert changed(images, contamination=0.5).any((1, 2))[chosen].all()
    assert not np.array_equal(changed(images, **options, seed=1).any((1, 2)), chosen)


def test_the_severity_sets_the_number_of_patches(images):
    assert set(changed(images, contamination=1, contamination_severity=5).sum((1, 2))) == {32 * 16}
    assert set(changed(images, contamination=1).sum((1, 2))) == {13 * 16}


def test_a_fixed_share_of_labels_is_wrong(images):
    noisy = Contamination(label_noise=0.3).apply(images)
    assert (noisy.labels != images.labels).sum() == 12
    assert set((noisy.labels - images.labels) % 4) == {0, 1, 2, 3}
    assert np.array_equal(pixels(noisy), pixels(images))


@pytest.mark.parametrize("name", ["fast", "timm", "hybrid", "gpu", "resident"])
def test_every_pipeline_serves_the_dirty_images(images, name):
    dirty = Contamination(contamination=1, label_noise=1).apply(images)
    pipeline = Pipeline(name, dirty, Augmentation(crop_scale=(1, 1), flip=0, rand_augment=None), 32, [0.5] * 3)
    batch = pipeline.finish(pipeline.collate(pipeline.__getitems__([(3, 0)])), torch.device("cpu"))
    assert batch.labels.item() == dirty.labels[3]
    found = batch.pixels[0].permute(1, 2, 0).numpy().astype(float)
    assert np.abs(found - pixels(dirty)[3]).mean() < 0.5 * np.abs(found - pixels(images)[3]).mean()


def test_runs_share_their_dirt_and_validate_on_clean_data(monkeypatch):
    seen = []

    def note(data):
        loaded = data.pipeline.__getitems__([(index, 0) for index in range(40)])
        seen.append(([one.label for one in loaded], torch.stack([one.image for one in loaded]), data.validation_images))

    monkeypatch.setattr(ImageDataModule, "check", note)
    short = *TINY, "trainer.max_steps=1", "data.holdout=0.05"
    dirt = "data.contamination=0.5", "data.label_noise=0.5"
    run("train", *short, run_dir="clean")
    run("train", *short, *dirt, run_dir="one")
    run("train", *short, *dirt, attention="softmax", seed=1, run_dir="other")
    clean, one, other = seen
    assert clean[0] != one[0] == other[0]
    assert torch.equal(one[1], other[1])
    assert not torch.equal(one[1], clean[1])
    assert np.array_equal(pixels(one[2]), pixels(clean[2]))
    assert np.array_equal(one[2].labels, clean[2].labels)
    assert read("one/status.json")["settings"]["data"]["label_noise"] == 0.5
    assert not torch.equal(stored("one")["state_dict"]["head.weight"], stored("clean")["state_dict"]["head.weight"])
    assert "Cells: 0 scored" in run("eval", checkpoint="one")
    assert "not trained again" in run("train", *short, "data.contamination=0", "data.seed=3", run_dir="clean")


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("data.contamination=20", "data.contamination is 20; give a number in [0, 1]"),
        ("data.label_noise=-0.1", "data.label_noise is -0.1; give a number in [0, 1]"),
        ("data.label_noise=0.00001", "less than one of the 1,438 training images"),
        ("data.contamination=fog", "data.contamination_type=fog"),
        ("data.contamination_type=fog", "add data.contamination=0.2"),
        ("data.seed=1", "or use seed"),
    ],
)
def test_a_bad_option_is_named(option, message):
    assert message in mistake("train", option)
