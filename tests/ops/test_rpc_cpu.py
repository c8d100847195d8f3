"""The hand-written backward pass that `auto` takes on a CPU, against the reference."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.attention import SDPBackend, sdpa_kernel

from robust_attention.ops import cpu, rpc_attention, rpc_attention_with_shrinkage, softmax_attention
from robust_attention.ops.rpc import cpu as rpc_cpu
from robust_attention.ops.rpc.reference import shrinkage_threshold
from tests.ops.accuracy import assert_accurate, draw, reference, with_gradients


def grouped(k, v, iterations, lam, threshold, causal):
    return rpc_cpu.pursue(k, v, shrinkage_threshold(k, lam, threshold, causal=causal), iterations, causal=causal)[0]


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(
    shape=st.tuples(st.integers(1, 3), st.integers(1, 3), st.integers(1, 20), st.integers(2, 16)),
    entries=st.sampled_from([1, 1000, 10**6]),
    iterations=st.integers(1, 5),
    lam=st.sampled_from([0.1, 0.4, 4.0, math.inf]),
    threshold=st.sampled_from(["released", "pcp"]),
    causal=st.booleans(),
)
def test_it_equals_the_reference_in_groups_of_any_size(shape, entries, **options):
    inputs = draw(shape, dtype=torch.float64)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(rpc_cpu, "_ENTRIES_IN_A_GROUP", entries)
        found = with_gradients(grouped, *inputs, **options)
    torch.testing.assert_close(found, with_gradients(reference, *inputs, **options), atol=1e-9, rtol=1e-9)


def is_grouped(out):
    return "_Pursuit" in out.grad_fn.next_functions[0][0].name()


def test_auto_takes_it_for_short_sequences_and_counts_the_same_shrinkage():
    k, v, _ = draw((2, 2, 9, 8))
    out, share = rpc_attention_with_shrinkage(k.requires_grad_(), v, lam=0.4)
    expected = rpc_attention_with_shrinkage(k, v, lam=0.4, backend="reference")
    torch.testing.assert_close((out, share), expected)
    assert 0 < share < 1
    assert is_grouped(out)
    assert not is_grouped(expected[0])
    long, _, _ = draw((1, 1, cpu.MOST_TOKENS + 1, 4))
    assert not is_grouped(rpc_attention(long.requires_grad_(), long))


def test_second_derivatives_and_function_transforms_still_work():
    k, v, _ = draw((1, 1, 5, 4))
    (expected,) = torch.autograd.grad(rpc_attention(k.requires_grad_(), v).sum(), k)
    torch.testing.assert_close(torch.func.grad(lambda k: rpc_attention(k, v).sum())(k), expected)
    with sdpa_kernel(SDPBackend.MATH):
        (first,) = torch.autograd.grad(rpc_attention(k, v).sum(), k, create_graph=True)
    assert torch.autograd.grad(first.square().sum(), k)[0].any()


@pytest.mark.parametrize("has_instructions", [True, False])
@pytest.mark.parametrize("options", [{}, {"causal": True}, {"lam": 0.4}, {"threshold": "pcp", "lam": 0.3}], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_it_keeps_the_accuracy_rule(monkeypatch, has_instructions, options, dtype):
    monkeypatch.setattr(cpu, "HAS_BFLOAT16", has_instructions)
    monkeypatch.setattr("tests.ops.accuracy.kernel", rpc_attention)
    inputs = draw((1, 3, 65, 32), seeds=range(3), dtype=dtype)
    assert_accurate(inputs, **options)


@pytest.mark.parametrize("has_instructions", [True, False])
def test_under_autocast_its_products_are_in_bfloat16_where_the_cpu_has_them(monkeypatch, has_instructions):
    monkeypatch.setattr(cpu, "HAS_BFLOAT16", has_instructions)
    k, v, _ = draw((1, 2, 9, 8))
    kept = []
    with torch.autocast("cpu"), torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x) or x, lambda x: x):
        out = rpc_attention(k.requires_grad_(), v)
    assert out.dtype == torch.bfloat16
    assert {x.dtype for x in kept if x.shape == (2, 9, 9)} == {torch.bfloat16 if has_instructions else torch.float32}
    (found,), (expected,) = (torch.autograd.grad(one.sum(), k) for one in (out, reference(k, v)))
    assert (found - expected).norm() < 0.1 * expected.norm()


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("padded", [False, True])
def test_softmax_in_bfloat16_is_written_out_only_for_short_sequences(monkeypatch, causal, padded):
    monkeypatch.setattr(cpu, "HAS_BFLOAT16", True)
    for tokens in (20, cpu.MOST_TOKENS + 1):
        q, k, v = (x.requires_grad_() for x in draw((2, 1, tokens, 8)))
        mask = torch.arange(tokens).expand(2, -1) < torch.tensor([[3], [tokens]]) if padded else None
        kept = []
        with torch.autocast("cpu"), torch.autograd.graph.saved_tensors_hooks(kept.append, lambda x: x):
            out = softmax_attention(q, k, v, causal=causal, key_padding_mask=mask)
        expected = softmax_attention(q, k, v, causal=causal, key_padding_mask=mask)
        torch.testing.assert_close(out.float(), expected, atol=0.03, rtol=0.02)
        if not padded:
            assert any(x.shape[-2:] == (tokens, tokens) for x in kept) == (tokens == 20)
