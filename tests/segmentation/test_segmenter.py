import csv
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn.functional import interpolate

from robust_attention import load_model
from robust_attention.attention.rpc import RPC
from robust_attention.data.segmentation.ade20k import SegmentationData
from robust_attention.data.segmentation.transforms import WholeImages
from robust_attention.models import SegmentationModel
from robust_attention.models.segmenter import Segmenter, SegmenterConfig, resize_bilinear
from robust_attention.robustness.cells.confusion import ClassCounts, confusion_matrix, predict
from robust_attention.robustness.cells.scene_pictures import draw_row
from tests.commands import TINY_SEGMENTER, mistake, read, records, run, suites
from tests.layouts import scene, scene_folders

SHAPE = SegmenterConfig(image_size=16, patch_size=8, width=16, depth=3, heads=2)


@pytest.fixture(scope="module")
def learnt(tmp_path_factory):
    top = tmp_path_factory.mktemp("scenes")
    words = *TINY_SEGMENTER, f"data.root={scene_folders(top / 'ade')}", "trainer.max_epochs=40", "optim.lr=0.01"
    run("train", *words, logger="tensorboard", run_dir=top / "run")
    return top / "run"


@pytest.fixture
def own_run(learnt):
    return shutil.copytree(learnt, Path("run"))


@pytest.mark.parametrize(
    ("options", "encoder", "decoder"),
    [
        ({}, [0], [0]),
        ({"layers": [1, 2], "decoder_layers": []}, [1, 2], []),
        ({"layers": [], "decoder_layers": [1]}, [], [1]),
        ({"layers": [2], "decoder_layers": "all", "share_qk": False}, [2], [0, 1]),
    ],
)
def test_the_decoder_has_layers_of_its_own(options, encoder, decoder):
    network = Segmenter(SHAPE, 5, {"name": "rpc", **options})
    for part, layers in ((network.encoder, encoder), (network.decoder, decoder)):
        assert [i for i, block in enumerate(part.blocks) if isinstance(block.attn.variant, RPC)] == layers
    logits, extras = network.forward_with_extras(torch.randn(2, 3, 16, 16))
    assert len(extras.statistics) == len(encoder) + len(decoder)
    logits.square().mul(torch.rand_like(logits)).sum().backward()
    assert all(weight.grad.any() for weight in network.parameters())


def test_the_decoder_has_its_own_queries_and_dropout():
    network = Segmenter(SHAPE, 5, {"name": "softmax", "decoder_share_qk": True})
    assert [part.blocks[1].attn.qkv.out_features for part in (network.encoder, network.decoder)] == [48, 32]
    features = torch.randn(1, 16, 2, 2)
    assert not torch.equal(network.decoder(features)[0], network.decoder(features)[0])
    steady = Segmenter(replace(SHAPE, decoder_dropout=0), 5, {"name": "softmax"}).decoder
    assert torch.equal(steady(features)[0], steady(features)[0])


def test_the_prediction_and_the_truth_have_a_panel_each():
    predicted, truth, palette = torch.zeros(8, 8).long(), torch.ones(8, 8).long(), np.uint8([[1, 2, 3], [4, 5, 6]])
    row = draw_row(torch.full((3, 8, 8), 0.2), predicted, truth, "ab", palette)
    assert [row.getpixel((x, 50)) for x in (100, 330, 560)] == [(51, 51, 51), (1, 2, 3), (4, 5, 6)]


def test_absent_classes_are_left_out_and_broken_logits_are_wrong():
    logits = torch.eye(4)[[0, 0, 2, 1, 1, 3]].T[None].clone()
    logits[0, 0, 4] = torch.nan
    counts = ClassCounts.of(confusion_matrix(predict(logits), torch.tensor([[0, 0, 0, 1, 1, -100]]), 4))
    np.testing.assert_allclose(counts.iou(), [200 / 3, 50, 0, np.nan])
    assert counts.metrics() == pytest.approx({"miou": 350 / 9, "mean_accuracy": 175 / 3, "pixel_accuracy": 60})


def test_a_suites_stride_and_flip_reach_the_model(own_run, monkeypatch):
    asked, forward = [], SegmentationModel.forward
    monkeypatch.setattr(SegmentationModel, "forward", lambda *given, **how: asked.append(how) or forward(*given, **how))
    run("eval", "suites.clean.stride=5", "suites.clean.flip=true", "data.images=2", checkpoint=own_run)
    assert asked[-1] == {"stride": 5, "scales": [1], "flip": True}
    assert suites(own_run)["clean"]["missing"] == ["data.images leaves out 3 images"]


def test_the_score_is_that_of_the_loaded_model_at_each_masks_size(learnt):
    model, scenes = load_model(learnt), WholeImages(SegmentationData(root=str(learnt.parent / "ade")).validation())
    pairs = [(model(scenes[i][0][None] / 255)[0].argmax(0), scenes[i][1]) for i in range(5)]
    right, labelled = sum((a == b).sum() for a, b in pairs), sum((b >= 0).sum() for _, b in pairs)
    clean = suites(learnt)["clean"]
    assert clean["metrics"]["pixel_accuracy"] == pytest.approx(100 * right / labelled)
    assert clean["metrics"]["miou"] == pytest.approx(
        read(learnt / "results.json")["training"]["history"][-1]["val/miou"]
    )
    assert min(clean["class_iou"]["wall"], clean["class_iou"]["flag"]) > 70
    assert (clean["class_iou"]["sky"], clean["samples"], clean["warnings"]) == (None, 5, [])


def test_scales_and_flip_average_the_views(learnt):
    model, image = load_model(learnt), torch.rand(1, 3, 20, 90)
    mirrored = (model(image).softmax(1) + model(image.flip(3)).flip(3).softmax(1)) / 2
    torch.testing.assert_close(model(image, flip=True).exp(), mirrored, atol=1e-4, rtol=1e-3)
    scaled = (model(image, scales=[0.5]).softmax(1) + model(image, scales=[2]).softmax(1)) / 2
    torch.testing.assert_close(model(image, scales=[0.5, 2]).exp(), scaled)
    assert not torch.allclose(model(image, scales=[0.5]), model(image), atol=0.01)


def test_pictures_reach_the_folder_and_the_logger(learnt):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    picture = np.array(Image.open(learnt / suites(learnt)["clean"]["cells"]["clean"]["picture"]))
    wall = (picture == [120, 120, 120]).all(-1).sum(0)
    assert wall[:224].max() < 10 < wall[228:452].max()
    assert EventAccumulator(str(learnt / "logs/version_0")).Reload().Tags()["images"] == ["clean/clean"]


def test_corruptions_and_attacks_lower_the_score_and_are_reported(own_run):
    grid = "suites.corruptions.corruptions=[contrast,fog]", "suites.corruptions.severities=[1,5]"
    attacks = "suites.pgd.eps=[0,64/255]", "suites.pgd.steps=10", "suites.fgsm.eps=64/255"
    run(
        "eval", *grid, *attacks, "suites.clean.scales=[0.5,1]", checkpoint=own_run, suite="[clean,corruptions,fgsm,pgd]"
    )
    (clean, scaled), (corrupted,) = records(own_run, "clean"), records(own_run, "corruptions")
    unmoved, pgd, fgsm = (one["metrics"] for one in records(own_run, "pgd") + records(own_run, "fgsm"))
    assert unmoved == clean["metrics"] != scaled["metrics"]
    assert max(pgd["miou"], fgsm["miou"], corrupted["cells"]["contrast/5"]["miou"]) < clean["metrics"]["miou"] - 5
    assert corrupted["missing"] == ["a limit of 2 of 19 corruptions, at 2 of 5 severities"]
    assert all((own_run / cell["picture"]).is_file() for cell in corrupted["cells"].values())

    assert "clean (multi-scale): mIoU" in run("report", own_run)
    page = Path("report/report.html").read_text()
    assert all(text in page for text in ("mIoU for each corruption", "IoU for each class", ">flag<", "against budget"))
    with Path("report/report.csv").open() as table:
        assert {row["metric"] for row in csv.DictReader(table)} == {
            "miou",
            "miou/fog",
            "miou/contrast",
            "mean_accuracy",
            "pixel_accuracy",
        }


@pytest.mark.long
def test_the_elliptical_preset_is_whole_also_on_a_tiny_image(own_run):
    scene_folders(Path("tiny"), (1, 1))
    for picture, file in zip(
        scene(0, (20, 3)), ("images/validation/0.jpg", "annotations/validation/0.png"), strict=True
    ):
        picture.save(f"tiny/{file}")
    run("eval", "data.root=tiny", "suites.corruptions.preset=elliptical", checkpoint=own_run, suite="corruptions")
    found = suites(own_run)["corruptions"]
    assert (found["samples"], found["partial"], found["protocol"]["preset"]) == (19 * 3, False, "elliptical")


def test_crops_without_a_label_train_on():
    for mask in scene_folders(Path("ade")).glob("annotations/training/*"):
        Image.open(mask).point(lambda _: 0).save(mask)
    run("train", *TINY_SEGMENTER, "data.root=ade", "trainer.max_steps=2", run_dir="run")
    assert read("run/results.json")["training"]["history"][-1]["train/loss"] == 0


def test_sgd_follows_the_published_polynomial():
    words = "optim=segmenter", "trainer.max_steps=4", "trainer.log_every_n_steps=1"
    run("train", *TINY_SEGMENTER, f"data.root={scene_folders(Path('ade'))}", *words, run_dir="run")
    with Path("run/logs/version_0/metrics.csv").open() as log:
        rates = [float(row["lr"]) for row in csv.DictReader(log)]
    assert rates == pytest.approx([(1e-3 - 1e-5) * (1 - step / 4) ** 0.9 + 1e-5 for step in range(4)])
    group = torch.load("run/checkpoints/last.ckpt")["optimizer_states"][0]["param_groups"][0]
    assert (group["momentum"], group["nesterov"]) == (0.9, True)


@pytest.mark.slow
@pytest.mark.long
def test_the_small_recipe_learns_eight_real_images(sample_data):
    run("train", "experiment=ade20k_mini", f"data.root={sample_data}", "trainer.max_epochs=50", run_dir="run")
    clean = suites("run")["clean"]
    assert clean["metrics"]["pixel_accuracy"] > 45
    assert "trained on some or all of the scored images" in clean["warnings"][0]


def test_mistakes_are_named(own_run):
    assert "would skip pixels" in mistake("eval", "suites.clean.stride=99", checkpoint=own_run)
    assert "does not fit the task ade20k" in mistake("eval", checkpoint=own_run, suite="square")
    assert "decoder_layers names layer 2" in mistake("train", "task=ade20k", "attention.decoder_layers=[2]")
    assert "add init_from=<run>" in mistake("train", "experiment=ade20k_rpc")


@pytest.mark.parametrize(("before", "after"), [((4, 4), (64, 64)), ((3, 5), (40, 33))])
def test_the_resize_agrees_with_interpolate_and_its_gradient_is_matrix_products(before, after):
    logits = torch.randn(2, 3, *before, generator=torch.Generator().manual_seed(0), requires_grad=True)
    found, expected = resize_bilinear(logits, *after), interpolate(logits, after, mode="bilinear")
    torch.testing.assert_close(found, expected, atol=2e-6, rtol=0)
    upstream = expected.detach()
    with torch.profiler.profile() as profile:
        gradient = torch.autograd.grad(found, logits, upstream)
    assert not [event.name for event in profile.events() if "upsample" in event.name]
    torch.testing.assert_close(gradient, torch.autograd.grad(expected, logits, upstream), atol=1e-3, rtol=1e-5)
