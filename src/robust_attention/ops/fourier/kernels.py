"""Triton kernels for Fourier attention: flash attention, with scores of 4 Σ_d log₂|sinc(q_d − k_d)|.

Q and K are float32 [B·H, D, N] and hold r. The other tensors are contiguous [B·H, N, D] or [B·H, N].
"""

import triton
import triton.language as tl

from robust_attention.ops.kernels.tiles import dropout_factors, masked, narrow, own_rows, product, real_keys, tile

# So many sincs share one logarithm. At their floor, their product still fits float32.
FEATURES_AT_ONCE = tl.constexpr(4)
SMALLEST_SINC = tl.constexpr(2.0**-23)
SERIES_BELOW = tl.constexpr(0.25)
BELOW_ANY_SCORE = tl.constexpr(-1e30)


@triton.jit
def _within_half_turn(z: tl.tensor) -> tl.tensor:
    """z less a multiple of π, which changes neither |sin z| nor cot z. π comes in three parts, to keep the digits."""
    turns = tl.floor(z * 0.3183098861837907 + 0.5)
    rest = z - turns * 3.140625 - turns * 9.67502593994140625e-4 - turns * 1.509957990978376432e-7
    return tl.where(tl.abs(rest) > 2, 2.0, rest)  # Only for a z so large that it has no digits left.


@triton.jit
def _sine(t: tl.tensor) -> tl.tensor:
    """Taylor's series, exact to rounding within ±π/2. `tl.sin` brings a slow path for huge arguments with it."""
    s = t * t
    tail = 1 / 362880 + s * (-1 / 39916800 + s * (1 / 6227020800))
    return t + t * s * (-1 / 6 + s * (1 / 120 + s * (-1 / 5040 + s * tail)))


@triton.jit
def _cosine(t: tl.tensor) -> tl.tensor:
    s = t * t
    tail = 1 / 40320 + s * (-1 / 3628800 + s * (1 / 479001600))
    return 1 + s * (-1 / 2 + s * (1 / 24 + s * (-1 / 720 + s * tail)))


@triton.jit
def _differences(
    Own: tl.tensor, Other: tl.tensor, rows: tl.tensor, columns: tl.tensor, feature: tl.tensor, tokens: tl.tensor
) -> tl.tensor:
    own = tl.load(Own + feature * tokens + rows, rows < tokens, 0.0)
    return own[:, None] - tl.load(Other + feature * tokens + columns, columns < tokens, 0.0)[None, :]


@triton.jit
def _scores(
    Own: tl.tensor, Other: tl.tensor, rows: tl.tensor, columns: tl.tensor, tokens: tl.tensor,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The same whether the rows are queries or keys, for the sinc is even."""
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    for first in range(0, WIDTH, FEATURES_AT_ONCE):
        sincs = tl.full([ROWS, COLUMNS], 1.0, tl.float32)
        for step in tl.static_range(FEATURES_AT_ONCE):
            z = tl.maximum(
                tl.abs(_differences(Own, Other, rows, columns, first + step, tokens)), 1e-30, tl.PropagateNan.ALL
            )
            sincs *= tl.maximum(tl.abs(_sine(_within_half_turn(z))) / z, SMALLEST_SINC, tl.PropagateNan.ALL)
        total += tl.log2(sincs)
    return 4 * total


@triton.jit
def _slope(z: tl.tensor) -> tl.tensor:
    """The derivative of log|sinc z|, as in the reference."""
    small, square = tl.abs(z) < SERIES_BELOW, z * z
    safe = tl.where(small, 1.0, z)
    angle = _within_half_turn(safe)
    sine = _sine(angle)
    direct = tl.where(tl.abs(sine) < tl.abs(safe) * SMALLEST_SINC, 0.0, _cosine(angle) / sine - 1 / safe)
    return tl.where(small, -z * (1 / 3 + square * (1 / 45 + square * (2 / 945))), direct)


@triton.jit
def _head_of_features(head: tl.tensor, tokens: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return head * tokens * ((WIDTH + FEATURES_AT_ONCE - 1) // FEATURES_AT_ONCE * FEATURES_AT_ONCE)


@triton.jit
def forward(
    Q: tl.tensor, K: tl.tensor, V: tl.tensor, Out: tl.tensor, Normalisers: tl.tensor,
    Padding: tl.tensor, Seed: tl.tensor, heads: tl.tensor, tokens: tl.tensor,
    LOG_EPS: tl.constexpr, CAUSAL: tl.constexpr, DROPOUT: tl.constexpr, PRECISION: tl.constexpr,
    WIDTH: tl.constexpr, PADDED: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    head, rows = own_rows(tokens, ROWS)
    start, features = head * tokens * WIDTH, _head_of_features(head, tokens, WIDTH)
    # eps is the weight of one more key, whose value is 0.
    peak = tl.full([ROWS], BELOW_ANY_SCORE if LOG_EPS is None else LOG_EPS, tl.float32)
    total = tl.full([ROWS], 0.0 if LOG_EPS is None else 1.0, tl.float32)
    out = tl.zeros([ROWS, PADDED], tl.float32)
    end = tokens
    if CAUSAL:
        end = tl.minimum(tokens, tl.max(rows) + 1)
    for first_column in range(0, end, COLUMNS):
        columns = first_column + tl.arange(0, COLUMNS)
        scores = _scores(Q + features, K + features, rows, columns, tokens, WIDTH, ROWS, COLUMNS)
        real = real_keys(Padding, head // heads, columns, tokens)
        scores = masked(scores, rows[:, None], columns[None, :], real[None, :], CAUSAL)
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        p, fade = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
        total = total * fade + tl.sum(p, 1)
        if DROPOUT > 0:
            p *= dropout_factors(Seed, head, rows[:, None], columns[None, :], tokens, DROPOUT)
        other, present = tile(columns, WIDTH, tokens, WIDTH, PADDED)
        values = tl.load(V + start + other, present, 0.0)
        out = out * fade[:, None] + product(narrow(p, V.dtype.element_ty), values, PRECISION)
        peak = new_peak
    total = tl.where(total == 0, 1.0, total)
    own, inside = tile(rows, WIDTH, tokens, WIDTH, PADDED)
    tl.store(Out + start + own, out / total[:, None], inside)
    tl.store(Normalisers + head * 2 * tokens + rows, peak, rows < tokens)
    tl.store(Normalisers + (head * 2 + 1) * tokens + rows, 1 / total, rows < tokens)


@triton.jit
def backward(
    Q: tl.tensor, K: tl.tensor, V: tl.tensor, GradOut: tl.tensor, Normalisers: tl.tensor, Delta: tl.tensor,
    GradOwn: tl.tensor, GradV: tl.tensor, Padding: tl.tensor, Seed: tl.tensor, heads: tl.tensor, tokens: tl.tensor,
    OWNS_KEYS: tl.constexpr, CAUSAL: tl.constexpr, DROPOUT: tl.constexpr, PRECISION: tl.constexpr,
    WIDTH: tl.constexpr, PADDED: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """The gradient of a tile of queries, or those of a tile of keys and values. The slope is odd, so one sum serves."""
    dtype: tl.constexpr = V.dtype.element_ty
    head, rows = own_rows(tokens, ROWS)
    start, features = head * tokens * WIDTH, _head_of_features(head, tokens, WIDTH)
    if OWNS_KEYS:
        Own, Other, OwnFactor, OtherFactor = K + features, Q + features, V + start, GradOut + start
    else:
        Own, Other, OwnFactor, OtherFactor = Q + features, K + features, GradOut + start, V + start
    own, inside = tile(rows, WIDTH, tokens, WIDTH, PADDED)
    own_factor = tl.load(OwnFactor + own, inside, 0.0)
    grad_own, grad_v = tl.zeros([ROWS, PADDED], tl.float32), tl.zeros([ROWS, PADDED], tl.float32)
    begin, end = 0, tokens
    if CAUSAL and OWNS_KEYS:
        begin = tl.min(rows)
    if CAUSAL and not OWNS_KEYS:
        end = tl.minimum(tokens, tl.max(rows) + 1)

    for first_column in range(begin, end, COLUMNS):
        columns = first_column + tl.arange(0, COLUMNS)
        if OWNS_KEYS:
            queries, keys = columns[None, :], rows[:, None]
        else:
            queries, keys = rows[:, None], columns[None, :]
        real = real_keys(Padding, head // heads, keys, tokens) & (queries < tokens)
        scores = masked(_scores(Own, Other, rows, columns, tokens, WIDTH, ROWS, COLUMNS), queries, keys, real, CAUSAL)
        p = tl.exp2(scores - tl.load(Normalisers + head * 2 * tokens + queries, queries < tokens, 0.0))
        p *= tl.load(Normalisers + (head * 2 + 1) * tokens + queries, queries < tokens, 0.0)

        other, present = tile(columns, WIDTH, tokens, WIDTH, PADDED)
        other_factor = tl.load(OtherFactor + other, present, 0.0)
        grad_p, kept = product(own_factor, tl.trans(other_factor), PRECISION), p
        if DROPOUT > 0:
            factors = dropout_factors(Seed, head, queries, keys, tokens, DROPOUT)
            grad_p, kept = grad_p * factors, p * factors
        if OWNS_KEYS:
            grad_v += product(narrow(kept, dtype), other_factor, PRECISION)
        grad_scores = 4 * p * (grad_p - tl.load(Delta + head * tokens + queries, queries < tokens, 0.0))
        for feature in range(WIDTH):
            sums = tl.sum(grad_scores * _slope(_differences(Own, Other, rows, columns, feature, tokens)), 1)
            grad_own += tl.where(tl.arange(0, PADDED)[None, :] == feature, sums[:, None], 0.0)

    tl.store(GradOwn + start + own, grad_own, inside)
    if OWNS_KEYS:
        tl.store(GradV + start + own, narrow(grad_v, dtype), inside)
