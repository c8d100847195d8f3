"""Causal masks, padding and dropout, on both backends."""

import pytest
import torch

from robust_attention.ops import rpc_attention_with_shrinkage
from tests.commands import only_in_ci
from tests.ops.accuracy import assert_accurate, draw, kernel, reference, with_gradients

pytest.importorskip("triton")

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
BOTH = pytest.mark.parametrize("attend", [reference, kernel])
ACTING = {"iterations": 3, "lam": 0.4, "threshold": "pcp"}


def row_by_row(k, v, iterations, lam, threshold):
    """One head. Each row is finished, through all its iterations, before the next is looked at."""
    heads, width = 1, k.shape[1]
    cleaned, rows = [[] for _ in range(iterations)], []
    for i, key in enumerate(k):
        mu = (heads if threshold == "released" else 1) / (4 * k[: i + 1].abs().mean())
        tau = lam * mu if threshold == "released" else lam / mu
        low_rank = multiplier = torch.zeros_like(key)
        for earlier in cleaned:
            residual = key - low_rank + multiplier / mu
            sparse = residual.sign() * (residual.abs() - tau).relu()
            earlier.append(key - sparse - multiplier / mu)
            low_rank = (torch.stack(earlier) @ earlier[-1] / width**0.5).softmax(0) @ v[: i + 1]
            multiplier = multiplier + mu * (key - low_rank - sparse)
        rows.append(low_rank)
    return torch.stack(rows)[None, None]


@pytest.mark.parametrize("threshold", ["released", "pcp"])
@pytest.mark.parametrize(
    ("attend", "dtype", "tolerance"), [(reference, torch.float64, 1e-9), (kernel, torch.float32, 2e-4)]
)
def test_it_equals_a_loop_over_prefixes(attend, dtype, tolerance, threshold):
    inputs, options = draw((1, 1, 70, 16), dtype=dtype, device=DEVICE), ACTING | {"threshold": threshold}
    expected = with_gradients(lambda k, v: row_by_row(k[0, 0], v[0, 0], **options), *inputs)
    torch.testing.assert_close(
        with_gradients(attend, *inputs, causal=True, **options), expected, atol=tolerance, rtol=tolerance
    )


@BOTH
def test_later_tokens_change_no_earlier_bit(attend):
    k, v, _ = draw((1, 2, 40, 16), device=DEVICE)
    assert rpc_attention_with_shrinkage(k, v, causal=True, **ACTING)[1] > 0.05
    later = torch.arange(40, device=DEVICE)[:, None] >= 35
    before, after = (attend(k * scale, v * scale, causal=True, **ACTING) for scale in (1, 1 + 4 * later))
    assert torch.equal(before[:, :, :35], after[:, :, :35])
    assert not torch.equal(before, after)


@BOTH
@pytest.mark.parametrize("causal", [False, True])
def test_padding_changes_nothing_whatever_it_holds(attend, causal):
    k, v, upstream = draw((2, 2, 40, 16), device=DEVICE)
    place = torch.arange(40, device=DEVICE)
    padding = torch.stack([place < 34, (place > 20) | (place == 3)])
    k, v = (x.masked_fill(padding[:, None, :, None], torch.nan) for x in (k, v))
    upstream = upstream * ~padding[:, None, :, None]
    padded = with_gradients(attend, k, v, upstream, causal=causal, key_padding_mask=padding, **ACTING)
    assert all(result.isfinite().all() for result in padded)
    for sample, real in enumerate(~padding):
        alone = with_gradients(attend, *(x[None, sample, :, real] for x in (k, v, upstream)), causal=causal, **ACTING)
        torch.testing.assert_close([x[None, sample, :, real] for x in padded], list(alone), atol=1e-4, rtol=1e-4)


@BOTH
def test_a_row_with_nothing_to_attend_to_gives_zeros(attend):
    padding = torch.tensor([[1, 1, 0, 0], [1, 1, 1, 1]], dtype=torch.bool, device=DEVICE)
    out, *gradients = with_gradients(attend, *draw((2, 1, 4, 16), device=DEVICE), causal=True, key_padding_mask=padding)
    assert torch.equal(out[:, 0].any(-1), ~padding)
    assert all(torch.equal(gradient[:, 0].any(-1), ~padding) and gradient.isfinite().all() for gradient in gradients)


@pytest.mark.parametrize(
    "dtype", only_in_ci([torch.float32, torch.float16, torch.bfloat16], [torch.float32, torch.bfloat16]), ids=str
)
def test_accuracy_with_both_masks(dtype):
    tokens = 37 if dtype == torch.float32 else 70
    padding = torch.arange(tokens, device=DEVICE) < torch.arange(8, device=DEVICE)[:, None]
    inputs = draw((1, 1, tokens, 16), 0.6, range(8), dtype, DEVICE)
    assert_accurate(inputs, **ACTING | {"iterations": 2}, causal=True, key_padding_mask=padding)


def seeded(attend, seed):
    def call(k, v, **options):
        torch.manual_seed(seed)
        return attend(k, v, **options)

    return call


@BOTH
@pytest.mark.parametrize("causal", [False, True])
def test_dropout_hides_weights_of_the_last_iteration_in_both_passes(attend, causal):
    k, v, upstream = draw((1, 2, 48, 48), 0.3, device=DEVICE)
    options = {"iterations": 2, "lam": float("inf"), "causal": causal}
    # With the identity as values, the output is the matrix of weights.
    identity = torch.eye(48, device=DEVICE).expand_as(v)
    whole, dropped, again = (
        seeded(attend, seed)(k, identity, dropout=share, **options) for seed, share in ((0, 0.0), (0, 0.25), (1, 0.25))
    )
    kept = dropped != 0
    torch.testing.assert_close(dropped, whole * kept / 0.75)
    assert kept[whole != 0].float().mean().item() == pytest.approx(0.75, abs=0.03)
    assert not torch.equal(kept[0, 0], kept[0, 1])
    assert not torch.equal(kept, again != 0)

    def by_hand(k, v):
        first = reference(k, v, iterations=1, causal=causal, lam=float("inf"))
        return reference(first, identity, iterations=1, causal=causal, lam=float("inf")) * kept / 0.75 @ v

    found = with_gradients(seeded(attend, 0), k, v, upstream, dropout=0.25, **options)
    torch.testing.assert_close(found, with_gradients(by_hand, k, v, upstream), atol=1e-4, rtol=1e-4)
