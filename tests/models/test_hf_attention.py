"""Variants in models of `transformers`."""

import copy
import math

import pytest
import torch
import transformers

from robust_attention import UserError, attention_maps, from_pretrained, register, swap_attention
from robust_attention.attention import Attended, Variant, variant_names
from robust_attention.attention.softmax import Softmax
from tests.hf_models import KINDS, tiny

AS_SOFTMAX = {"softmax": {}, "rpc": {"queries": True, "iterations": 1, "lam": math.inf, "layers": "all"}}
FORMS = [*((name, {}) for name in variant_names()), ("rpc", {"queries": True}), ("scaled", {"form": "matrix"})]
IDS = torch.randint(5, 50, (3, 9), generator=torch.Generator().manual_seed(0))
REAL = torch.tensor([[1] * 9, [1] * 5 + [0] * 4, [0] * 3 + [1] * 6])


def moved(model):
    """A variant that starts as softmax would hide its own paths."""
    for name, weight in model.named_parameters():
        if ".variant." in name:
            weight.data += 0.3
    return model


@pytest.mark.parametrize("name", AS_SOFTMAX)
@pytest.mark.parametrize("kind", KINDS)
def test_softmax_gives_the_models_own_outputs(kind, name):
    model = tiny(kind)
    if model.main_input_name == "pixel_values":
        calls = [({"pixel_values": torch.randn(2, 3, 16, 16)}, ...)]
    else:
        calls = [({"input_ids": IDS}, ...), ({"input_ids": IDS, "attention_mask": REAL}, REAL.bool())]
    expected = [model(**inputs).last_hidden_state for inputs, _ in calls]
    report = swap_attention(model, name, **AS_SOFTMAX[name])
    assert (report.dropped, report.added) == ([], [])
    for (inputs, real), before in zip(calls, expected, strict=True):
        torch.testing.assert_close(model(**inputs).last_hidden_state[real], before[real], atol=2e-5, rtol=0)
    swap_attention(model, "quest")
    assert (model(**calls[0][0]).last_hidden_state - expected[0]).abs().max() > 0.01


def test_a_model_of_the_same_config_object_is_not_changed():
    model = tiny("bert")
    other = transformers.BertModel(model.config).eval()
    expected = other(IDS, REAL).last_hidden_state
    swap_attention(model, "quest")
    assert torch.equal(other(IDS, REAL).last_hidden_state, expected)
    assert "robust_attention" not in other.config.to_json_string()


@pytest.mark.parametrize(("name", "options"), FORMS)
@pytest.mark.parametrize("kind", ["gpt2", "llama", "bert"])
def test_no_causal_model_sees_the_future_or_its_padding(kind, name, options):
    model = tiny(kind, **({"is_decoder": True} if kind == "bert" else {}))
    swap_attention(model, name, **options)
    later = torch.cat([IDS[:, :5], IDS[:, 5:].flip(0)], 1).masked_fill(REAL == 0, 7)
    first, second = (moved(copy.deepcopy(model))(ids, attention_mask=REAL).last_hidden_state for ids in (IDS, later))
    seen = REAL.bool() & (torch.arange(9) < 5)
    assert torch.equal(first[seen], second[seen])
    assert not torch.equal(first[0, 5:], second[0, 5:])


@pytest.mark.parametrize(("name", "options"), FORMS)
@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_generate_is_right_with_a_cache_or_refuses_it(kind, name, options):
    model = tiny(kind, "AutoModelForCausalLM")
    swap_attention(model, name, **options)
    moved(model)

    def logits(**more):
        how = {"max_new_tokens": 3, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
        return torch.stack(model.generate(IDS[::2], attention_mask=REAL[::2], **how, **more).logits)

    expected = logits(use_cache=False)
    if name in ("twicing", "primal") or options.get("queries"):
        with pytest.raises(UserError, match="give use_cache=False"):
            logits()
    else:
        torch.testing.assert_close(logits(), expected, atol=1e-4, rtol=0)


def test_a_plugin_inherits_no_promise_about_the_cache():
    @register("mine")
    class Mine(Softmax):
        def forward(self, q, k, v, context):
            return super().forward(q.cumsum(2), k, v, context)

    model = tiny("gpt2", "AutoModelForCausalLM")
    swap_attention(model, "mine")
    with pytest.raises(UserError, match="use_cache=False"):
        model.generate(IDS, max_new_tokens=2)


@pytest.mark.parametrize("kind", ["vit", "distilbert", "llama"])
def test_state_and_the_layers_input_have_their_gradients_under_checkpointing(kind):
    @register("mine")
    class Mine(Variant):
        def forward(self, q, k, v, context):
            own = context.layer_input.unflatten(2, (self.site.heads, -1)).transpose(1, 2) * q
            state = own if context.state is None else context.state + own
            return v * k + state + context.first_values, state

    model = tiny(kind).train()
    swap_attention(model, "mine")
    inputs = torch.randn(2, 3, 16, 16) if kind == "vit" else IDS

    def gradients():
        torch.manual_seed(0)
        model.zero_grad()
        model(inputs).last_hidden_state.sin().sum().backward()
        return {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}

    enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
    expected = gradients()
    enable({"use_reentrant": False})
    torch.testing.assert_close(gradients(), expected)
    enable({"use_reentrant": True})
    with pytest.raises(UserError, match="use_reentrant=False"):
        gradients()


def test_a_callers_4d_mask_may_hold_padding_and_causality_alone():
    model = tiny("llama")
    swap_attention(model, "pro")
    mask, real = REAL.bool()[:, None, None].expand(3, 1, 9, 9).tril(), REAL.bool()
    expected = model(IDS, attention_mask=REAL).last_hidden_state[real]
    for same in (mask, torch.zeros(mask.shape).masked_fill(~mask, torch.finfo().min)):
        assert torch.equal(model(IDS, attention_mask=same).last_hidden_state[real], expected)
    for other in (mask.triu(-2), torch.ones_like(mask), -torch.rand(mask.shape).tril()):
        with pytest.raises(UserError, match="this 4-D mask holds more"):
            model(IDS, attention_mask=other)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: model(IDS, position_ids=torch.arange(9)[None] % 5, use_cache=False), "no packed sequences"),
        (lambda model: model.generate(IDS, max_new_tokens=2, cache_implementation="static"), "static cache"),
        (lambda model: model(IDS, is_causal=False), "causal or not from the swap on"),
        (lambda model: model(IDS, sliding_window=3), "cannot honour sliding_window"),
        (lambda model: model(IDS, output_attentions=True), "attention_maps"),
    ],
)
def test_a_call_that_cannot_be_honoured_is_refused(call, message):
    model = tiny("llama", "AutoModelForCausalLM")
    swap_attention(model, "softmax")
    with pytest.raises(UserError, match=message):
        call(model)


def test_an_unknown_architecture_is_refused_and_left_as_it_was():
    windowed = transformers.MistralModel(transformers.MistralConfig(**KINDS["llama"], sliding_window=2))
    for model, message in ((windowed, "mistral model cannot"), (tiny("gpt2", add_cross_attention=True), "cross-att")):
        with pytest.raises(UserError, match=message):
            swap_attention(model, "pro")
        assert model.config._attn_implementation == "sdpa"


def test_an_auxiliary_loss_is_not_lost_without_a_word():
    @register("mine")
    class Mine(Variant):
        def forward(self, q, k, v, context):
            return Attended(v, None, q.sum())

    model = tiny("bert")
    swap_attention(model, "mine")
    with pytest.raises(UserError, match="auxiliary loss"):
        model.train()(IDS)


@pytest.mark.parametrize(
    ("kind", "head", "name", "options"),
    [
        ("vit", "AutoModelForImageClassification", "fourier", {"per_feature": True, "layers": [1, 2]}),
        ("dinov2", "AutoModel", "scaled", {}),
        ("gpt2", "AutoModelForCausalLM", "rpc", {"lam": math.inf}),
        ("bert", "AutoModel", "rpc", {"others": {"name": "scaled"}, "share_qk": True}),
    ],
)
def test_a_saved_model_comes_back_with_its_variant(kind, head, name, options):
    model, inputs = tiny(kind, head), torch.randn(2, 3, 16, 16) if "patch_size" in KINDS[kind] else IDS
    swap_attention(model, name, **options)
    for weight in model.parameters():
        weight.data += 0.01 * torch.randn_like(weight)
    model.save_pretrained("saved")
    assert torch.equal(from_pretrained("saved")(inputs)[0], model(inputs)[0])
    with pytest.raises(UserError, match=r"load it with robust_attention\.from_pretrained"):
        getattr(transformers, head).from_pretrained("saved")(inputs)


def test_the_report_names_unused_queries_and_new_parameters():
    model = tiny("distilbert")
    assert swap_attention(model, "rpc").dropped == [
        f"transformer.layer.0.attention.q_lin.{part}[q]" for part in ("weight", "bias")
    ]
    model(IDS).last_hidden_state.sum().backward()
    assert all(weight.grad is not None for weight in model.parameters() if weight.requires_grad)
    assert swap_attention(tiny("gpt2"), "scaled", layers=[1]).added == ["h.1.attn.variant.alpha"]


def test_attention_maps_are_the_models_own():
    model = tiny("llama")
    model.set_attn_implementation("eager")
    expected = model(IDS, output_attentions=True).attentions
    swap_attention(model, "softmax")
    torch.testing.assert_close(tuple(attention_maps(model, IDS).values()), expected)


@pytest.mark.parametrize("kind", ["vit", "bert"])
def test_it_compiles_as_one_graph(kind):
    model, inputs = tiny(kind), (torch.randn(2, 3, 16, 16),) if kind == "vit" else (IDS, REAL)
    swap_attention(model, "pid")
    torch.compiler.reset()
    torch.testing.assert_close(torch.compile(model, fullgraph=True, backend="eager")(*inputs)[0], model(*inputs)[0])


@pytest.mark.parametrize("kind", ["distilbert", "gpt2", "llama"])
def test_a_tied_layer_gets_its_keys_as_queries(kind):
    model = tiny(kind)
    swap_attention(model, "symmetric", layers=[1])
    expected = model(IDS).last_hidden_state
    assert all(name.endswith("[q]") for name in swap_attention(model, "softmax").added)
    torch.testing.assert_close(model(IDS).last_hidden_state, expected, atol=2e-5, rtol=0)
