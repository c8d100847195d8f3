"""Weights as they lie on a node with no network."""

from pathlib import Path

import pytest
import timm
import torch
from timm.models._hub import save_for_hf

from robust_attention.models.parents import Parent
from tests.commands import TINY, cut_short, mistake, read, run
from tests.models.test_import_and_export import STATE, RunsCode, save_theirs

SIZES = {"img_size": 32, "patch_size": 8, "embed_dim": 16, "depth": 2, "num_heads": 1}


@pytest.fixture(scope="module")
def deit():
    return timm.create_model("deit_tiny_patch16_224", **SIZES).eval()


def prefixed(state, prefix):
    return {prefix + name: tensor for name, tensor in state.items()}


def assert_same_logits(source, deit):
    images = torch.randn(2, 3, 32, 32)
    torch.testing.assert_close(Parent.load(source).model.network(images), deit(images))


@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod.", "module._orig_mod.", "model.network."])
@pytest.mark.parametrize("key", [None, "model", "state_dict"])
def test_a_file_of_weights_is_read_under_any_wrapper(deit, prefix, key):
    state = prefixed(deit.state_dict(), prefix)
    torch.save({key: state, "epoch": 3} if key else state, "deit.pth")
    assert_same_logits("deit.pth", deit)


def test_tensors_beside_the_model_are_named_and_a_second_model_is_refused(deit):
    state = prefixed(deit.state_dict(), "model.")
    torch.save({"state_dict": state | {"criterion.weight": torch.ones(3)}}, "lightning.ckpt")
    assert_same_logits("lightning.ckpt", deit)
    torch.save(state | prefixed(deit.state_dict(), "teacher."), "two.pth")
    assert "several models, under model., teacher." in mistake("train", *TINY, init_from="two.pth")


def test_a_downloaded_timm_folder_starts_a_run_and_goes_by_its_weights(deit):
    deit.pretrained_cfg["input_size"] = 3, 32, 32
    save_for_hf(deit, "download", model_args=SIZES, safe_serialization=True)
    for source in ("download", "timm/download", "download/model.safetensors"):
        assert_same_logits(source, deit)
    run(
        "train",
        *TINY,
        "model.patch_size=8",
        "model.mlp_ratio=4",
        "trainer.max_steps=1",
        init_from="download",
        run_dir="run",
    )
    assert read("run/status.json")["settings"]["init_from"]["pretrained"].startswith("timm/deit_tiny_patch16_224@")
    cut_short("download/model.safetensors")
    assert "cut short" in mistake("train", *TINY, init_from="download")


def test_nothing_in_a_file_of_weights_is_run(deit):
    torch.save({"model": deit.state_dict(), "hook": RunsCode()}, "deit.pth")
    assert "could run code" in mistake("train", *TINY, init_from="deit.pth")
    assert not Path("ran").exists()


def test_import_removes_a_wrappers_prefix():
    save_theirs(prefixed(STATE, "module._orig_mod."))
    run("import", "theirs.pth", "imported")
    assert torch.equal(Parent.load("imported").model.network.head.weight, STATE["head.weight"])
