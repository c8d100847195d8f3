"""The baselines against their formulas, written out one query at a time in float64."""

import math

import pytest
import torch

from robust_attention.attention import AttentionPlan, Context, Site
from robust_attention.attention.interface import split_result
from robust_attention.attention.maps import map_of
from robust_attention.errors import UserError
from robust_attention.ops import attention_weights, pro, pro_attention, rpc_attention, softmax_attention

TOKENS, WIDTH = 7, 4
PADDING = torch.tensor([[False] * 5 + [True] * 2, [True] * 2 + [False] * 5])


def softmax_row(q, k):
    return (k @ q / math.sqrt(WIDTH)).softmax(0)


# Each formula gives the output of query i from the rows that it may see. Tensors are [N, D].
def quest(i, q, k, v, **_):
    return (k / k.norm(dim=1, keepdim=True) @ q[i]).softmax(0) @ v


def neutreno(i, q, k, v, first, lam=0.6, **_):
    return softmax_row(q[i], k) @ v + lam * (first[i] - v[i])


def pid(at, q, k, v, first, previous, state, p=0.8, i=0.5, d=0.05, beta=0.1, **_):
    error, last_error = beta * first[at] - v[at], beta * first[at] - previous[at]
    return softmax_row(q[at], k) @ v + p * error + i * (state[at] + error) + d * (error - last_error)


def twicing(i, q, k, v, causal, **_):
    ends = [j + 1 if causal else len(k) for j in range(len(k))]
    smoothed = torch.stack([softmax_row(q[j], k[:end]) @ v[:end] for j, end in enumerate(ends)])
    return smoothed[i] + softmax_row(q[i], k) @ (v - smoothed)


def pro_formula(i, q, k, v, penalty="mcp", iterations=3, gamma=4.0, delta=4.0, step=1.0, detach=False, **_):
    weights = softmax_row(q[i], k)
    z = weights @ v
    for _ in range(iterations if len(v) > 1 else 0):
        u = (z - v).norm(dim=1) + 0.01
        factor = {
            "l1": lambda u: 1 / u,
            "huber": lambda u: (delta / u).clamp(max=1),
            "mcp": lambda u: (1 / u - 1 / gamma).clamp(min=0.01),
            "huber_mcp": lambda u: (delta * (gamma / u - 1) / (gamma - delta)).clamp(0.01, 1),
        }[penalty](u.detach() if detach else u)
        z = (1 - step) * z + step * (weights * factor) @ v / (weights * factor).sum()
    return z


def rkde(i, q, k, v, loss="huber", a=0.2, **_):
    def kernel(x, y):
        return (-(x[:, None] - y).square().sum(2) / (2 * math.sqrt(WIDTH))).exp()

    def shares(points):
        gram = kernel(points, points)
        e = (1 - 2 * gram.mean(1) + gram.mean() + 1e-30).sqrt()
        psi = torch.where(e < a, 1, a / e)
        if loss == "hampel":
            psi = torch.where(e < 2 * a, psi, (3 * a - e) / e).clamp(min=0.01)
        return psi / psi.sum()

    k = k / k.norm(dim=1, keepdim=True)
    near = kernel(q[i : i + 1], k)[0]
    return (shares(torch.cat([k, v], 1)) * near) @ v / (shares(k) @ near)


def asymmetric_rpc(i, q, k, v, causal, lam, iterations=4, **_):
    ends = [j + 1 if causal else len(k) for j in range(len(k))]
    mu = torch.stack([end * WIDTH / (4 * k[:end].abs().sum()) for end in ends])[:, None]
    low = y = torch.zeros_like(k)
    for _ in range(iterations):
        residual = k - low + y / mu
        sparse = residual.sign() * (residual.abs() - lam / mu).relu()
        x = k - sparse - y / mu
        low = torch.stack([softmax_row(q[j], x[:end]) @ v[:end] for j, end in enumerate(ends)])
        y = y + mu * (k - low - sparse)
    return low[i]


CASES = [
    ("quest", quest, {}),
    ("neutreno", neutreno, {"lam": 0.4}),
    ("pid", pid, {}),
    ("twicing", twicing, {}),
    ("pro", pro_formula, {"gamma": 2.0}),
    ("pro", pro_formula, {"penalty": "l1", "step": 0.5}),
    ("pro", pro_formula, {"penalty": "huber", "delta": 1.5, "detach": True}),
    ("pro", pro_formula, {"penalty": "huber_mcp", "delta": 1.0, "gamma": 2.5, "iterations": 2}),
    ("rkde", rkde, {"a": 0.5}),
    ("rkde", rkde, {"loss": "hampel", "a": 0.3}),
    ("rpc", asymmetric_rpc, {"queries": True, "lam": 0.3, "threshold": "pcp"}),
]


def build(name, options, causal):
    return AttentionPlan(3, name, "all", **options).build(Site(2, WIDTH, TOKENS, 2, causal)).double()


def drawn(count):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(2, 2, TOKENS, WIDTH, generator=generator).double().requires_grad_() for _ in range(count)]


@pytest.mark.parametrize("padding", [None, PADDING], ids=["whole", "padded"])
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("name", "formula", "options"), CASES, ids=[f"{name}{options}" for name, _, options in CASES])
def test_a_variant_equals_its_formula_in_outputs_and_gradients(name, formula, options, causal, padding, monkeypatch):
    monkeypatch.setattr(pro, "_QUERIES_IN_A_CHUNK", 3)
    *inputs, upstream = drawn(7)
    q, k, v, previous, first, state = inputs
    output = split_result(build(name, options, causal)(q, k, v, Context(padding, 0.0, previous, first, None, state)))
    found, expected = [], []
    for sample in range(2):
        real = [at for at in range(TOKENS) if padding is None or not padding[sample, at]]
        for head in range(2):
            for place, at in enumerate(real):
                seen = real[: place + 1] if causal else real
                rows = dict(zip(("q", "k", "v", "previous", "first", "state"), inputs, strict=True))
                rows = {key: tensor[sample, head, seen] for key, tensor in rows.items()}
                expected.append(formula(place, **rows, causal=causal, **options))
                found.append(output[0].output[sample, head, at])
    weights = upstream.detach().flatten(0, 2)[: len(found)]

    def with_gradients(rows):
        return rows, torch.autograd.grad(rows, inputs, weights, allow_unused=True, materialize_grads=True)

    torch.testing.assert_close(*(with_gradients(torch.stack(one)) for one in (found, expected)), atol=1e-8, rtol=1e-8)


MAPPED = [(name, options) for name, _, options in CASES if name not in ("neutreno", "pid")]
MAPPED += [(name, {}) for name in ("softmax", "rpc", "elliptical", "fourier", "scaled")] + [
    ("scaled", {"form": "matrix"})
]


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("name", "options"), MAPPED, ids=str)
def test_a_variants_map_gives_its_output(name, options, causal):
    variant, (q, k, v, previous) = build(name, options, causal), drawn(4)
    for weight in variant.parameters():
        torch.nn.init.normal_(weight, 0.5, 0.2)
    context, real = Context(PADDING, 0.0, previous), ~PADDING[:, None, :, None]
    expected = split_result(variant(q, k, v, context))[0].output
    torch.testing.assert_close(map_of(variant, q, k, v, context) @ v * real, expected * real)


def test_attention_weights_hide_the_future_and_the_padding_and_leave_a_blind_row_empty():
    q, k, v = drawn(3)
    weights = attention_weights(q, k, causal=True, key_padding_mask=PADDING)
    torch.testing.assert_close(weights @ v, softmax_attention(q, k, v, causal=True, key_padding_mask=PADDING))
    assert not weights.triu(1).any()
    assert not weights[1, :, :2].any()
    assert not weights[0, :, :, 5:].any()
    assert torch.autograd.grad(weights.square().sum(), q)[0].isfinite().all()


def test_asymmetric_rpc_with_one_iteration_and_no_shrinkage_is_softmax_attention():
    q, k, v = drawn(3)
    torch.testing.assert_close(rpc_attention(k, v, q=q, iterations=1, lam=math.inf), softmax_attention(q, k, v))
    with pytest.raises(UserError, match="only the symmetric form"):
        rpc_attention(k, v, q=q, backend="triton")


def test_pro_says_when_all_of_its_weights_are_clipped_and_it_is_softmax():
    q, k, v = drawn(3)
    clipped = build("pro", {"penalty": "huber"}, causal=True)(q, k, v / 10, Context(PADDING))
    assert clipped.statistics["clipped_share"] == 1
    plain = softmax_attention(q, k, v / 10, causal=True, key_padding_mask=PADDING)
    torch.testing.assert_close(clipped.output.transpose(1, 2)[~PADDING], plain.transpose(1, 2)[~PADDING])
    assert 0 < build("pro", {"gamma": 2}, causal=False)(q, k, v, Context()).statistics["clipped_share"] < 1


def test_pro_keeps_nothing_quadratic_for_the_backward_pass():
    q, k, v = torch.randn(3, 1, 1, 600, 4, requires_grad=True)
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x.numel()) or x, lambda x: x):
        pro_attention(q, k, v)
    assert 0 < sum(kept) < 600**2 / 10


def test_twicings_products_share_one_dropout_mask():
    (q, k, v), variant = drawn(3), build("twicing", {}, causal=False)
    torch.manual_seed(0)
    weights = attention_weights(q, k, dropout=0.5)
    torch.manual_seed(0)
    torch.testing.assert_close(variant(q, k, v, Context(dropout=0.5)), (2 * weights - weights @ weights) @ v)


def test_the_random_metric_is_uniform_for_each_sample_head_and_feature():
    (q, k, v), variant = drawn(3), build("elliptical", {"metric": "random"}, causal=False)
    torch.manual_seed(0)
    metric = torch.rand(2, 2, 1, WIDTH, dtype=torch.float64)
    torch.manual_seed(0)
    torch.testing.assert_close(variant(q, k, v, Context()), (q * metric @ k.mT / 2).softmax(3) @ v)
