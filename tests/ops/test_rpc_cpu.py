"""The hand-written backward pass that `auto` takes on a CPU, against the reference."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.attention import SDPBackend, sdpa_kernel

from robust_attention.ops import rpc_attention, rpc_attention_with_shrinkage, rpc_cpu
from robust_attention.ops.rpc_reference import shrinkage_threshold
from tests.ops.accuracy import draw, reference, with_gradients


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
    long, _, _ = draw((1, 1, rpc_cpu.MOST_TOKENS + 1, 4))
    assert not is_grouped(rpc_attention(long.requires_grad_(), long))


def test_second_derivatives_and_function_transforms_still_work():
    k, v, _ = draw((1, 1, 5, 4))
    (expected,) = torch.autograd.grad(rpc_attention(k.requires_grad_(), v).sum(), k)
    torch.testing.assert_close(torch.func.grad(lambda k: rpc_attention(k, v).sum())(k), expected)
    with sdpa_kernel(SDPBackend.MATH):
        (first,) = torch.autograd.grad(rpc_attention(k, v).sum(), k, create_graph=True)
    assert torch.autograd.grad(first.square().sum(), k)[0].any()
