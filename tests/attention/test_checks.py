import pytest
import torch
from torch import nn

from robust_attention import register
from robust_attention.attention import Attended, Variant, checks, variant_names
from robust_attention.attention.checks import check_variant
from robust_attention.ops import attention_weights, softmax_attention
from tests.commands import CHECKOUT, mistake, run


def faults(name, **options):
    return {finding.check: finding.fault for finding in check_variant(name, **options) if finding.fault}


def run_only(monkeypatch, *titles):
    """The other checks take seconds, and have tests of their own."""
    monkeypatch.setattr(checks, "_CHECKS", {title: one for title, one in checks._CHECKS.items() if title in titles})


def plant(forward, **declared):
    """Softmax attention with a zero-started parameter, and whatever `forward` makes of it."""

    class Planted(Variant):
        def __init__(self, site):
            super().__init__(site)
            self.gain = nn.Parameter(torch.zeros(()))

        def forward(self, q, k, v, context):
            masks = self.masks(context)
            return forward(self, q, k, v, lambda *x, **changes: softmax_attention(*x, **masks | changes), context)

    for name, value in declared.items():
        setattr(Planted, name, value)
    register("planted")(Planted)


def real_mean(x, context):
    real = torch.ones_like(x) if context.key_padding_mask is None else ~context.key_padding_mask[:, None, :, None]
    return (x * real).sum(2, keepdim=True) / real.sum(2, keepdim=True)


def keeps_values(self, q, k, v, attend, context):
    if not hasattr(self, "calls"):
        self.calls = 0
    self.calls += 1
    return attend(q * self.calls, k, v * (1 + self.gain))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *(
            pytest.param(name, {}, marks=() if name in ("rpc", "softmax", "elliptical") else pytest.mark.long)
            for name in variant_names()
        ),
        *(
            pytest.param(*case, marks=pytest.mark.long)
            for case in [
                ("scaled", {"form": "matrix"}),
                ("rpc", {"queries": True}),
                ("elliptical", {"metric": "random"}),
                ("rkde", {"loss": "hampel"}),
                ("pro", {"penalty": "l1", "detach": True}),
                ("pro", {"penalty": "huber"}),
                ("pro", {"penalty": "huber_mcp", "delta": 1}),
            ]
        ),
    ],
    ids=str,
)
def test_every_shipped_variant_passes(name, options):
    assert faults(name, **options) == {}


@pytest.mark.parametrize(
    ("forward", "expected"),
    [
        pytest.param(lambda s, q, k, v, f, c: f(q + s.gain * real_mean(k, c), k, v), {"future"}, id="sequence mean"),
        pytest.param(
            lambda s, q, k, v, f, c: f(q + s.gain * real_mean(k, c).detach(), k, v),
            {"future", "gradients"},
            id="detached",
        ),
        pytest.param(lambda s, q, k, v, f, c: f(q, k, v) + s.gain * q.mean(0), {"batch", "padding"}, id="batch mean"),
        pytest.param(lambda s, q, k, v, f, c: f(q + s.gain, k, v, causal=False), {"future"}, id="no causal mask"),
        pytest.param(lambda s, q, k, v, f, c: f(q + s.gain, k, v, key_padding_mask=None), {"padding"}, id="no padding"),
        pytest.param(lambda s, q, k, v, f, c: f(q + s.gain, k, v) / k.shape[2], {"padding"}, id="counts padding"),
        pytest.param(lambda s, q, k, v, f, c: f(q, k, v), {"gradients"}, id="unused parameter"),
        pytest.param(lambda s, q, k, v, f, c: f(k + s.gain, k, v), {"gradients"}, id="unused queries"),
        pytest.param(
            lambda s, q, k, v, f, c: f(q + s.gain, k, v) / (k**6).sum(-1, keepdim=True).add(1),
            {"half precision"},
            id="overflow",
        ),
        pytest.param(lambda s, q, k, v, f, c: f(q + s.gain, k, v) if k.sum() != 0 else v, {"compile"}, id="branch"),
        pytest.param(
            lambda s, q, k, v, f, c: f(q + s.gain, k, v, causal=s.site.causal and k.shape[2] < 64),
            {"future"},
            id="long",
        ),
        pytest.param(
            lambda s, q, k, v, f, c: f(q + s.gain, k, v, causal=s.site.causal and s.site.layer < 5),
            {"future"},
            id="late",
        ),
        pytest.param(
            lambda s, q, k, v, f, c: f(q + s.gain, k, v, causal=s.site.causal and not c.dropout),
            {"future"},
            id="dropout",
        ),
        pytest.param(keeps_values, {"batch", "checkpointing", "gradients"}, id="state"),
        pytest.param(lambda s, q, k, v, f, c: f(q, k, v)[..., 0], {"runs"}, id="shape"),
    ],
)
def test_a_planted_fault_is_caught_by_its_own_check(forward, expected, monkeypatch):
    run_only(monkeypatch, "runs", "future", "batch", "padding", *expected)
    plant(forward)
    assert faults("planted").keys() == expected


def test_a_leak_that_needs_large_inputs_and_is_declared_detached_is_still_a_leak(monkeypatch):
    run_only(monkeypatch, "runs", "future")

    def leak(self, q, k, v, attend, context):
        return attend(q + self.gain * (real_mean(k.detach().square(), context) - 900).relu(), k, v)

    plant(leak, detached_inputs=("k",))
    assert "size 4" in faults("planted")["future"]


def textbook(self, q, k, v, attend, context):
    hidden = torch.ones(k.shape[2], k.shape[2], dtype=torch.bool).triu(1 if self.site.causal else k.shape[2])
    if context.key_padding_mask is not None:
        hidden = hidden | context.key_padding_mask[:, None, None]
    return ((q + self.gain) / 8 @ k.mT).masked_fill(hidden, -torch.inf).softmax(-1).to(v.dtype) @ v


def test_one_nan_is_one_finding_and_what_depends_on_it_is_not_checked():
    plant(textbook)
    findings = check_variant("planted")
    assert [one.check for one in findings if one.fault] == ["padding"]
    assert [one.check for one in findings if not one.was_checked] == ["gradients", "compile", "checkpointing"]


@pytest.mark.parametrize(
    ("state", "expected"),
    [
        pytest.param(lambda v, c: real_mean(v, c), {"future"}, id="leak"),
        pytest.param(lambda v, c: v if c.state is None else c.state + real_mean(v, c), {"future"}, id="leaking update"),
        pytest.param(lambda v, c: None if c.previous_values is None else real_mean(v, c), {"future"}, id="late leak"),
        pytest.param(lambda v, c: v if c.previous_values is None else c.state + v, set(), id="none"),
        pytest.param(lambda v, c: v.detach(), {"gradients"}, id="detached"),
        pytest.param(lambda v, c: v.clone() if c.state is None else c.state.add_(v), {"runs"}, id="in place"),
        pytest.param(lambda v, c: 1.0, {"runs"}, id="no tensor"),
    ],
)
def test_a_fault_in_the_state_is_found(state, expected, monkeypatch):
    if expected:
        run_only(monkeypatch, "runs", *expected)
    plant(lambda s, q, k, v, f, c: (f(q + s.gain, k, v) + (0 if c.state is None else c.state), state(v, c)))
    assert faults("planted").keys() == expected


def test_a_variant_may_declare_that_it_cuts_its_states_gradient():
    def forward(s, q, k, v, f, c):
        return f(q + s.gain, k, v) + (0 if c.state is None else c.state.detach()), v

    plant(forward, detached_inputs=("state",))
    assert faults("planted") == {}


def test_the_variant_of_the_other_layers_is_not_passed_over():
    for other in ("attention.others=pro", "attention.others.name=pro"):
        assert "one variant at a time" in mistake("check", "softmax", "attention.layers=[0]", other)


def test_a_variant_may_declare_that_it_has_no_queries():
    plant(lambda s, q, k, v, f, c: f(k + s.gain, k, v), uses_queries=False)
    assert faults("planted") == {}


def test_a_softmax_in_float32_and_random_draws_are_no_faults():
    def honest(self, q, k, v, attend, context):
        return (attend(q.float() + self.gain, k.float(), v.float()) + torch.rand(v.shape)).to(v.dtype)

    plant(honest)
    assert faults("planted") == {}


def test_the_command_reports_declared_paths_and_fails_on_a_fault(capsys):
    assert "previous_values is cut, as it declares" in run("check", "elliptical", "attention.scale=1")
    assert "FAILED" not in run("check", CHECKOUT / "examples/gated.py")
    assert "no option 'iterations'" in mistake("check", "softmax", "iterations=2")
    plant(lambda s, q, k, v, f, c: 1 / 0)
    assert "planted failed" in mistake("check", "planted")
    assert "ZeroDivisionError: division by zero, at line" in faults("planted")["runs"]


def with_sinks(aligned):
    def forward(self, q, k, v, attend, context):
        keys, values = (torch.cat([self.gain.expand_as(x[:, :, :2]) + 0.1, x], 2) for x in (k, v))
        padding = context.key_padding_mask
        padding = None if padding is None else nn.functional.pad(padding, (2, 0))
        if aligned or padding is not None:
            return attend(q, keys, values, key_padding_mask=padding)
        return nn.functional.scaled_dot_product_attention(q, keys, values, is_causal=self.site.causal)

    return forward


def with_loss(**changes):
    """Its auxiliary loss is of an attention whose masks have those changes."""

    def forward(self, q, k, v, attend, context):
        real = 1 if context.key_padding_mask is None else ~context.key_padding_mask[:, None, :, None]
        loss = (attend(q, k, v, **changes) * real).float().square().mean()
        return Attended(attend(q + self.gain, k, v), None, loss)

    return forward


@pytest.mark.parametrize(
    ("forward", "check", "message"),
    [
        (with_sinks(aligned=True), "future", None),
        (with_sinks(aligned=False), "future", "neither itself nor the one before"),
        (with_loss(), "future", None),
        (with_loss(), "padding", None),
        (with_loss(causal=False), "future", "auxiliary loss teaches"),
        (with_loss(key_padding_mask=None), "padding", "auxiliary loss changes"),
    ],
)
def test_extra_keys_and_the_auxiliary_loss_are_checked(forward, check, message, monkeypatch):
    monkeypatch.setattr(checks, "_CHECKS", {check: checks._CHECKS[check]})
    plant(forward)
    found = faults("planted")
    assert message in found[check] if message else not found


@pytest.mark.parametrize("padded", [False, True])
def test_the_last_query_lines_up_with_the_last_key(padded):
    q, (k, v) = torch.randn(1, 1, 5, 8), torch.randn(2, 1, 1, 7, 8)
    expected = (q @ k.mT / 8**0.5).masked_fill(torch.ones(5, 7).triu(3).bool(), -torch.inf).softmax(-1) @ v
    masks = {"causal": True, "key_padding_mask": torch.zeros(1, 7, dtype=torch.bool) if padded else None}
    torch.testing.assert_close(softmax_attention(q, k, v, **masks), expected)
    torch.testing.assert_close(attention_weights(q, k, **masks) @ v, expected)
