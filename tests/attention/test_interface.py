"""What travels between layers, a second variant, attention maps, and names that plug-ins had first."""

import copy
from pathlib import Path

import pytest
import timm
import torch

from robust_attention import attention_maps, load_model, register, swap_attention
from robust_attention.attention import AttentionLayer, AttentionPlan, Site, Variant
from robust_attention.attention.softmax import Softmax
from robust_attention.errors import UserError
from robust_attention.models import VisionTransformer
from robust_attention.models.blocks import set_activation_checkpointing
from robust_attention.models.vit import ViTConfig
from robust_attention.ops import softmax_attention
from tests.commands import CHECKOUT, TINY, TINY_SEGMENTER, mistake, read, run
from tests.layouts import scene_folders

SHAPE = ViTConfig(image_size=16, patch_size=8, width=16, depth=4, heads=2, drop_path=0.0, init="torch")
IMAGES = torch.randn(2, 3, 16, 16, generator=torch.Generator().manual_seed(0))
SHORT = *TINY, "model.depth=3", "trainer.max_steps=1", "trainer.limit_val_batches=1", "suites.clean.samples=4"


def timm_vit():
    return timm.create_model("vit_tiny_patch16_224", img_size=16, patch_size=8, embed_dim=16, depth=4, num_heads=2)


def ours(attention):
    model = VisionTransformer(SHAPE, 1000, attention)
    return model, lambda: set_activation_checkpointing(model)


def swapped(attention):
    swap_attention(model := timm_vit(), **attention)
    return model, model.set_grad_checkpointing


@pytest.mark.parametrize("host", [ours, swapped])
def test_a_variant_gets_the_input_the_first_values_and_its_own_last_state(host):
    seen = {}

    @register("counting")
    class Counting(Variant):
        def forward(self, q, k, v, context):
            seen[self.site.layer] = context, v
            return softmax_attention(q, k, v), {"layer": torch.tensor(self.site.layer)}

    model, _ = host({"name": "counting", "layers": [0, 3], "others": "pid"})
    inputs = []
    model.blocks[3].norm1.register_forward_hook(lambda *given: inputs.append(given[2]))
    model(IMAGES)
    (first, values), (last, _) = seen[0], seen[3]
    assert (first.state, last.state) == (None, {"layer": 0})
    assert first.first_values is last.first_values is values
    assert last.layer_input is inputs[0]


@pytest.mark.parametrize("host", [ours, swapped])
@pytest.mark.parametrize("name", ["pid", pytest.param("pro", marks=pytest.mark.long)])
def test_checkpointing_and_compiling_change_no_gradient(host, name):
    model, recompute = host({"name": name, "layers": [1, 3], "others": "quest"})

    def gradients(forward):
        return torch.autograd.grad(forward(IMAGES).square().sum(), list(model.parameters()))

    expected = gradients(model)
    recompute()
    torch.testing.assert_close(gradients(model), expected)
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(gradients(compiled), expected, atol=1e-3, rtol=1e-3)


def test_layers_hand_on_what_a_variant_needs_of_earlier_ones():
    x, plan = torch.randn(1, 5, 16), AttentionPlan(2, "pid")
    first, second = (AttentionLayer(Site(2, 8, 5, layer), plan) for layer in range(2))
    attended, carry = second(x, None, first(x)[1])
    assert (attended.output.shape, carry.first_values.shape) == (x.shape, (1, 2, 5, 8))
    with pytest.raises(UserError, match="the Carry of the last"):
        second(x)


def test_a_second_variant_trains_with_its_options_and_is_loaded_and_reported():
    run("train", *SHORT, "attention=quest", "attention.layers=[0]", "attention.others=softmax")
    run(
        "train",
        *SHORT,
        "attention=quest",
        "attention.layers=[0]",
        "attention.others=neutreno",
        "attention.others.lam=0.3",
    )
    (folder,) = Path("runs/digits").glob("*othersneutreno*/seed0")
    variants = [block.attn.variant for block in load_model(folder).network.blocks]
    assert ([type(one).__name__ for one in variants], variants[2].lam) == (["Quest", "NeuTRENO", "NeuTRENO"], 0.3)
    assert "quest layers=[0] others=neutreno others.lam=0.3" in run("report", "runs", "--format=terminal")


def test_a_plug_in_in_the_other_layers_is_hashed_and_asked_for(forget_plugins):
    plugin = f"plugins={CHECKOUT / 'examples/gated.py'}"
    run("train", *SHORT, plugin, "attention=softmax", "attention.layers=[0]", "attention.others=gated", run_dir="run")
    assert read("run/results.json")["settings"]["others_source"]
    forget_plugins()
    assert "add plugins=<path to gated.py>" in mistake("eval", checkpoint="run")


@pytest.mark.parametrize("layers", ["[]", "all"])
def test_a_segmenter_has_the_second_variant_in_its_encoder_and_decoder(layers):
    pytest.importorskip("mmseg")
    data = f"data.root={scene_folders(Path('ade'), (6, 1))}"
    attention = (
        "attention=quest",
        f"attention.layers={layers}",
        "attention.decoder_layers=[1]",
        "attention.others=twicing",
    )
    run("train", *TINY_SEGMENTER, data, "trainer.max_steps=1", *attention, run_dir="run")
    names = [type(one).__name__ for one in load_model("run").modules() if isinstance(one, Variant)]
    assert names == ["Quest" if layers == "all" else "Twicing"] * 2 + ["Twicing", "Quest"]


@pytest.mark.parametrize(
    ("words", "message", "fix"),
    [
        (
            "attention=rpc attention.others=elliptical",
            "rpc ties q to k in every layer, and attention.others=elliptical does not",
            "attention.share_qk=false",
        ),
        (
            "attention=quest attention.layers=[1] attention.others=rpc",
            "add attention.share_qk=true",
            "attention.share_qk=true",
        ),
        ("attention=pid attention.layers=[0,1]", "choose layers from 1 on", "attention.layers=[1]"),
        (
            "attention=quest attention.layers=[1] attention.others=pid",
            "add 0 to attention.layers",
            "attention.layers=[0,1]",
        ),
        ("attention=quest attention.others=pro", "leaves none for attention.others", "attention.layers=[0]"),
        ("attention=pro attention.penalty=huber_mcp", "needs gamma above delta", "attention.delta=1"),
        ("attention=pro attention.delta=1", "mcp has no delta", None),
        ("attention=rpc attention.others.gamma=1", "has options and no variant", None),
        (
            "attention=quest attention.layers=[0] attention.others=pro attention.others.gamma=0",
            "attention.others.gamma",
            None,
        ),
        ("attention=rpc attention.queries=true attention.backend=triton", "only the symmetric form", None),
    ],
)
def test_a_mistake_is_named_with_a_fix_that_works(words, message, fix):
    assert message in mistake("train", *SHORT, *words.split())
    if fix is not None:
        run("train", *SHORT, *words.split(), fix)


def test_asymmetric_rpc_keeps_a_trained_models_queries_and_the_default_keeps_its_settings():
    model = timm_vit().eval()
    transfer = swap_attention(
        twin := copy.deepcopy(model), "rpc", layers="all", queries=True, iterations=1, lam=torch.inf
    )
    assert transfer.dropped == []
    torch.testing.assert_close(twin(IMAGES), model(IMAGES))
    assert "queries" not in AttentionPlan(2, "rpc", queries=False).settings()
    assert AttentionPlan(2, "rpc", queries=True).changed_settings() == {"queries": True}


OWN_PRO = """
from robust_attention.attention import Variant, register

@register("pro")
class Mine(Variant):
    def __init__(self, site, others=1, gamma="mine"):
        super().__init__(site)

    def forward(self, q, k, v, context):
        return q + k + v
"""


def test_a_plug_in_keeps_a_name_that_is_now_built_in(forget_plugins, capsys):
    run("train", *SHORT, "attention=pro", run_dir="built_in")
    Path("mine.py").write_text(OWN_PRO)
    Path("configs/attention").mkdir(parents=True)
    Path("configs/attention/pro.yaml").write_text("gamma: from_my_file\n")
    run(
        "train", *SHORT, "--config-dir=configs", "plugins=mine.py", "attention=pro", "attention.others=2", run_dir="run"
    )
    assert "'pro' is your own attention variant here" in capsys.readouterr().err
    expected = {"name": "pro", "layers": "all", "share_qk": False, "others": 2, "gamma": "from_my_file"}
    assert read("run/results.json")["settings"]["attention"].items() >= expected.items()
    with pytest.raises(UserError, match="trained with the built-in attention variant 'pro'"):
        load_model("built_in")
    forget_plugins()
    assert "add plugins=<path to mine.py>" in mistake("eval", checkpoint="run")


@pytest.mark.parametrize("host", [ours, swapped])
def test_attention_maps_gives_each_layers_weights_and_says_where_there_are_none(host):
    @register("sharper")
    class Sharper(Softmax):
        def forward(self, q, k, v, context):
            return super().forward(2 * q, k, v, context)

    model, _ = host({"name": "sharper", "layers": [1], "others": "pro"})
    with pytest.warns(UserWarning, match="no attention map of blocks.1.attn,"):
        maps = attention_maps(model, IMAGES)
    assert list(maps) == [f"blocks.{layer}.attn" for layer in range(4)]
    assert maps["blocks.1.attn"] is None
    torch.testing.assert_close(maps["blocks.2.attn"].sum(3), torch.ones(2, 2, 5))
    assert model.training
    with pytest.raises(UserError, match="swap_attention"):
        attention_maps(timm_vit(), IMAGES)
