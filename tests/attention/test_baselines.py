"""Differential, gated, sink, QK-norm and primal attention, RPC's two controls, and what a host tells a variant."""

import importlib.util
from pathlib import Path

import pytest
import timm
import torch
from timm.layers import Attention, DiffAttention

from robust_attention import UserError, register, swap_attention
from robust_attention.attention import AttentionLayer, AttentionPlan, Context, Site, Variant
from robust_attention.attention.checks import check_variant
from robust_attention.attention.interface import split_result
from robust_attention.models import VisionTransformer
from robust_attention.models.segmenter import Segmenter, SegmenterConfig
from robust_attention.models.vit import ViTConfig
from robust_attention.ops import attention_weights, rpc_attention, softmax_attention, visible_keys
from robust_attention.plugins.loading import load_plugins
from robust_attention.training.optimizer import OptimizerConfig
from tests.commands import CHECKOUT

H, N, D = 2, 13, 8
TINY = {"image_size": 16, "patch_size": 4, "width": 16, "depth": 3, "heads": 2}


def softmax(logits, visible):
    return logits.masked_fill(~visible, -torch.inf).softmax(-1)


def standardised(x, norm):
    return (x - x.mean(-1, keepdim=True)) / (
        x.var(-1, correction=0, keepdim=True) + 1e-6
    ).sqrt() * norm.weight + norm.bias


def diff(one, q, k, v, x, visible):
    start = 0.8 - 0.6 * torch.tensor(-0.3 * 2, dtype=torch.float64).exp()
    lam = (one.lambda_q1 @ one.lambda_k1).exp() - (one.lambda_q2 @ one.lambda_k2).exp() + start
    first, second = (
        softmax(a @ b.mT / (D / 2) ** 0.5, visible) for a, b in zip(q.chunk(2, 3), k.chunk(2, 3), strict=True)
    )
    mixed = (first - lam * second) @ v
    return (1 - start) * one.sub_norm.weight * mixed / (mixed.square().mean(-1, keepdim=True) + 1e-5).sqrt()


def gate(one, q, k, v, x, visible):
    opened = (x @ one.gate.weight.T + one.gate.bias).sigmoid().view(len(x), N, H, -1).transpose(1, 2)
    return softmax(q @ k.mT / D**0.5, visible) @ v * opened


def sink(one, q, k, v, x, visible):
    weights = (q @ k.mT / D**0.5).exp() * visible
    return weights / (one.logit.exp()[:, None, None] + weights.sum(-1, keepdim=True)) @ v


def qk_norm(one, q, k, v, x, visible):
    return softmax(standardised(q, one.q_norm) @ standardised(k, one.k_norm).mT / D**0.5, visible) @ v


def primal(one, q, k, v, x, visible):
    """Also its loss. With a rank of 1, it takes 10 of the 13 tokens."""
    chosen, real = [0, 1, 2, 4, 5, 6, 8, 9, 10, 12], visible[:, 0, -1]
    x = x.view(len(x), N, H, D).transpose(1, 2)[:, :, chosen]
    e, r = (
        (a / a.norm(dim=-1, keepdim=True) @ x.mT * visible[..., chosen]) @ w for a, w in ((q, one.w_e), (k, one.w_r))
    )
    variance = sum((one.lam * a).square().sum(-1).transpose(1, 2)[real].mean() / 2 for a in (e, r))
    objective = variance - torch.stack([(a.T @ b).trace() for a, b in zip(one.w_e, one.w_r, strict=True)]).mean()
    return one.out(torch.cat([e, r], -1)), 0.05 * objective**2


CASES = [
    ("diff", {}, diff),
    ("gate", {}, gate),
    ("gate", {"per_head": True}, gate),
    ("sink", {}, sink),
    ("qk_norm", {}, qk_norm),
    ("primal", {"rank": 1}, primal),
    ("identity", {}, lambda one, q, k, v, x, visible: v),
    ("softmax", {"temperature": 0.25}, lambda one, q, k, v, x, visible: softmax(4 * q @ k.mT / D**0.5, visible) @ v),
    ("softmax", {"temperature": torch.inf}, lambda one, q, k, v, x, visible: softmax(0 * q @ k.mT, visible) @ v),
]


@pytest.mark.parametrize(("name", "options", "formula"), CASES)
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("padded", [False, True])
def test_a_variant_equals_its_formula_in_outputs_and_gradients(name, options, formula, causal, padded):
    torch.manual_seed(0)
    variant = AttentionPlan(3, name, layers="all", **options).build(Site(H, D, N, 2, causal)).double()
    for weight in variant.parameters():
        weight.data += 0.3 * torch.randn_like(weight)
    q, k, v = torch.randn(3, 2, H, N, D, dtype=torch.float64).requires_grad_().unbind()
    x = torch.randn(2, N, H * D, dtype=torch.float64, requires_grad=True)
    real = torch.arange(N) < torch.tensor([N, 9 if padded else N])[:, None]
    visible = (torch.ones(N, N).tril() if causal else torch.ones(N, N)).bool() & real[:, None, None]
    found, _ = split_result(variant(q, k, v, Context(~real if padded else None, layer_input=x)))
    expected = formula(variant, q, k, v, x, visible)
    leaves, direction = [q, k, v, x, *variant.parameters()], torch.randn_like(v) * real[:, None, :, None]

    def results(output, loss=None):
        total = (output * direction).sum() + (0 if loss is None else loss)
        return output * direction, loss, torch.autograd.grad(total, leaves, materialize_grads=True)

    expected = expected if isinstance(expected, tuple) else (expected,)
    torch.testing.assert_close(results(found.output, found.auxiliary_loss), results(*expected), atol=1e-10, rtol=1e-10)


@pytest.mark.parametrize(
    ("name", "build"),
    [
        ("diff", lambda: DiffAttention(16, H, qkv_bias=True, depth=2)),
        ("gate", lambda: Attention(16, H, qkv_bias=True, gated=True)),
        ("qk_norm", lambda: Attention(16, H, qkv_bias=True, qk_norm=True, norm_layer=timm.layers.LayerNorm)),
    ],
)
def test_a_variant_equals_timms_layer(name, build):
    torch.manual_seed(0)
    theirs, ours = build(), AttentionLayer(Site(H, D, N, 2), AttentionPlan(3, name))
    state = theirs.state_dict()
    ours.load_state_dict({key if key.startswith(("qkv", "proj")) else f"variant.{key}": state[key] for key in state})
    x = torch.randn(2, N, 16)
    torch.testing.assert_close(ours(x)[0].output, theirs(x))


@pytest.mark.parametrize("name", ["gate", "sink"])
def test_it_can_start_as_the_model_that_it_goes_into_and_then_learn(name):
    torch.manual_seed(0)
    model, images = VisionTransformer(ViTConfig(**TINY), 5, {"name": "softmax"}).eval(), torch.randn(2, 3, 16, 16)
    before = model(images)
    swap_attention(model, name, start_as_softmax=True)
    assert torch.equal(model(images), before)
    model(images).square().sum().backward()
    assert all(any(one.grad.any() for one in block.attn.variant.parameters()) for block in model.blocks)


def test_primals_loss_is_the_mean_over_its_layers_and_it_starts_in_the_last():
    assert AttentionPlan(6, "primal").layers == [5]
    assert AttentionPlan(6, "primal").changed_settings() == {}
    model = VisionTransformer(ViTConfig(**TINY), 5, {"name": "primal", "layers": "all", "rank": 4})
    statistics, loss = model.forward_with_extras(torch.randn(2, 3, 16, 16))[1]
    assert len(statistics) == 3
    torch.testing.assert_close(loss, 0.05 * torch.stack(list(statistics.values())).square().mean())


@pytest.mark.parametrize("iterations", [3, 4, 6])
def test_rpc_on_small_keys_is_symmetric_attention_at_a_temperature(iterations):
    torch.manual_seed(0)
    k, v = 0.1 * torch.randn(2, 2, 3, 197, 64, dtype=torch.float64)
    found = rpc_attention(k, v, iterations=iterations)

    def distance(temperature):
        control = AttentionPlan(1, "symmetric", temperature=temperature).build(Site(3, 64, 197, 0))
        return (control(k, k, v, Context()) - found).norm() / found.norm()

    temperature = 1 / (iterations - 2) ** 2
    assert distance(temperature) < 0.05
    assert distance(temperature) < min(distance(2 * temperature), distance(temperature / 2)) / 2


def test_the_temperature_is_in_a_hash_only_when_it_is_set_and_stays_in_the_other_layers():
    assert "temperature" not in AttentionPlan(2, "softmax", temperature=1).hashed_settings()
    assert AttentionPlan(2, "quest", layers=[0], others={"name": "softmax", "temperature": 1}).others is None
    plan = AttentionPlan(2, "quest", layers=[0], others={"name": "softmax", "temperature": 2})
    assert plan.hashed_settings()["others"] == {"name": "softmax", "temperature": 2}
    with pytest.raises(UserError, match=r"temperature is 0.0; give a number in \(0, inf\]"):
        AttentionPlan(2, "softmax", temperature=0).build(Site(H, D, N, 1))
    q, k, v = torch.randn(3, 1, H, N, D)
    torch.testing.assert_close(plan.build(Site(H, D, N, 1))(q, k, v, Context()), softmax_attention(q / 2, k, v))


@pytest.mark.parametrize("name", ["softmax", "symmetric"])
def test_the_temperature_survives_the_kv_cache(name):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    config = transformers.GPT2Config(n_layer=2, n_embd=16, n_head=2, vocab_size=50, initializer_range=0.3)
    model, tokens = transformers.GPT2LMHeadModel(config).eval(), torch.randint(50, (1, 6))
    swap_attention(model, name, temperature=0.25)
    cache = model(tokens[:, :-1], use_cache=True).past_key_values
    torch.testing.assert_close(model(tokens[:, -1:], past_key_values=cache).logits, model(tokens).logits[:, -1:])


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("shape", [(N,), (N, N), (H, N, N), (2, 1, 1, N)])
def test_a_bias_is_added_to_the_logits_and_gets_gradients(causal, shape):
    torch.manual_seed(0)
    q, k, v = torch.randn(3, 2, H, N, D, dtype=torch.float64)
    bias, padding = torch.randn(shape, dtype=torch.float64), torch.arange(N) >= torch.tensor([N, 9])[:, None]
    bias[..., 3] = -torch.inf
    masks = {"causal": causal, "key_padding_mask": padding}
    expected = softmax(q @ k.mT / D**0.5 + bias.requires_grad_(), visible_keys(q, k, **masks)) @ v
    (gradient,) = torch.autograd.grad(expected.square().sum(), bias)
    for found in (softmax_attention(q, k, v, bias=bias, **masks), attention_weights(q, k, bias=bias, **masks) @ v):
        torch.testing.assert_close((found, *torch.autograd.grad(found.square().sum(), bias)), (expected, gradient))
    with torch.autocast("cpu", torch.bfloat16):
        narrow = softmax_attention(q.float(), k.float(), v.float(), bias=bias.float(), **masks)
    torch.testing.assert_close(narrow.double(), expected, atol=0.05, rtol=0.05)


def test_a_bias_that_hides_every_key_gives_zeros_and_a_bad_one_is_refused():
    q, k, v = torch.randn(3, 1, H, N, D)
    assert not softmax_attention(q, k, v, bias=torch.full((N, 1), -torch.inf)).any()
    for bias in (torch.zeros(N + 1), torch.ones(N, N, dtype=torch.bool)):
        with pytest.raises(UserError, match="broadcast to"):
            softmax_attention(q, k, v, bias=bias)


def sites(model):
    found = (module.site for module in model.modules() if isinstance(module, Variant))
    return {(site.grid, site.prefix_tokens, site.depth) for site in found}


def test_every_host_gives_the_grid_the_prefix_and_the_depth():
    transformers = pytest.importorskip("transformers")
    assert sites(VisionTransformer(ViTConfig(**TINY), 5, {"name": "rpc"})) == {((4, 4), 1, 3)}
    assert sites(Segmenter(SegmenterConfig(**TINY), 5, {"name": "rpc"})) == {((4, 4), 1, 3), ((4, 4), 0, 2)}
    wide = timm.models.VisionTransformer((16, 24), 8, embed_dim=16, depth=2, num_heads=2, reg_tokens=4)
    small = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 16}
    vit = transformers.ViTModel(transformers.ViTConfig(image_size=24, patch_size=8, **small))
    bert = transformers.BertModel(transformers.BertConfig(vocab_size=9, **small))
    for model, expected in ((wide, ((2, 3), 5, 2)), (vit, ((3, 3), 1, 2)), (bert, (None, 0, 2))):
        swap_attention(model, "softmax")
        assert sites(model) == {expected}


def test_a_variant_names_the_parameters_that_get_no_weight_decay():
    @register("tabled")
    class Tabled(Variant):
        def __init__(self, site, listed="table"):
            super().__init__(site)
            self.table, self.other = (torch.nn.Parameter(torch.zeros(2, 2)) for _ in range(2))
            self.no_weight_decay = (listed,)

    model = VisionTransformer(ViTConfig(**TINY), 5, {"name": "tabled"})
    groups = OptimizerConfig().resolved().build(model, (), 8).param_groups
    decay = {weight: group["weight_decay"] for group in groups for weight in group["params"]}
    assert decay[model.blocks[1].attn.variant.table] == 0 < decay[model.blocks[1].attn.variant.other]
    with pytest.raises(UserError, match=r"choose from \('table', 'other'\)"):
        VisionTransformer(ViTConfig(**TINY), 5, {"name": "tabled", "listed": "tabel"})


def test_the_rotary_example_passes_check_and_its_logits_depend_on_offsets_alone():
    load_plugins([str(CHECKOUT / "examples/rope.py")])
    findings = check_variant("rope")
    assert [finding.fault for finding in findings if finding.fault] == []
    assert "It refuses causal text" in findings[1].remarks[0]
    rope = AttentionPlan(1, "rope").build(Site(1, D, 13, 0, grid=(3, 4), prefix_tokens=1))
    q, k = (rope.rotated(one.expand(13, D)) for one in torch.randn(2, D, generator=torch.Generator().manual_seed(0)))
    logits = (q @ k.T)[1:, 1:].view(3, 4, 3, 4)
    torch.testing.assert_close(logits[0, 0, 1, 2], logits[1, 1, 2, 3])
    assert not torch.isclose(logits[0, 0, 1, 2], logits[0, 0, 2, 1])


def test_the_plain_loop_learns_the_digits():
    spec = importlib.util.spec_from_file_location("plain_loop", Path(CHECKOUT, "examples/plain_loop.py"))
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    assert module.main("rpc") > 0.8
