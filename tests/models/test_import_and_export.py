import argparse
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from robust_attention import load_model
from tests.commands import CHECKOUT, TINY, mistake, run, suites
from tests.layouts import split_folders

GOLDEN = load_file(CHECKOUT / "tests/golden/rpc_symvit.safetensors")
STATE = {name[6:]: tensor for name, tensor in GOLDEN.items() if name.startswith("model.")}


class RunsCode:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


def save_theirs(state=STATE, **changes):
    arguments = {"model": "deit_tiny_patch16_224", "robust": True, "num_iter": 4, "lambd": 4, "layer": 0, "seed": 3}
    rest = {"optimizer": {"state": {}, "param_groups": []}, "lr_scheduler": {}, "epoch": 299, "scaler": {"scale": 2.0}}
    ema = {name: tensor / 2 for name, tensor in state.items()}
    torch.save(
        {"model": state, "model_ema": ema, "args": argparse.Namespace(**arguments | changes), **rest}, "theirs.pth"
    )


def test_the_authors_checkpoint_gives_their_logits_also_after_export():
    save_theirs()
    run("import", "theirs.pth", "imported")
    run("export", checkpoint="imported", out="exported")
    for path in ("imported", "exported"):
        model = load_model(path)
        torch.testing.assert_close(
            model(GOLDEN["input"] * model.std + model.mean), GOLDEN["logits"], atol=1e-4, rtol=1e-4
        )
    assert torch.equal(load_model("imported", weights="ema").network.head.weight, STATE["head.weight"] / 2)
    assert "have not been scored" in Path("exported/README.md").read_text()


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"layer": -1, "num_iter": 2, "lambd": 3}, {"name": "rpc", "layers": "all", "iterations": 2, "lam": 3}),
        ({"robust": False}, {"name": "symmetric"}),
    ],
)
def test_the_settings_come_from_the_file(changes, expected):
    save_theirs(model="deit_small_patch16_224", **changes)
    run("import", "theirs.pth", "imported")
    network = load_model("imported").network
    assert (network.plan.settings() | expected, network.shape.heads) == (network.plan.settings(), 6)


def test_an_imported_model_is_scored_reported_and_trained_on():
    save_theirs()
    data = f"data.root={split_folders(Path('data'), 'abcdefghij', 2)}"
    run("import", "theirs.pth", "imported", classes="data/train")
    run("eval", data, checkpoint="imported")
    shape = "model.width=48", "model.heads=3", "model.mlp_ratio=4", "experiment=imagenet_mini", "batch_size=4"
    assert "not loaded" not in run(
        "train", *TINY, *shape, data, "trainer.max_steps=1", init_from="imported", run_dir="child"
    )
    assert "imported.epoch=299" in run("report", "imported", "child")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"extra": RunsCode()}, "loading that could run code"),
        ({"model": "fan_tiny"}, "head count is unknown"),
        ({"layer": 2}, "RPC in layer 2 of 2"),
        ({"state": STATE | {"blocks.0.attn.qkv.weight": torch.zeros(144, 48)}}, "blocks.0.attn.qkv.weight"),
        ({"state": STATE | {"dist_token": torch.zeros(1, 1, 48)}}, "dist_token"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_named_and_never_run(changes, message):
    save_theirs(**changes)
    assert message in mistake("import", "theirs.pth", "imported")
    assert list(Path().iterdir()) == [Path("theirs.pth")]


def test_an_export_carries_its_own_weights_scores_and_no_paths(trained_run):
    run_folder = shutil.copytree(trained_run, Path("run"))
    run("eval", "weights=ema", "suite=fgsm", checkpoint=run_folder)
    run("export", run_folder, "raw")
    run("export", run_folder, "ema", weights="ema")
    clean, fgsm = (f"{suites(run_folder)[name]['metrics']['top1']:.2f}" for name in ("clean", "fgsm"))
    raw_card, ema_card = Path("raw/README.md").read_text(), Path("ema/README.md").read_text()
    assert (f"| clean | top-1 | {clean} | 359 |" in raw_card, "fgsm" in raw_card) == (True, False)
    assert (f"| fgsm 4/255 | top-1 | {fgsm} | 359 |" in ema_card, "| clean" in ema_card) == (True, False)
    assert str(trained_run.parent) not in Path("raw/config.json").read_text()

    run("eval", "suite=fgsm", checkpoint="ema")
    assert suites("ema")["fgsm"]["metrics"] == suites(run_folder)["fgsm"]["metrics"]
    assert "holds other files" in mistake("export", run_folder, "ema")
    assert "only raw weights" in mistake("eval", "weights=ema", checkpoint="raw")
    shutil.copy("ema/model.safetensors", "raw")
    assert "does not hold the weights" in mistake("eval", checkpoint="raw")


@pytest.mark.slow
def test_exports_load_without_lightning_or_hydra():
    run("train", *TINY, "trainer.max_steps=1", "attention.lam=inf", run_dir="run")
    run("export", "run", "images")
    run("export", CHECKOUT / "tests/formats/1-text", "text")
    code = (
        "import sys; sys.modules.update(lightning=None, hydra=None, omegaconf=None)\n"
        "from robust_attention import load_model\n"
        "print(load_model('images').network.plan.options['lam'], load_model('text').perplexity('a b'))"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stdout.split() == ["inf", str(load_model(CHECKOUT / "tests/formats/1-text").perplexity("a b"))], (
        done.stderr
    )
