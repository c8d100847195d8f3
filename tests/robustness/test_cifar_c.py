import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

from robust_attention import UserError, evaluate, load_model
from robust_attention.data.images.splits import ImageData
from robust_attention.models import Preprocessing
from robust_attention.robustness.cells.images import ImageCell
from robust_attention.robustness.subject import model_crop
from robust_attention.robustness.trials import calibration_error
from tests.cifar_layouts import CLASSES, cifar, cifar_c, made_up
from tests.commands import SAMPLES, TINY, cut_short, mistake, run, suites
from tests.plain_scores import plain_ece

SHORT = *TINY, "task=cifar10", "batch_size=25", "optim=small", "augment=light", "model.patch_size=8"


def sample_images(split, each):
    """Tiny ImageNet's ten classes at 32 px, if they are there."""
    if SAMPLES is None:
        return made_up(10 * each, seed=len(split))
    folders = sorted((SAMPLES / "data/tiny_imagenet_10" / split).iterdir())
    files = [(file, label) for label, folder in enumerate(folders) for file in sorted(folder.iterdir())[:each]]
    pixels = [np.asarray(Image.open(file).convert("RGB").resize((32, 32))) for file, _ in files]
    return np.stack(pixels), np.array([label for _, label in files])


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    root = tmp_path_factory.mktemp("cifar")
    cifar(root, sample_images("train", 20), sample_images("val", 6))
    run("train", *SHORT, f"data.root={root}", "trainer.max_epochs=6", run_dir=root / "run")
    return root / "run"


@pytest.fixture
def checkpoint(trained):
    return shutil.copytree(trained, Path("run"))


def test_scores_equal_plain_counts(checkpoint, monkeypatch):
    folder, model = cifar_c("sets/cifar_c", sample_images("val", 6)), load_model(checkpoint).eval()
    cifar_c("sets/cifar_c", classes=100)
    monkeypatch.setenv("DATA_ROOT", str(Path("sets").absolute()))
    run("eval", checkpoint=checkpoint, suite="cifar_c", batch_size=16)
    record, labels, top1, ece = suites(checkpoint)["cifar_c"], np.load(folder / "labels.npy"), {}, {}
    for name in ("fog", "contrast"):
        with torch.no_grad():
            logits = model(torch.from_numpy(np.load(folder / f"{name}.npy")).permute(0, 3, 1, 2) / 255)
        confidence, right = logits.softmax(1).amax(1).numpy(), logits.argmax(1).numpy() == labels
        for level in range(5):
            rows = slice(60 * level, 60 * level + 60)
            top1[f"{name}/{level + 1}"] = 100 * right[rows].mean()
            ece[f"{name}/{level + 1}"] = plain_ece(confidence[rows], right[rows])
    assert len(set(top1.values())) > 2
    for metric, expected in (("top1", top1), ("ece", ece)):
        assert {name: cell[metric] for name, cell in record["cells"].items()} == pytest.approx(expected, abs=1e-3)
        assert record["metrics"][metric] == pytest.approx(np.mean(list(expected.values())), abs=1e-3)
    assert record["partial"]
    assert "no severity 1, 2, 3, 4, 5 of gaussian_noise" in record["missing"][0]
    assert "60 images at each severity, where CIFAR-10-C has 10,000" in record["missing"]
    assert "Cells: 0 scored" in run("eval", checkpoint=checkpoint, suite="cifar_c")


def test_a_model_of_some_classes_is_scored_on_those():
    options = f"data.root={cifar('data')}", "data.classes=[cat,truck]", f"suites.cifar_c.root={cifar_c('c')}"
    run("train", *SHORT, *options, "trainer.max_steps=1", "batch_size=4", suite="cifar_c", run_dir="run")
    assert suites("run")["cifar_c"]["cells"]["fog/1"]["samples"] == 4


def test_a_bad_set_is_named(checkpoint):
    def problem(root):
        return mistake("eval", f"suites.cifar_c.root={root}", checkpoint=checkpoint, suite="cifar_c")

    assert "docs/data.md" in problem("absent")
    assert "is CIFAR-100-C, with labels up to 99, and the model is of CIFAR-10" in problem(cifar_c("c", classes=100))
    assert "is CIFAR-100-C" in problem("c")
    folder = cifar_c("c")
    cut_short(folder / "fog.npy")
    assert "fog.npy is cut short" in problem(folder)
    np.save(folder / "fog.npy", np.load(folder / "contrast.npy")[:20])
    assert "fog.npy holds uint8 [20, 32, 32, 3], where labels.npy calls for uint8 [100, 32, 32, 3]" in problem(folder)
    np.save(folder / "labels.npy", np.load(folder / "labels.npy")[:20])
    assert "does not repeat the same labels for five severities" in problem(folder)


def test_full_confidence_counts_in_the_last_bin():
    assert calibration_error([1.0, 0.95], [False, True]) == pytest.approx(47.5, abs=1e-4)


def test_a_module_is_matched_by_name_and_gets_no_credit_for_nan(trained):
    model, options = load_model(trained), ("task=cifar10", "suite=cifar_c", f"suites.cifar_c.root={cifar_c('c')}")

    def scores(change, classes):
        module = torch.nn.Sequential(model)
        module.register_forward_hook(lambda _, __, logits: change(logits))
        found = evaluate(module, *options, classes=classes, image_size=32, crop_fraction=1)
        return dict(zip(found.metric, found.value, strict=True))

    assert scores(lambda x: x.flip(1), CLASSES[::-1]) == pytest.approx(scores(lambda x: x, CLASSES), abs=1e-3)
    assert scores(lambda x: x * torch.nan, CLASSES)["ece"] == pytest.approx(100)
    with pytest.raises(UserError, match="cannot tell which label plane has"):
        scores(lambda x: x, ["plane", *CLASSES[1:]])


def test_the_test_set_is_the_split_that_chose_the_best_weights(checkpoint):
    run("eval", "data.val_split=test", checkpoint=checkpoint / "checkpoints/best.ckpt")
    assert suites(checkpoint)["clean"]["weights"]["chosen_on_scored_split"]


def test_an_array_that_needs_no_crop_gives_the_samples_that_pillow_would():
    cifar(Path("data"))
    images = ImageData(source="cifar10", root="data").validation()
    model = SimpleNamespace(preprocessing=Preprocessing(32, crop_fraction=1.0))
    direct, decoded = (
        ImageCell(name="cell", images=lambda: images, crop=crop).samples(model) for crop in (None, model_crop(model))
    )
    assert type(direct) is not type(decoded)
    torch.testing.assert_close([direct[3], direct[7]], [decoded[3], decoded[7]], rtol=0, atol=0)
