import csv
import importlib
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from robust_attention import load_model, register
from robust_attention.attention import Attended, AttentionPlan, Variant, registry, variant_names
from robust_attention.errors import UserError
from robust_attention.models import VisionTransformer
from robust_attention.models.vit import ViTConfig
from robust_attention.ops import softmax_attention
from tests.commands import TINY, TINY_LM, TINY_SEGMENTER, mistake, read, run, suites
from tests.layouts import corpus, scene_folders

SHAPE = ViTConfig(image_size=16, patch_size=8, width=16, depth=3, heads=2)


@pytest.fixture
def own_variant():
    @register("own")
    class Own(Variant):
        def __init__(self, site, pull: float = 1.0):
            super().__init__(site)
            self.pull, self.free = pull, nn.Parameter(torch.ones(()))

        def forward(self, q, k, v, context):
            self.seen = context, v
            return Attended(softmax_attention(q, k, v), {"free": self.free}, self.pull * self.free**2)

    return Own


def test_rpc_defaults_are_the_published_ones():
    published = {"layers": [0], "share_qk": True, "iterations": 4, "lam": 4, "threshold": "released"}
    assert AttentionPlan(12, "rpc").settings() == {"name": "rpc", **published, "backend": "auto"}


@pytest.mark.parametrize(
    ("attention", "projections"),
    [
        ({"name": "softmax"}, [3, 3, 3]),
        ({"name": "symmetric"}, [2, 2, 2]),
        ({"name": "rpc"}, [2, 2, 2]),
        ({"name": "rpc", "layers": [1], "share_qk": False}, [3, 2, 3]),
    ],
)
def test_queries_are_projected_only_where_they_are_used(attention, projections):
    model = VisionTransformer(SHAPE, 2, attention)
    assert [block.attn.qkv.out_features // SHAPE.width for block in model.blocks] == projections


@pytest.mark.parametrize("name", variant_names())
def test_every_parameter_gets_a_gradient(name):
    model = VisionTransformer(SHAPE, 2, {"name": name}).eval()
    torch.manual_seed(0)
    logits, extras = model.forward_with_extras(torch.randn(2, 3, 16, 16))
    (logits.square().sum() + (extras.auxiliary_loss or 0)).backward()
    assert all(weight.grad.any() for weight in model.parameters())


@pytest.mark.parametrize(
    "attention", [*(name for name in variant_names() if name != "rpc"), "scaled attention.form=matrix"]
)
@pytest.mark.parametrize("task", ["text", pytest.param("scenes", marks=pytest.mark.long)])
def test_every_variant_trains_on_text_and_scenes(task, attention):
    if task == "text":
        words = *TINY_LM, f"data.root={corpus(Path('text'))}"
    else:
        words = *TINY_SEGMENTER, f"data.root={scene_folders(Path('ade'), (6, 1))}"
    steps = "trainer.max_steps=6", "optim.warmup_steps=0", "optim.warmup_epochs=0", "trainer.log_every_n_steps=1"
    run("train", *words, *steps, *f"attention={attention}".split(), run_dir="run")
    with Path("run/logs/version_0/metrics.csv").open() as log:
        losses = [float(row["train/loss"]) for row in csv.DictReader(log)]
    assert losses[-1] < losses[0]
    assert all(weight.any() for name, weight in load_model("run").named_parameters() if ".variant." in name)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=() if name == "rpc" else pytest.mark.long)
        for name in (*variant_names(), "rpc attention.queries=true", "elliptical attention.metric=random")
    ],
)
def test_every_variant_learns_the_digits(name):
    small = "model.width=32", "model.heads=2", "model.image_size=8", "model.patch_size=4", "augment.crop_scale=[1,1]"
    run("train", *TINY, *small, "trainer.max_epochs=8", "optim.lr=5e-3", *f"attention={name}".split(), run_dir="run")
    assert suites("run")["clean"]["metrics"]["top1"] > 85


def test_elliptical_leaves_out_the_first_layer_and_refuses_it():
    plan = AttentionPlan(3, "elliptical", layers=[1, 2])
    assert (plan.settings(), plan.changed_settings()) == (AttentionPlan(3, "elliptical").settings(), {})
    assert "choose layers from 1 on" in mistake("train", "attention=elliptical", "attention.layers=[0,1]")


def test_softmax_layers_hand_their_values_on(own_variant):
    model, values = VisionTransformer(SHAPE, 2, {"name": "own", "layers": [0, 2]}), []
    model.blocks[1].attn.variant.register_forward_hook(lambda _, inputs, __: values.append(inputs[2]))
    _, extras = model.forward_with_extras(torch.randn(2, 3, 16, 16))
    assert model.blocks[0].attn.variant.seen[0].previous_values is None
    assert model.blocks[2].attn.variant.seen[0].previous_values is values[0]
    assert extras.statistics.keys() == {"layer0/free", "layer2/free"}
    assert extras.auxiliary_loss == 2


def test_a_registered_variant_trains_with_its_options_statistics_and_loss(own_variant):
    words = "attention=own", "attention.pull=2", "attention.layers=[1]", "trainer.max_steps=10", "optim.warmup_epochs=0"
    run("train", *TINY, *words, run_dir="run")
    (row,) = read("run/results.json")["training"]["history"]
    assert row["train/auxiliary_loss"] == pytest.approx(2 * row["train/layer1/free"] ** 2, rel=1e-3)
    # Nothing but the auxiliary loss moves it.
    assert load_model("run").network.blocks[1].attn.variant.free < 0.995


def test_a_variants_source_is_part_of_its_runs_hash(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(tmp_path)
    for factor in ("1", "100"):
        monkeypatch.setattr(registry.VARIANTS, "classes", {})
        (tmp_path / "plugin.py").write_text(
            "from robust_attention.attention import Variant, register\n"
            "@register('scaled_values')\n"
            "class ScaledValues(Variant):\n"
            f"    def forward(self, q, k, v, context): return {factor} * (q + k + v)\n"
        )
        sys.modules.pop("plugin", None)
        importlib.import_module("plugin")
        run("train", *TINY, "attention=scaled_values", "trainer.max_steps=1")
    assert len(list(tmp_path.glob("runs/digits/scaled_values-*"))) == 2


def test_a_name_is_registered_once(own_variant):
    with pytest.raises(UserError, match="'own' is already registered"):
        register("own")(type("Other", (Variant,), {"__module__": "robust_attention.other"}))
