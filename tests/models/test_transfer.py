from dataclasses import replace
from pathlib import Path

import pytest
import timm
import torch

from robust_attention import load_model
from robust_attention.errors import UserError
from robust_attention.models import ImageClassifier, Preprocessing, Segmenter, VisionTransformer
from robust_attention.models.segmenter import SegmenterConfig
from robust_attention.models.timm.pretrained import load_timm_vit
from robust_attention.models.transfer import transfer_model, transfer_weights
from robust_attention.runs.weight_source import WeightSource
from tests.commands import TINY, TINY_SEGMENTER, mistake, read, run
from tests.layouts import scene_folders

SHAPE = SegmenterConfig(image_size=16, patch_size=8, width=16, depth=2, heads=2, init="torch")
SMALL_TIMM = {"embed_dim": 16, "depth": 2, "num_heads": 1}


def vit(name, classes=3, **changes):
    return VisionTransformer(replace(SHAPE.encoder(), **changes), classes, {"name": name}).eval()


@pytest.fixture
def small_timm_models(monkeypatch):
    """Each name's architecture and preprocessing, small and with seeded weights."""
    create = timm.create_model

    def create_small(name, pretrained):
        torch.manual_seed(0)
        return create(name, **(SMALL_TIMM if "res" not in name else {}))

    monkeypatch.setattr(timm, "create_model", create_small)


def test_an_encoder_gets_a_classifiers_features():
    source, images = vit("rpc"), torch.randn(2, 3, 32, 32)
    target = Segmenter(replace(SHAPE, image_size=32), 5, {"name": "rpc"}).eval()
    transfer = transfer_weights(source, target)
    torch.testing.assert_close(target.encoder.feature_map(images)[0], source.feature_map(images)[0])
    assert transfer.dropped == ["head.weight", "head.bias"]
    assert transfer.added == [f"decoder.{name}" for name in target.decoder.state_dict()]
    assert "positions resized from 2×2 to 4×4; not loaded: head.*; new: decoder.*" in str(transfer)


def test_queries_are_copied_from_the_keys_or_dropped():
    shared, separate, images = vit("symmetric"), vit("softmax"), torch.randn(2, 3, 16, 16)
    assert "blocks.1.attn.qkv.weight[q]" in transfer_weights(shared, separate, [0, 1, 2]).added
    torch.testing.assert_close(separate(images), shared(images))
    separate = vit("softmax")
    assert "blocks.1.attn.qkv.weight[q]" in transfer_weights(separate, shared).dropped
    assert torch.equal(shared.blocks[1].attn.qkv.weight, separate.blocks[1].attn.qkv.weight[16:])


def test_a_head_is_kept_for_classes_of_the_same_name():
    source, images = ImageClassifier(vit("rpc"), "abc", Preprocessing(16)), torch.rand(2, 3, 16, 16)
    subset, other = (
        ImageClassifier(vit("rpc", 2), "ca", Preprocessing(16)),
        ImageClassifier(vit("rpc"), "abd", Preprocessing(16)),
    )
    assert not transfer_model(source, subset).added
    torch.testing.assert_close(subset(images), source(images)[:, [2, 0]])
    assert transfer_model(source, other).added == ["head.weight", "head.bias"]


def test_another_head_count_is_refused_though_the_tensors_fit():
    with pytest.raises(UserError, match=r"add model\.heads=2"):
        transfer_weights(vit("rpc"), vit("rpc", heads=4))


def test_a_segmenter_starts_from_a_run_and_says_so(trained_run):
    words = *TINY_SEGMENTER, f"data.root={scene_folders(Path('ade'))}", "trainer.max_steps=1", "optim.lr=1e-12"
    assert "add model.width=32" in mistake("train", *words, init_from=trained_run)
    printed = run("train", *words, "model.width=32", "model.image_size=48", init_from=trained_run, run_dir="run")
    assert "positions resized from 4×4 to 6×6; not loaded: head.*; new: decoder.*" in printed
    torch.testing.assert_close(
        load_model("run").network.encoder.norm.weight, load_model(trained_run).network.norm.weight
    )
    assert read("run/results.json")["parent"]["dropped"] == ["head.weight", "head.bias"]


def test_timm_weights_bring_their_normalisation(small_timm_models):
    words = *TINY, "model.patch_size=16", "model.mlp_ratio=4", "trainer.max_steps=1"
    printed = run("train", *words, init_from="timm/vit_tiny_patch16_224", run_dir="run")
    assert "positions resized from 14×14 to 2×2" in printed
    assert read("run/results.json")["parent"]["dropped"][:3] == [
        *(f"blocks.0.attn.qkv.{n}[q]" for n in ("weight", "bias")),
        "head.weight",
    ]
    assert list(load_model("run").preprocessing.mean) == [0.5] * 3


@pytest.mark.parametrize(
    ("name", "cause"),
    [("resnet18", "no vision transformer"), ("deit_tiny_distilled_patch16_224", "dist_token")],
)
def test_timm_weights_that_do_not_fit_are_refused(small_timm_models, name, cause):
    with pytest.raises(UserError, match=cause):
        load_timm_vit(WeightSource.parse(f"timm/{name}"))


@pytest.mark.parametrize("form", ["matrix", "scalar"])
def test_a_segmenter_starts_its_matrix_afresh_and_keeps_alpha(form):
    attention = {"name": "scaled", "form": form}
    source, target = VisionTransformer(SHAPE.encoder(), 3, attention), Segmenter(SHAPE, 5, attention)
    for weight in source.parameters():
        weight.data += 1
    transfer_weights(source, target)
    (weight,) = target.encoder.blocks[0].attn.variant.parameters()
    assert (weight == (form == "scalar")).all()
