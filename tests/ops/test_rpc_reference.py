import json
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors import safe_open
from torch.utils._python_dispatch import TorchDispatchMode

from robust_attention.errors import UserError
from robust_attention.ops import rpc_attention, rpc_attention_with_shrinkage, softmax_attention
from robust_attention.ops.rpc import rpc_backend
from tests.commands import CHECKOUT
from tests.ops.accuracy import draw, reference, with_gradients, written_out


@pytest.mark.parametrize("case", ["rpc_one_step", "rpc_no_shrinkage", "rpc_shrinkage", "rpc_deit_head"])
def test_matches_the_authors_code(case):
    with safe_open(CHECKOUT / "tests/golden/attention.safetensors", "pt") as golden:
        options = json.loads(golden.metadata()[case])
        names = ("k", "v", "grad_out", "out", "grad_k", "grad_v")
        tensors = [golden.get_tensor(f"{case}.{name}").double() for name in names]
    torch.testing.assert_close(with_gradients(reference, *tensors[:3], **options), tensors[3:], atol=1e-9, rtol=0)


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(
    shape=st.tuples(st.integers(1, 2), st.integers(1, 3), st.integers(1, 20), st.integers(2, 16)),
    iterations=st.integers(1, 5),
    lam=st.sampled_from([0.1, 0.4, 4.0, math.inf]),
    threshold=st.sampled_from(["released", "pcp"]),
)
def test_equals_the_loop_as_published(shape, **options):
    inputs = draw(shape, dtype=torch.float64)
    ours, published = (with_gradients(attend, *inputs, **options) for attend in (reference, written_out))
    torch.testing.assert_close(ours, published, atol=1e-9, rtol=1e-9)


def test_one_iteration_without_shrinkage_is_symmetric_attention():
    k, v, _ = draw((2, 2, 9, 8))
    torch.testing.assert_close(rpc_attention(k, v, iterations=1, lam=math.inf), softmax_attention(k, k, v))


def test_the_shrinkage_share_counts_the_entries_beyond_the_threshold():
    k, v, _ = draw((1, 1, 30, 16))
    beyond = k.abs() > 4 * 0.25 * k.abs().mean()
    _, share = rpc_attention_with_shrinkage(k, v, iterations=1, lam=0.25, threshold="pcp")
    assert 0 < share == pytest.approx(beyond.float().mean().item())
    assert rpc_attention_with_shrinkage(k, v, lam=math.inf)[1] == 0


def test_no_matrix_of_tokens_by_tokens_is_built_for_a_long_sequence():
    tokens, sizes = 401, []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), options=None):
            result = function(*arguments, **options or {})
            sizes.extend(x.numel() for x in (result if isinstance(result, tuple) else [result]) if torch.is_tensor(x))
            return result

    inputs = draw((1, 1, tokens, 16))
    with Watch():
        with_gradients(rpc_attention, *inputs)
    assert max(sizes) < tokens**2
    with Watch():
        with_gradients(written_out, *inputs)
    assert max(sizes) == tokens**2


def test_the_sum_of_large_half_precision_keys_does_not_overflow():
    k, v, _ = draw((1, 1, 1025, 64), std=2.0, dtype=torch.float16)
    shares = [rpc_attention_with_shrinkage(k.to(t), v.to(t), iterations=1)[1] for t in (torch.float16, torch.float32)]
    assert 0 < shares[0] == shares[1] < 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"iterations": 0}, "iterations is 0"),
        ({"lam": -1}, "lam is -1"),
        ({"lam": math.nan}, "lam is nan"),
        ({"threshold": "paper"}, "released, pcp"),
        ({"backend": "cuda"}, "auto, reference, triton"),
        ({"key_padding_mask": torch.zeros(1, 5)}, "booleans"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(UserError, match=message):
        rpc_attention(*draw((1, 1, 5, 16))[:2], **options)


def test_triton_raises_where_it_cannot_run_and_auto_says_why(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(UserError, match="needs CUDA"):
        rpc_attention(*draw((1, 1, 5, 16))[:2], backend="triton")
    name, reason = rpc_backend("auto", torch.device("cpu"), torch.float32, 64)
    assert name == "reference"
    assert "cpu" in reason
