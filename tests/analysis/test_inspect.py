"""`layer_statistics` and `inspect`."""

import csv
import math
import shutil
from pathlib import Path

import pytest
import timm
import torch
from PIL import Image
from torch.nn.functional import cosine_similarity

from robust_attention import layer_statistics, load_model, load_results, swap_attention
from tests.commands import CHECKOUT, TINY_LM, mistake, run
from tests.layouts import corpus
from tests.simulated_gpu.tiny_tasks import tiny_task


def direct_counts(model, images):
    """From a timm ViT's own tensors, with a loop over every pair."""
    found = {}

    def count(layer, attention, inputs, output):
        q, k, _ = attention.qkv(inputs[0]).double().unflatten(2, (3, attention.num_heads, -1)).permute(2, 0, 3, 1, 4)
        weights, tokens = (q @ k.mT * attention.scale).softmax(3), output.double()
        heads, length = weights.shape[1:3]
        cosines = cosine_similarity(tokens[:, :, None], tokens[:, None], dim=3)
        distances = [(weights[:, a] - weights[:, b]).norm(dim=(1, 2)) for a in range(heads) for b in range(a)]
        shares = (values := torch.linalg.svdvals(tokens)) / values.sum(1, keepdim=True)
        for name, each in {
            "token_similarity": cosines[:, ~torch.eye(length, dtype=torch.bool)],
            "head_distance": torch.stack(distances),
            "entropy": -(weights * weights.log()).sum(3),
            "diagonal_weight": weights.diagonal(dim1=2, dim2=3),
            "effective_rank": (-(shares * shares.log()).sum(1)).exp(),
            "sink_rate": (weights[..., 0].mean(2) > 0.3).double(),
        }.items():
            found[layer, name] = float(each.mean())

    hooks = [
        block.attn.register_forward_hook(lambda *arguments, layer=layer: count(layer, *arguments))
        for layer, block in enumerate(model.blocks)
    ]
    with torch.no_grad():
        model.eval()(images)
    for hook in hooks:
        hook.remove()
    return found


def values(frame):
    return {(row.layer, row.statistic): row.value for row in frame.itertuples()}


def small_vit():
    torch.manual_seed(0)
    model = timm.create_model("vit_tiny_patch16_224", img_size=32, depth=2, embed_dim=24)
    for weight in model.parameters():
        weight.data.normal_(0, 0.2)
    return model


def test_the_statistics_equal_direct_counts_with_and_without_a_swap():
    model, images = small_vit(), torch.randn(3, 3, 32, 32)
    expected = pytest.approx(direct_counts(model, images), rel=1e-4)
    assert values(layer_statistics(model.train(), images)) == expected
    assert model.training
    swap_attention(model, "softmax")
    assert values(layer_statistics(model, images)) == expected


@pytest.mark.long
def test_the_statistics_equal_direct_counts_on_the_pretrained_deit(sample_data):
    name, files = "deit_tiny_patch16_224.fb_in1k", sorted(sample_data.glob("imagenet_samples/*/*"))[:2]
    plain = timm.create_model(name, pretrained=True)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(plain))
    images = torch.stack([transform(Image.open(file).convert("RGB")) for file in files])
    ours = load_model(f"timm/{name}")
    mean, std = (torch.tensor(plain.pretrained_cfg[key])[:, None, None] for key in ("mean", "std"))
    assert values(layer_statistics(ours, images * std + mean)) == pytest.approx(direct_counts(plain, images), rel=1e-3)


def test_signed_weights_have_no_entropy_and_the_identity_has_only_a_diagonal():
    model, images = small_vit(), torch.randn(2, 3, 32, 32)
    for block in model.blocks:
        block.attn.qkv.weight.data *= 20
    swap_attention(model, "twicing")
    frame = layer_statistics(model, images).query("statistic == 'entropy'")
    assert set(frame.absent.dropna()) == {"its weights are signed"}
    assert frame.value.isna().tolist() == frame.absent.notna().tolist()
    swap_attention(model := small_vit(), "identity")
    found = values(layer_statistics(model, images))
    assert [found[0, name] for name in ("diagonal_weight", "entropy", "head_distance")] == [1, 0, 0]


def test_an_attack_that_keeps_no_images_is_refused_by_name(trained_run):
    assert "cascade stops early" in mistake("inspect", trained_run, "suite=[fgsm,cascade]")


def rows(name):
    return list(csv.DictReader(Path("out", name).read_text().splitlines()))


def test_the_samples_that_a_swap_fixed_and_broke_are_those_of_the_records(trained_run):
    shutil.copytree(trained_run, "run")
    swaps = "attention=rpc,identity", "attention.layers=all", "suites.clean.samples=40"
    run("eval", "-m", "checkpoint=run", *swaps, "data.workers=0")
    right = load_results("run", by="sample").pivot(index="sample", columns="swap.name", values="value") > 0
    by_class = load_results("run", by="class").query("`swap.name` == 'rpc'")
    assert (by_class.value * by_class.samples).sum() / 100 == pytest.approx(right.rpc.sum())
    assert by_class.label.is_unique
    assert (right.rpc != right.identity).any()

    run("inspect", "run", *swaps, "samples=1000", run_dir="out")
    (changes,) = rows("changes.csv")
    assert (int(changes["fixed"]), int(changes["broke"])) == (
        (right.identity & ~right.rpc).sum(),
        (right.rpc & ~right.identity).sum(),
    )
    assert {row["score"] for row in rows("sparse_part.csv")} == {"|S|", "|K|", "shrinkage_share"}
    assert Path("out/figures/clean-token-similarity.pdf").read_bytes().startswith(b"%PDF")


@pytest.mark.parametrize("task", ["ade20k", "text_classification", "wikitext103", "majority"])
def test_every_task_can_be_inspected_and_tasks_are_not_mixed(task, trained_run):
    plugins, suite = [], {"ade20k": "fgsm", "text_classification": "deepwordbug", "wikitext103": "word_swap"}
    if task == "majority":
        plugins = [f"plugins={CHECKOUT / 'examples/majority.py'}"]
        words = "task=majority", "trainer.max_steps=2"
    elif task == "wikitext103":
        words = *TINY_LM, f"data.root={corpus(Path('text'))}", "trainer.max_steps=2"
    else:
        words = tiny_task(task)
    run("train", *words, *plugins, "trainer.accelerator=cpu", run_dir="run")
    run("inspect", "run", *plugins, f"suite={suite.get(task, 'scrambled')}", "samples=2", run_dir="out")
    found = rows("statistics.csv")
    assert len({row["condition"] for row in found}) == 2
    assert all(row["absent"] or math.isfinite(float(row["value"])) for row in found)
    assert f"run is of {task}, {trained_run} is of digits" in mistake("inspect", "run", trained_run, *plugins)
