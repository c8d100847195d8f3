"""`evaluate` takes from a module what it shows of its input and its output, and asks for the rest."""

import pytest
import timm
import torch
import torchvision
from torch import nn

from robust_attention import UserError, evaluate
from robust_attention.models.own_module import as_model

DIGITS = {"classes": list("0123456789"), "image_size": 8}


def linear():
    torch.manual_seed(0)
    return nn.Sequential(nn.Flatten(), nn.Linear(192, 10))


def scores(model, **options):
    found = evaluate(model, "task=digits", "suite=[clean,fgsm]", "data.workers=0", **DIGITS | options)
    return found.value.tolist()


def wrapped(module, classes=None, size=None, mean=None, std=None):
    return as_model(module, classes, size, None, mean, std, lambda: 1.0)


def test_probabilities_score_as_their_logits():
    assert scores(nn.Sequential(linear(), nn.Softmax(1))) == pytest.approx(scores(linear()), abs=1e-3)
    with pytest.raises(UserError, match="ends in a sigmoid"):
        scores(nn.Sequential(linear(), nn.Sigmoid()))


def test_mean_and_std_normalise_the_input():
    inside = nn.Sequential(torchvision.transforms.Normalize(0.5, 0.25), linear())
    assert scores(linear(), mean=0.5, std=[0.25] * 3) == pytest.approx(scores(inside), abs=1e-3)


def test_a_timm_model_with_an_imagenet_head_gets_its_own_preprocessing():
    network = timm.create_model("resnet10t.c3_in1k")
    model, published = wrapped(network), network.pretrained_cfg
    assert (model.preprocessing.mean, model.preprocessing.crop_fraction) == (published["mean"], published["crop_pct"])
    assert model.classes[0] == "n01440764"
    assert network.training
    assert wrapped(torch.compile(network)).preprocessing == model.preprocessing


@pytest.mark.parametrize(
    "build",
    [
        lambda: timm.create_model("resnet10t", num_classes=3),
        lambda: nn.Sequential(timm.create_model("resnet10t", num_classes=3)),
        lambda: torchvision.models.squeezenet1_1(num_classes=3),
        lambda: nn.Sequential(*timm.create_model("resnet10t", num_classes=3).children()),
        lambda: nn.Sequential(
            nn.Upsample(16, mode="bicubic"), timm.models.VisionTransformer(16, 8, 3, 3, "token", 8, 1, 1)
        ),
    ],
)
def test_a_library_model_on_raw_pixels_is_refused_until_its_normalisation_is_known(build):
    with pytest.raises(UserError, match="add the mean="):
        wrapped(build(), list("abc"), 32)
    assert wrapped(build(), list("abc"), 32, 0, 1).preprocessing.std == (1, 1, 1)
    normalising = nn.Sequential(torchvision.transforms.Normalize(0.5, 0.25), build())
    assert wrapped(normalising, list("abc"), 32).preprocessing.mean == (0, 0, 0)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_torchscript_hides_its_normalisation_so_it_is_asked_for():
    traced = torch.jit.trace(torchvision.models.squeezenet1_1(num_classes=3).eval(), torch.rand(1, 3, 32, 32))
    with pytest.raises(UserError, match="add the mean="):
        wrapped(traced, list("abc"), 32)
