"""`model=timm`: any timm classifier as the backbone."""

from pathlib import Path

import pytest
import timm
import torch
from timm.models._hub import save_for_hf

from robust_attention import load_model
from robust_attention.runs.exports import state_hash
from tests.commands import mistake, read, run, same_scores, stored, suites
from tests.processes import launch

SHORT = (
    *("model=timm", "model.image_size=28", "batch_size=8", "trainer.max_steps=2", "trainer.limit_val_batches=1"),
    *("suites.clean.samples=8", "trainer.accelerator=cpu", "data.workers=0"),
)
SIZES = {"embed_dim": 16, "depth": 2, "num_heads": 2, "patch_size": 14}
SMALL = [f"model.kwargs.{key}={value}" for key, value in SIZES.items()]
IMAGES = torch.rand(2, 3, 28, 28, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(
    "choice",
    [
        ["model.name=test_resnet", "ema.enabled=true"],
        ["model.name=deit3_small_patch16_224", "attention=rpc", "diagnostics=true", *SMALL],
        ["model.name=vit_small_patch14_reg4_dinov2", "attention=elliptical", "activation_checkpointing=true", *SMALL],
    ],
    ids=["resnet", "deit3", "dinov2"],
)
def test_it_trains_is_scored_and_exports(choice):
    run("train", *SHORT, *choice, "suite=fgsm", "suites.fgsm.samples=4", run_dir="run")
    run("export", "run", "exported")
    assert torch.equal(load_model("exported")(IMAGES), load_model("run")(IMAGES))
    run("eval", "suites.clean.samples=8", checkpoint="exported")
    assert suites("exported")["clean"]["metrics"] == same_scores(suites("run")["clean"]["metrics"])
    assert read("run/results.json")["settings"]["backbone"] == "timm"
    assert "fgsm" in run("report", "run", "--format=terminal")


@pytest.mark.parametrize("name", ["deit3_small_patch16_224", "vit_small_patch14_reg4_dinov2"])
@pytest.mark.parametrize("source", ["download", "weights.pth"])
def test_fine_tuning_starts_from_the_pretrained_features(name, source):
    theirs = timm.create_model(name, img_size=28, num_classes=0, **SIZES).eval()
    for weight in theirs.parameters():
        torch.nn.init.normal_(weight, std=0.3)
    theirs.pretrained_cfg["input_size"] = 3, 28, 28
    save_for_hf(theirs, "download", model_args=SIZES | {"img_size": 28}, safe_serialization=True)
    torch.save({"model": theirs.state_dict()}, "weights.pth")
    frozen = *SHORT, *SMALL, f"model.name={name}", f"init_from={source}", "optim.lr=1e-12"
    run("train", *frozen, run_dir="run")
    torch.testing.assert_close(load_model("run").network.timm.forward_features(IMAGES), theirs.forward_features(IMAGES))

    printed = run("train", *frozen, "attention=rpc", "model.image_size=56", run_dir="rpc")
    assert "positions resized from 2×2 to 4×4" in printed
    assert read("rpc/results.json")["parent"]["dropped"] == [
        "timm.blocks.0.attn.qkv.weight[q]",
        "timm.blocks.0.attn.qkv.bias[q]",
    ]


@pytest.mark.slow
def test_two_ranks_validate_a_model_with_batch_norm_as_it_is_saved():
    options = *SHORT, "model.name=test_resnet", "trainer.limit_val_batches=1.0", "suites.clean.samples=null"
    ended = launch("train", *options, "model.image_size=32", ranks=2, run_dir="run")
    assert ended.codes == [0, 0], ended.printed
    validated = read("run/results.json")["training"]["history"][-1]
    assert validated["val/top5"] == pytest.approx(suites("run")["clean"]["metrics"]["top5"])
    assert state_hash(stored("run")["state_dict"]) == suites("run")["clean"]["weights"]["hash"]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("seed=0", "model.name is not set"),
        ("model.name=resnet_18", "try resnet18"),
        ("model.name='hf-hub:timm/resnet18'", "which timm does not have"),
        ("model.name=test_resnet attention=rpc", "train it as it is, with attention=softmax"),
        ("model.name=test_resnet diagnostics=true", "this model has none"),
        ("model.name=test_resnet model.kwargs.checkpoint_path=x", "cannot be set"),
        ("model.name=test_resnet model.kwargs.nothing=1", "timm cannot build"),
        ("model.name=test_resnet model.pretrained=true init_from=run", "give one of the two"),
        ("model.name=test_resnet task=wikitext103", "does not fit the task"),
    ],
)
def test_a_mistake_is_one_line(overrides, message):
    assert message in mistake("train", *SHORT, *overrides.split())


def test_weights_of_another_architecture_are_refused(trained_run):
    assert "do not fit test_resnet" in mistake("train", *SHORT, "model.name=test_resnet", init_from=trained_run)


def test_a_model_that_cannot_run_is_refused_before_there_is_a_run():
    assert "check model.image_size" in mistake("train", *SHORT, "model.name=test_vit", "model.image_size=30")
    assert "no logit for each class" in mistake(
        "train", *SHORT, "model.name=test_vit", "model.image_size=32", "model.kwargs.global_pool=''"
    )
    assert not Path("runs").exists()
