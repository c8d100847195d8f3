import shutil
from pathlib import Path

import pytest
import torch

from robust_attention import load_model
from robust_attention.errors import UserError
from robust_attention.models.loading import weights_hash


class WritesAFile:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


def test_a_checkpoint_alone_rebuilds_its_model(trained_run):
    shutil.copy(trained_run / "checkpoints/last.ckpt", "alone.ckpt")
    model, stored = load_model("alone.ckpt"), torch.load("alone.ckpt", weights_only=True)
    assert not model.training
    assert model.classes == tuple("0123456789")
    torch.testing.assert_close(model.network.state_dict(), stored["state_dict"])
    images = torch.rand(2, 3, 32, 32)
    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]]).view(2, 3, 1, 1)
    torch.testing.assert_close(model(images), model.network((images - mean) / std))


def test_a_folder_means_the_raw_weights_of_last(trained_run):
    hashes = [
        weights_hash(model.network)
        for model in (
            load_model(trained_run),
            load_model(trained_run / "checkpoints/last.ckpt"),
            load_model(trained_run, weights="ema"),
        )
    ]
    assert hashes[0] == hashes[1] != hashes[2]


@pytest.mark.parametrize(
    "damage",
    [lambda b: b[: len(b) // 2], lambda b: b"", lambda b: b[: len(b) // 2] + b"flip" + b[len(b) // 2 + 4 :]],
    ids=["cut", "empty", "flipped"],
)
def test_damage_is_named(trained_run, damage):
    Path("bad.ckpt").write_bytes(damage((trained_run / "checkpoints/last.ckpt").read_bytes()))
    with pytest.raises(UserError, match=r"bad\.ckpt is cut short or damaged"):
        load_model("bad.ckpt")


@pytest.mark.parametrize("content", [{"state_dict": {}}, [1], {"model": WritesAFile()}], ids=["other", "list", "code"])
def test_a_foreign_file_is_named_and_never_run(content):
    torch.save(content, "foreign.ckpt")
    with pytest.raises(UserError, match="not a robust-attention checkpoint"):
        load_model("foreign.ckpt")
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda stored: stored.update(format_version=2), "upgrade"),
        (lambda stored: stored["state_dict"].pop("head.bias"), r"head\.bias"),
    ],
)
def test_what_does_not_fit_is_not_loaded(trained_run, edit, message):
    stored = torch.load(trained_run / "checkpoints/last.ckpt", weights_only=True)
    edit(stored)
    torch.save(stored, "edited.ckpt")
    with pytest.raises(UserError, match=message):
        load_model("edited.ckpt")
