"""Each suite against a plain count that shares no code with it."""

import shutil
from importlib.resources import files
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from sklearn.metrics import average_precision_score, roc_auc_score
from torchvision import transforms

from robust_attention import load_model
from robust_attention.robustness.suites import imagenet_c, published
from robust_attention.runs.metrics import (
    ALEXNET_CLEAN_ERROR,
    ALEXNET_ERRORS,
    mean_corruption_error,
    relative_corruption_error,
)
from tests.commands import TINY, mistake, records, run, suites
from tests.layouts import class_folders, labelled_files, link_folders, split_folders
from tests.plain_scores import plain_ece

RESNET = "timm/resnet18.a1_in1k"
NORMALISE = [transforms.ToTensor(), transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))]
RESNET_CROP = [transforms.Resize(235, transforms.InterpolationMode.BICUBIC), transforms.CenterCrop(224)]


def wnids(name="imagenet_synsets.txt"):
    return (files("timm.data") / "_info" / name).read_text().split()


WNIDS = wnids()


@pytest.fixture(scope="module")
def photos(sample_data):
    return labelled_files(sample_data / "imagenet_samples")


@pytest.fixture(scope="module")
def resnet_logits(photos):
    model = timm.create_model(RESNET.removeprefix("timm/"), pretrained=True).eval()

    @torch.no_grad()
    def logits(labelled, classes, crop=RESNET_CROP):
        prepare = transforms.Compose(crop + NORMALISE)
        batch = torch.stack([prepare(Image.open(file).convert("RGB")) for file, _ in labelled])
        return model(batch)[:, [WNIDS.index(name) for name in classes]]

    return logits


def count(logits, labelled, classes):
    ranked = [[classes[index] for index in row] for row in logits.argsort(descending=True).tolist()]
    hits = {k: [name in row[:k] for row, (_, name) in zip(ranked, labelled, strict=True)] for k in (1, 5)}
    scores = {f"top{k}": 100 * np.mean(found) for k, found in hits.items()}
    scores["ece"] = plain_ece(logits.softmax(1).amax(1), hits[1])
    return scores, "".join(str(int(hit)) for hit in hits[1])


@pytest.mark.parametrize(
    ("suite", "unpacked", "class_list"),
    [
        ("imagenet_a", "imagenet-a", "imagenet_a_synsets.txt"),
        ("imagenet_r", "imagenet-r", "imagenet_r_synsets.txt"),
        ("imagenet_sketch", "sketch", "imagenet_synsets.txt"),
        ("imagenet_v2", "imagenetv2-matched-frequency-format-val", "imagenet_synsets.txt"),
        ("clean", "val", "imagenet_synsets.txt"),
    ],
)
def test_a_partial_set_equals_a_plain_count(photos, resnet_logits, monkeypatch, suite, unpacked, class_list):
    classes = wnids(class_list)
    chosen = [photo for photo in photos if photo[1] in classes[3 :: len(classes) // 20]]
    rename = (lambda name: str(WNIDS.index(name))) if suite == "imagenet_v2" else str
    folder = link_folders(Path("data", suite.replace("clean", "imagenet"), unpacked), chosen, rename)
    (folder / "README.txt").write_text("As in the archive.")
    monkeypatch.setenv("DATA_ROOT", "data")
    run("eval", checkpoint=RESNET, suite=suite, batch_size=13)

    (record,) = records("runs/imagenet/timm-resnet18.a1_in1k")
    chosen.sort(key=lambda photo: rename(photo[1]))
    accuracy, correct = count(resnet_logits(chosen, classes), chosen, classes)
    assert 50 < accuracy["top1"] < 100
    assert record["metrics"] == pytest.approx(accuracy, abs=1e-3)
    assert record["per_sample"][suite]["correct"] == correct
    assert (record["samples"], record["partial"]) == (len(chosen), suite != "clean")


def test_imagenet_o_equals_scikit_learn(photos, resnet_logits, sample_data):
    classes = (sample_data / "imagenet_meta/imagenet_o_synsets.txt").read_text().split()
    inliers, others = ([photo for photo in photos if (photo[1] in classes) == inside] for inside in (True, False))
    outliers = [(file, name) for (file, _), name in zip(others[::70], classes, strict=False)]
    link_folders(Path("imagenet/val"), inliers[:30] + others[:9])
    link_folders(Path("imagenet-o"), outliers)
    run(
        "eval",
        "suites.imagenet_o.root=imagenet-o",
        "data.root=imagenet",
        checkpoint=RESNET,
        suite="imagenet_o",
        run_dir="run",
    )

    scores = -resnet_logits(outliers + inliers[:30], classes).softmax(1).amax(1)
    truth = [1] * len(outliers) + [0] * 30
    found = suites("run")["imagenet_o"]
    assert found["metrics"]["aupr"] == pytest.approx(100 * average_precision_score(truth, scores))
    assert found["metrics"]["auroc"] == pytest.approx(100 * roc_auc_score(truth, scores))
    assert found["samples"] == len(truth)


def test_imagenet_c_is_only_normalised_and_a_part_has_no_mce(photos, resnet_logits):
    expected = {}
    for cell, group, spread in (("shot_noise/2", "noise", 25), ("fog/5", "", 50)):
        made = []
        for seed, (file, name) in enumerate(photos[::50]):
            pixels = np.asarray(transforms.Compose(RESNET_CROP)(Image.open(file).convert("RGB")))
            noisy = (pixels + np.random.RandomState(seed).normal(0, spread, pixels.shape)).clip(0, 255)
            made.append((Path("c", group, cell, name, file.name), name))
            made[-1][0].parent.mkdir(parents=True)
            Image.fromarray(noisy.astype(np.uint8)).save(made[-1][0], "JPEG", quality=85)
        expected[cell] = count(resnet_logits(made, WNIDS, crop=[]), made, WNIDS)
    printed = run("eval", "suites.imagenet_c.root=c", checkpoint=RESNET, suite="imagenet_c", run_dir="run")

    (record,) = records("run")
    assert {cell: found["correct"] for cell, found in record["per_sample"].items()} == {
        cell: correct for cell, (_, correct) in expected.items()
    }
    means = {key: np.mean([accuracy[key] for accuracy, _ in expected.values()]) for key in ("top1", "top5", "ece")}
    assert record["metrics"] == pytest.approx(means, abs=1e-3)
    assert "no severity 1, 3, 4, 5 of shot_noise" in record["missing"]
    assert "There is no mCE" in printed


def test_alexnets_errors_give_100():
    assert mean_corruption_error(ALEXNET_ERRORS) == pytest.approx(100)
    assert relative_corruption_error(ALEXNET_ERRORS, ALEXNET_CLEAN_ERROR) == pytest.approx(100)


# Three classes of ImageNet-A, and one that it lacks.
CLASSES = [WNIDS[index] for index in (0, 6, 11, 13)]


@pytest.fixture(scope="module")
def small_run(tmp_path_factory):
    root = tmp_path_factory.mktemp("small")
    words = "experiment=imagenet_mini", "model.image_size=32", "batch_size=8", "trainer.max_epochs=10"
    run("train", *TINY, *words, f"data.root={split_folders(root / 'data', CLASSES)}", run_dir=root / "run")
    return root / "run"


def test_a_whole_imagenet_c_gets_both_mces(small_run, monkeypatch):
    # An ImageNet of four classes and eight images.
    monkeypatch.setattr(imagenet_c.ImageNetC, "image_count", 8)
    monkeypatch.setattr(imagenet_c, "_PUBLISHED_SIZE", 32)
    for module in (imagenet_c, published):
        monkeypatch.setattr(module, "imagenet_classes", lambda *_: tuple(CLASSES))
    for seed, name in enumerate([*ALEXNET_ERRORS, "spatter"]):
        for level in range(1, 6):
            class_folders(Path("c", name, str(level)), CLASSES, seed=10 * seed + level, size=(32, 32))
    words = "suites.imagenet_c.root=c", "suites.imagenet_c.corruptions=[standard,spatter]", "suite=[clean,imagenet_c]"
    run("eval", *words, checkpoint=small_run, run_dir="run")

    found, clean_error = suites("run")["imagenet_c"], 100 - suites("run")["clean"]["metrics"]["top1"]
    errors = np.array([[100 - found["cells"][f"{name}/{s}"]["top1"] for s in range(1, 6)] for name in ALEXNET_ERRORS])
    alexnet = np.array(list(ALEXNET_ERRORS.values()))
    assert not found["partial"]
    assert found["metrics"]["mce"] == pytest.approx(100 * np.mean(errors.mean(1) / alexnet))
    relative = (errors.mean(1) - clean_error) / (alexnet - 43.48)
    assert found["metrics"]["relative_mce"] == pytest.approx(100 * np.mean(relative))

    run("eval", *words[:2], "data.root=absent", suite="imagenet_c", checkpoint=small_run, run_dir="run")
    assert suites("run")["imagenet_c"]["metrics"] == found["metrics"]

    next(Path("c/fog/3").glob("*/*")).unlink()
    run("eval", *words, checkpoint=small_run, run_dir="run")
    assert "mce" not in suites("run")["imagenet_c"]["metrics"]
    assert suites("run")["imagenet_c"]["missing"][0].startswith("fog/3: 7 images")


def test_imagenet_c_of_another_size_says_what_was_done_to_it(small_run):
    class_folders(Path("c/fog/1"), CLASSES, size=(64, 64))
    printed = run("eval", "suites.imagenet_c.root=c", suite="imagenet_c", checkpoint=small_run, run_dir="run")
    assert "another size than the published 224 px, of which the central 32 px count" in printed


def test_a_model_of_some_classes_is_scored_on_those_it_shares(small_run):
    class_folders(Path("a"), [*CLASSES[2:], WNIDS[15]], count=9, size=(32, 32))
    printed = run("eval", "suites.imagenet_a.root=a", checkpoint=small_run, suite="imagenet_a", run_dir="run")
    shared = [photo for photo in labelled_files("a") if photo[1] in CLASSES]
    with torch.no_grad():
        logits = load_model(small_run)(torch.stack([NORMALISE[0](Image.open(file)) for file, _ in shared]))
    assert records("run")[0]["per_sample"]["imagenet_a"]["correct"] == count(logits[:, 1:], shared, CLASSES[1:])[1]
    assert "3 of the 200 classes of ImageNet-A, so 18 of 27 images count" in printed


def test_suites_run_after_training_and_eval_remembers_their_options(small_run):
    class_folders(Path("a"), CLASSES[1:])
    words = "experiment=imagenet_mini", "batch_size=8", "trainer.max_steps=1", f"data.root={small_run.parent / 'data'}"
    run(
        "train", *TINY, *words, "suite=[imagenet_a]", "suites.imagenet_a.root=a", "suites.fgsm.eps=3/255", run_dir="run"
    )
    assert suites("run").keys() == {"clean", "imagenet_a"}
    assert "fgsm 3/255" in run("eval", checkpoint="run", suite="[imagenet_a,fgsm]")


@pytest.mark.parametrize(
    ("suite", "folder", "classes", "message"),
    [
        ("imagenet_a", "", [WNIDS[6], WNIDS[0]], f"{WNIDS[0]}, which is no class of ImageNet-A"),
        ("imagenet_a", "", [WNIDS[15]], "shares no class with ImageNet-A"),
        ("imagenet_v2", "", ["0", "1000"], "1000, which is no class of ImageNet-V2"),
        ("imagenet_c", "rain/1", CLASSES, "rain is no corruption"),
        ("imagenet_c", "fog/6", CLASSES, "no severity from 1 to 5"),
        ("imagenet_c", "fog/1", [WNIDS[0], "junk"], "junk, which is no class"),
    ],
)
def test_wrong_data_is_named_before_any_suite_starts(small_run, suite, folder, classes, message):
    class_folders(Path("data", folder), classes)
    assert message in mistake(
        "eval", f"suites.{suite}.root=data", checkpoint=small_run, suite=f"[clean,{suite}]", run_dir="run"
    )
    assert not Path("run").exists()


def test_an_unknown_validation_folder_is_named(small_run):
    class_folders(shutil.copytree(small_run.parent / "data/val", Path("val")), ["junk"])
    assert "junk, which is no class of the model" in mistake(
        "eval", "data.root=val", checkpoint=small_run, run_dir="run"
    )
