"""The published RPC loop, written out, and the accuracy rule that holds the kernel to it."""

import torch

from robust_attention.ops import rpc_attention


def written_out(k, v, iterations=4, lam=4.0, threshold="released", causal=False, key_padding_mask=None):
    """The loop as published, with μ, S, Y and the N×N matrix, all in the inputs' type."""
    _, heads, tokens, width = k.shape
    visible = torch.ones(tokens, tokens, dtype=torch.bool, device=k.device)
    visible = visible.tril() if causal else visible
    if key_padding_mask is not None:
        visible = visible & ~key_padding_mask[:, None, None]
        k = k * ~key_padding_mask[:, None, :, None]
    blind = ~visible.any(-1, keepdim=True)
    row_norms = k.abs().sum(3, keepdim=True, dtype=torch.promote_types(k.dtype, torch.float32))
    norm, count = visible.to(row_norms.dtype) @ row_norms + blind, visible.sum(-1, keepdim=True) + blind
    mu = (count * width * (heads if threshold == "released" else 1) / (4 * norm)).to(k.dtype)
    low_rank = multiplier = torch.zeros_like(k)
    for _ in range(iterations):
        residual = k - low_rank + multiplier / mu
        sparse = torch.zeros_like(k)
        if lam != float("inf"):
            tau = lam * mu if threshold == "released" else lam / mu
            sparse = residual.sign() * (residual.abs() - tau).relu()
        cleaned = k - sparse - multiplier / mu
        scores = (cleaned @ cleaned.mT * width**-0.5).masked_fill(~(visible | blind), -torch.inf)
        low_rank = scores.softmax(-1) @ v * ~blind
        multiplier = multiplier + mu * (k - low_rank - sparse)
    return low_rank


def kernel(k, v, **options):
    return rpc_attention(k, v, backend="triton", **options)


def reference(k, v, **options):
    return rpc_attention(k, v, backend="reference", **options)


def draw(shape, std=0.6, seeds=(0,), dtype=torch.float32, device="cpu"):
    """k, v and an upstream gradient. Each seed fills its own part of the batch."""
    generators = [torch.Generator().manual_seed(seed) for seed in seeds]
    k, v, upstream = (torch.cat([torch.randn(shape, generator=g) for g in generators]) for _ in range(3))
    return [x.to(device, dtype) for x in (k * std, v, upstream)]


def with_gradients(attend, k, v, upstream, **options):
    k, v = k.detach().requires_grad_(), v.detach().requires_grad_()
    out = attend(k, v, **options)
    return (out.detach(), *torch.autograd.grad(out, (k, v), upstream))


def errors_and_allowances(inputs, **options):
    """The kernel may err twice as much as written-out PyTorch in the same type, plus four roundings."""
    exact = with_gradients(reference, *(x.double() for x in inputs), **options)
    plain = with_gradients(written_out, *inputs, **options)
    fused = with_gradients(kernel, *inputs, **options)
    eps = torch.finfo(inputs[0].dtype).eps
    found = {}
    for name, truth, baseline, ours in zip(("out", "grad_k", "grad_v"), exact, plain, fused, strict=True):
        allowed = 2 * (baseline - truth).norm().item() + 4 * eps * max(truth.norm().item(), 1)
        if name == "grad_k" and truth.shape[2] == 1:
            allowed = max(allowed, 1e-4)  # The exact gradient is zero, by cancellation.
        found[name] = (ours - truth).norm().item(), allowed
    return found


def assert_accurate(inputs, **options):
    for name, (error, allowed) in errors_and_allowances(inputs, **options).items():
        assert error <= allowed, f"{name} errs by {error:.3g}; the rule allows {allowed:.3g}"
