"""Triton kernels for RPC's threshold τ and its gradient. In PyTorch they are about twenty small launches."""

import triton
import triton.language as tl

from robust_attention.ops.kernels.tiles import head_start, load_rows, narrow, own_rows, real_keys, tile


@triton.jit
def _store_threshold(
    Tau: tl.tensor, Slope: tl.tensor, real: tl.tensor, total: tl.tensor, count: tl.tensor, factor: tl.tensor,
    INVERSE: tl.constexpr, SMALLEST: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """Stores τ, and its derivative with respect to `total`, the sum of |K| over `count` rows."""
    magnitude = total / (tl.maximum(count, 1) * WIDTH)
    too_small = magnitude < SMALLEST
    magnitude = tl.where(too_small, SMALLEST, magnitude)
    tau = factor / magnitude if INVERSE else factor * magnitude
    slope = tl.where(too_small, 0.0, tau / tl.where(too_small, 1.0, total))
    tl.store(Tau, tau, real)
    tl.store(Slope, -slope if INVERSE else slope, real)


@triton.jit
def forward(
    K: tl.tensor, k_batch: tl.tensor, k_head: tl.tensor, k_row: tl.tensor, Tau: tl.tensor, Slope: tl.tensor,
    Padding: tl.tensor, factor: tl.tensor, heads: tl.tensor, tokens: tl.tensor,
    INVERSE: tl.constexpr, SMALLEST: tl.constexpr, CAUSAL: tl.constexpr,
    WIDTH: tl.constexpr, PADDED: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """One program for each head. τ is `factor` times the mean of |K| or, if INVERSE, divided by it."""
    head = tl.program_id(0).to(tl.int64)
    K += head_start(head, heads, k_batch, k_head)
    Tau += head * tokens
    Slope += head * tokens
    total, count = tl.zeros([1], tl.float32), tl.zeros([1], tl.float32)
    for first_row in range(0, tokens, ROWS):
        rows = first_row + tl.arange(0, ROWS)
        real = real_keys(Padding, head // heads, rows, tokens)
        sums = tl.sum(tl.abs(load_rows(K, rows, k_row, tokens, WIDTH, PADDED, True).to(tl.float32)), 1)
        sums, counted = tl.where(real, sums, 0.0), real.to(tl.float32)
        if CAUSAL:
            totals, counts = total + tl.cumsum(sums, 0), count + tl.cumsum(counted, 0)
            _store_threshold(Tau + rows, Slope + rows, rows < tokens, totals, counts, factor, INVERSE, SMALLEST, WIDTH)
        total += tl.sum(sums, 0)
        count += tl.sum(counted, 0)
    if not CAUSAL:
        for first_row in range(0, tokens, ROWS):
            rows = first_row + tl.arange(0, ROWS)
            _store_threshold(Tau + rows, Slope + rows, rows < tokens, total, count, factor, INVERSE, SMALLEST, WIDTH)


@triton.jit
def backward(
    K: tl.tensor, k_batch: tl.tensor, k_head: tl.tensor, k_row: tl.tensor,
    GradTau: tl.tensor, Slope: tl.tensor, GradK: tl.tensor, heads: tl.tensor, tokens: tl.tensor,
    CAUSAL: tl.constexpr, WIDTH: tl.constexpr, PADDED: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """A key gets its sign times the gradient of every sum that it is in. Padded keys must be zero."""
    head, rows = own_rows(tokens, ROWS)
    GradTau += head * tokens
    Slope += head * tokens
    k = load_rows(K + head_start(head, heads, k_batch, k_head), rows, k_row, tokens, WIDTH, PADDED, True).to(tl.float32)
    terms = tl.zeros([COLUMNS], tl.float32)
    for first_column in range(tl.max(rows) + 1 if CAUSAL else 0, tokens, COLUMNS):
        columns = first_column + tl.arange(0, COLUMNS)
        terms += tl.load(GradTau + columns, columns < tokens, 0.0) * tl.load(Slope + columns, columns < tokens, 0.0)
    gradient = tl.zeros([ROWS], tl.float32) + tl.sum(terms, 0)
    if CAUSAL:
        own_terms = tl.load(GradTau + rows, rows < tokens, 0.0) * tl.load(Slope + rows, rows < tokens, 0.0)
        gradient += tl.cumsum(own_terms, 0, reverse=True)
    g_k = tl.where(k > 0, gradient[:, None], tl.where(k < 0, -gradient[:, None], 0.0))
    own, inside = tile(rows, WIDTH, tokens, WIDTH, PADDED)
    tl.store(GradK + head * tokens * WIDTH + own, narrow(g_k, GradK.dtype.element_ty), inside)
