import importlib.util
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from robust_attention.ops import fourier_attention
from robust_attention.ops.fourier import reference as fourier_reference

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
needs_triton = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")


def formula(q, k, v, r, causal=False, key_padding_mask=None, eps=0.0):
    """As published: every difference at once, and the product itself. The product with v is in its type."""
    wide = torch.promote_types(q.dtype, torch.float32)
    weights = torch.sinc(r * (q.to(wide)[:, :, :, None] - k.to(wide)[:, :, None]) / math.pi).prod(-1) ** 4
    weights = weights.tril() if causal else weights
    if key_padding_mask is not None:
        weights = weights * ~key_padding_mask[:, None, None]
    sums = weights.sum(-1, keepdim=True) + eps
    return (weights / sums.where(sums > 0, 1)).to(v.dtype) @ v


def draw(shape, std=0.5, dtype=torch.float64, per_feature=False, device="cpu"):
    """q, k, v, r and an upstream gradient."""
    generator = torch.Generator().manual_seed(0)
    q, k, v, upstream = torch.randn(4, *shape, generator=generator)
    r = 0.5 + torch.rand(shape[-1] if per_feature else 1, generator=generator)
    wide = torch.promote_types(dtype, torch.float32)
    return [x.to(device, wide if x is r else dtype) for x in (q * std, k * std, v, r, upstream)]


def with_gradients(attend, *tensors, **options):
    *inputs, upstream = (x.detach().requires_grad_() for x in tensors)
    out, mask = attend(*inputs, **options), options.get("key_padding_mask")
    out = out if mask is None else out * ~mask[:, None, :, None]
    return [out.detach(), *torch.autograd.grad(out, inputs, upstream)]


def padding(batch, tokens, device="cpu"):
    """On the left in the first sample, on the right in the last."""
    mask = torch.zeros(batch, tokens, dtype=torch.bool, device=device)
    mask[0, : tokens // 3] = mask[-1, tokens - tokens // 4 :] = True
    return mask


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(
    shape=st.tuples(st.integers(1, 2), st.integers(1, 3), st.integers(1, 12), st.integers(1, 9)),
    std=st.sampled_from([0.01, 0.5, 2]),
    flags=st.tuples(st.booleans(), st.booleans(), st.booleans()),
    eps=st.sampled_from([0, 1e-6]),
    chunk=st.sampled_from([1, 300, 2**18]),
)
def test_the_reference_equals_the_formula(shape, std, flags, eps, chunk):
    inputs = draw(shape, std, per_feature=flags[0])
    options = {"causal": flags[1], "key_padding_mask": padding(shape[0], shape[2]) if flags[2] else None, "eps": eps}
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(fourier_reference._CHUNK, "cpu", chunk)
        found = with_gradients(fourier_attention, *inputs, **options)
    torch.testing.assert_close(found, with_gradients(formula, *inputs, **options), atol=1e-9, rtol=1e-8)


@pytest.mark.parametrize("backend", ["reference", pytest.param("triton", marks=needs_triton)])
@pytest.mark.parametrize("r", [0.0, 1.0])
def test_gradients_are_right_at_equal_tokens_and_at_the_zeros_of_the_sinc(backend, r):
    q, _, v, _, upstream = draw((1, 1, 4, 4), dtype=torch.float32, device=DEVICE)
    q[0, 0, 0] = 0
    k = q.clone()
    k[0, 0, 0], k[0, 0, 1, 0] = math.pi, q[0, 0, 1, 0] + 1e-4
    inputs = q, k, v, torch.tensor([r], device=DEVICE), upstream
    found = with_gradients(fourier_attention, *inputs, backend=backend, causal=True)
    exact = with_gradients(fourier_attention, *(x.double() for x in inputs), causal=True)
    torch.testing.assert_close(found, exact, atol=1e-4, rtol=1e-4, check_dtype=False)


def test_large_keys_switch_a_head_off_only_with_the_published_epsilon():
    q, k, v, *_ = draw((1, 1, 20, 64), std=1.5, dtype=torch.float32)
    torch.testing.assert_close(fourier_attention(q, k, torch.ones_like(v), 1.0), torch.ones_like(v))
    assert fourier_attention(q, k, torch.ones_like(v), 1.0, eps=1e-6).max() < 1e-20


@needs_triton
@pytest.mark.parametrize(
    ("shape", "dtype", "std", "causal", "padded", "eps"),
    [
        ((2, 2, 37, 6), torch.float32, 0.5, False, False, 0),
        ((2, 1, 70, 5), torch.float32, 1.5, True, True, 0),
        ((2, 1, 33, 16), torch.float32, 0.6, False, True, 1e-6),
        ((1, 1, 1, 3), torch.float32, 0.5, True, False, 0),
        ((1, 1, 20, 64), torch.bfloat16, 0.3, False, False, 0),
        ((1, 2, 40, 8), torch.float16, 0.5, True, False, 1e-6),
        *(
            pytest.param(shape, dtype, 0.3, causal, causal, 0, marks=pytest.mark.gpu)
            for shape, causal in (((4, 3, 197, 64), False), ((2, 8, 256, 16), True), ((1, 1, 1025, 64), False))
            for dtype in (torch.float32, torch.float16, torch.bfloat16)
        ),
    ],
    ids=str,
)
def test_the_kernel_keeps_the_accuracy_rule(shape, dtype, std, causal, padded, eps):
    inputs = draw(shape, std, dtype, per_feature=True, device=DEVICE)
    options = {
        "causal": causal,
        "key_padding_mask": padding(shape[0], shape[2], DEVICE) if padded else None,
        "eps": eps,
    }
    exact = with_gradients(fourier_attention, *(x.double() for x in inputs), **options)
    plain = with_gradients(fourier_attention, *inputs, backend="reference", **options)
    fused = with_gradients(fourier_attention, *inputs, backend="triton", **options)
    for name, truth, baseline, ours in zip(("out", "q", "k", "v", "r"), exact, plain, fused, strict=True):
        allowed = 2 * (baseline - truth).norm() + 4 * torch.finfo(dtype).eps * max(truth.norm(), 1)
        assert (ours - truth).norm() <= allowed, name


@needs_triton
def test_the_kernels_backward_pass_drops_the_weights_that_its_forward_pass_did():
    q, k, v, r, upstream = draw((1, 2, 16, 16), 0.2, torch.float32, device=DEVICE)

    def attend(*inputs):
        torch.manual_seed(0)
        return fourier_attention(*inputs, dropout=0.25, backend="triton")

    identity = torch.eye(16, device=DEVICE).expand_as(v)
    kept = attend(q, k, identity, r) > 0
    assert 0.65 < kept.float().mean() < 0.85
    exact = (x.double() for x in (q, k, v, r, upstream))
    expected = with_gradients(lambda q, k, v, r: (formula(q, k, identity.double(), r) * kept / 0.75) @ v, *exact)
    found = with_gradients(attend, q, k, v, r, upstream)
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-5, check_dtype=False)


@pytest.mark.parametrize(
    ("backend", "most"), [("reference", 128 * 128), pytest.param("triton", 128 * 8, marks=needs_triton)]
)
def test_no_difference_is_kept_for_the_backward_pass(backend, most):
    *inputs, _ = (x.requires_grad_() for x in draw((1, 1, 127, 8), dtype=torch.float32, device=DEVICE))
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.numel()) or x, lambda x: x):
        fourier_attention(*inputs, backend=backend)
    assert max(sizes) <= most


@needs_triton
def test_the_kernel_compiles_as_one_graph():
    inputs = draw((1, 1, 9, 4), dtype=torch.float32, device=DEVICE)
    compiled = torch.compile(fourier_attention, fullgraph=True, backend="inductor" if DEVICE == "cuda" else "aot_eager")
    torch.testing.assert_close(
        *(with_gradients(one, *inputs, backend="triton") for one in (compiled, fourier_attention))
    )
