"""Triton kernels for RPC-Attention. docs/kernel.md has the mathematics, in these letters.

    A = K − L + U      W = clamp(A, ±τ) + L      X = W − 2U      L ← softmax(X Xᵀ/√D) V      U ← W − L

Only the attention product mixes rows. So an iteration is one flash-attention pass, whose epilogue
writes the next X. A tensor without stride arguments is contiguous [B·H, N, D] or [B·H, N].

`program` is None, unless the resident schedule calls a kernel for one of its tiles. Columns that no mask touches come
in tiles of COLUMNS, and the rest in tiles of EDGE: 197 tokens are 3 × 64 and 16, not 4 × 64.
"""

import triton
import triton.language as tl

from robust_attention.ops.tiles import (
    dropout_factors,
    head_start,
    load_rows,
    masked,
    narrow,
    offsets,
    own_rows,
    product,
    real_keys,
    tile,
)

LOG2_E = tl.constexpr(1.4426950408889634)
BELOW_ANY_SCORE = tl.constexpr(-1e30)


@triton.jit
def _shrink(a: tl.tensor, tau: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """clamp(a, ±τ), and the side on which it acted. A NaN passes through."""
    above, below = a > tau[:, None], a < -tau[:, None]
    clamped = tl.where(above, tau[:, None], tl.where(below, -tau[:, None], a))
    return clamped, above.to(tl.int32) - below.to(tl.int32)


@triton.jit
def start_forward(
    program: tl.tensor, K: tl.tensor, k_batch: tl.tensor, k_head: tl.tensor, k_row: tl.tensor,
    Tau: tl.tensor, X: tl.tensor, Signs: tl.tensor, Shrunk: tl.tensor,
    heads: tl.tensor, tokens: tl.tensor,
    KEEP: tl.constexpr, WIDTH: tl.constexpr, PADDED: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """The first X, for which L = U = 0."""
    head, rows = own_rows(tokens, ROWS, program)
    per_row, real = head * tokens + rows, rows < tokens
    start = head * tokens * WIDTH
    own, inside = tile(rows, WIDTH, tokens, WIDTH, PADDED)
    in_k = offsets(rows, k_row, PADDED)

    k = tl.load(K + head_start(head, heads, k_batch, k_head) + in_k, inside, 0.0).to(tl.float32)
    x, sign = _shrink(k, tl.load(Tau + per_row, real, 0.0))
    tl.store(X + start + own, narrow(x, X.dtype.element_ty), inside)
    tl.store(Shrunk + per_row, tl.sum(sign * sign, 1).to(tl.float32), real)
    if KEEP:
        tl.store(Signs + start + own, sign.to(tl.int8), inside)


@triton.jit
def _attend(
    peak: tl.tensor, total: tl.tensor, low_rank: tl.tensor, begin: tl.tensor, end: tl.tensor,
    x: tl.tensor, X: tl.tensor, V: tl.tensor, v_row: tl.tensor, Padding: tl.tensor, Seed: tl.tensor,
    head: tl.tensor, rows: tl.tensor, heads: tl.tensor, tokens: tl.tensor,
    MASKED: tl.constexpr, CAUSAL: tl.constexpr, DROPOUT: tl.constexpr, SCALE: tl.constexpr, PRECISION: tl.constexpr,
    WIDTH: tl.constexpr, PADDED: tl.constexpr, COLUMNS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Takes a stretch of columns into the running softmax."""
    for first_column in range(begin, end, COLUMNS):
        columns = first_column + tl.arange(0, COLUMNS)
        scores = product(x, tl.trans(load_rows(X, columns, WIDTH, tokens, WIDTH, PADDED, MASKED)), PRECISION)
        if MASKED:
            real_j = real_keys(Padding, head // heads, columns, tokens)
            scores = masked(scores, rows[:, None], columns[None, :], real_j[None, :], CAUSAL)
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        p = tl.exp2((scores - new_peak[:, None]) * (SCALE * LOG2_E))
        fade = tl.exp2((peak - new_peak) * (SCALE * LOG2_E))
        total = total * fade + tl.sum(p, 1)
        if DROPOUT > 0:
            p *= dropout_factors(Seed, head, rows[:, None], columns[None, :], tokens, DROPOUT)
        v_j = load_rows(V, columns, v_row, tokens, WIDTH, PADDED, MASKED)
        low_rank = low_rank * fade[:, None] + product(narrow(p, x.dtype), v_j, PRECISION)
        peak = new_peak
    return peak, total, low_rank


@triton.jit
def step_forward(
    program: tl.tensor, K: tl.tensor, k_batch: tl.tensor, k_head: tl.tensor, k_row: tl.tensor,
    V: tl.tensor, v_batch: tl.tensor, v_head: tl.tensor, v_row: tl.tensor,
    Out: tl.tensor, out_batch: tl.tensor, out_head: tl.tensor, out_row: tl.tensor,
    Tau: tl.tensor, X: tl.tensor, W: tl.tensor, L: tl.tensor, Normalisers: tl.tensor,
    NextX: tl.tensor, NextSigns: tl.tensor, Shrunk: tl.tensor,
    Padding: tl.tensor, Seed: tl.tensor, heads: tl.tensor, tokens: tl.tensor,
    FIRST: tl.constexpr, LAST: tl.constexpr, KEEP: tl.constexpr, CAUSAL: tl.constexpr, DROPOUT: tl.constexpr,
    SCALE: tl.constexpr, PRECISION: tl.constexpr,
    WIDTH: tl.constexpr, PADDED: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, EDGE: tl.constexpr,
) -> None:  # fmt: skip
    """One iteration: L from X, and then the next X, or the output."""
    dtype: tl.constexpr = X.dtype.element_ty
    head, rows = own_rows(tokens, ROWS, program)
    per_row, real = head * tokens + rows, rows < tokens
    start = head * tokens * WIDTH
    own, inside = tile(rows, WIDTH, tokens, WIDTH, PADDED)
    V += head_start(head, heads, v_batch, v_head)

    x = tl.load(X + start + own, inside, 0.0)
    # Finite, so that a row with nothing to attend to never takes −∞ from −∞.
    peak = tl.full([ROWS], BELOW_ANY_SCORE, tl.float32)
    total = tl.zeros([ROWS], tl.float32)
    low_rank = tl.zeros([ROWS, PADDED], tl.float32)
    edge, end = tokens // COLUMNS * COLUMNS, tokens
    if CAUSAL:
        edge, end = tl.min(rows), tl.minimum(tokens, tl.max(rows) + 1)
    peak, total, low_rank = _attend(
        peak, total, low_rank, 0, edge, x, X + start, V, v_row, Padding, Seed, head, rows, heads, tokens,
        Padding is not None, False, DROPOUT, SCALE, PRECISION, WIDTH, PADDED, COLUMNS,
    )  # fmt: skip
    peak, total, low_rank = _attend(
        peak, total, low_rank, edge, end, x, X + start, V, v_row, Padding, Seed, head, rows, heads, tokens,
        True, CAUSAL, DROPOUT, SCALE, PRECISION, WIDTH, PADDED, EDGE,
    )  # fmt: skip
    total = tl.where(total == 0, 1.0, total)
    low_rank = low_rank / total[:, None]

    if KEEP:
        tl.store(L + start + own, low_rank, inside)
        tl.store(Normalisers + head * 2 * tokens + rows, peak, real)
        tl.store(Normalisers + (head * 2 + 1) * tokens + rows, 1 / total, real)
    if LAST:
        in_out = offsets(rows, out_row, PADDED)
        tl.store(Out + head_start(head, heads, out_batch, out_head) + in_out, narrow(low_rank, dtype), inside)
    else:
        in_k = offsets(rows, k_row, PADDED)
        k = tl.load(K + head_start(head, heads, k_batch, k_head) + in_k, inside, 0.0).to(tl.float32)
        tau = tl.load(Tau + per_row, real, 0.0)
        if FIRST:
            w, _ = _shrink(k, tau)
        else:
            w = tl.load(W + start + own, inside, 0.0)
        shrunk = tl.load(Shrunk + per_row, real, 0.0)
        # Several threads may hold one element: none may overwrite it before all have read it.
        tl.debug_barrier()

        dual = w - low_rank
        clamped, sign = _shrink(k - low_rank + dual, tau)
        w = clamped + low_rank
        tl.store(W + start + own, w, inside)
        tl.store(NextX + start + own, narrow(w - 2 * dual, dtype), inside)
        tl.store(Shrunk + per_row, shrunk + tl.sum(sign * sign, 1).to(tl.float32), real)
        if KEEP:
            tl.store(NextSigns + start + own, sign.to(tl.int8), inside)


@triton.jit
def _hand_back(
    g_l: tl.tensor, GradL: tl.tensor, L: tl.tensor, Delta: tl.tensor, inside: tl.tensor, real: tl.tensor
) -> None:
    """Store gL and δ = gL·L. δ is taken from gL as rounded, or it would not cancel against gL·V."""
    g_l = narrow(g_l, GradL.dtype.element_ty)
    tl.store(GradL, g_l, inside)
    tl.store(Delta, tl.sum(g_l.to(tl.float32) * tl.load(L, inside, 0.0), 1), real)


@triton.jit
def start_backward(
    program: tl.tensor, GradOut: tl.tensor, out_batch: tl.tensor, out_head: tl.tensor, out_row: tl.tensor,
    L: tl.tensor, GradL: tl.tensor, Delta: tl.tensor,
    heads: tl.tensor, tokens: tl.tensor,
    WIDTH: tl.constexpr, PADDED: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """gL and δ of the last iteration."""
    head, rows = own_rows(tokens, ROWS, program)
    start = head * tokens * WIDTH
    own, inside = tile(rows, WIDTH, tokens, WIDTH, PADDED)
    in_out = offsets(rows, out_row, PADDED)
    g_l = tl.load(GradOut + head_start(head, heads, out_batch, out_head) + in_out, inside, 0.0).to(tl.float32)
    _hand_back(g_l, GradL + start + own, L + start + own, Delta + head * tokens + rows, inside, rows < tokens)


@triton.jit
def _stretch(
    STRETCH: tl.constexpr, first_row: tl.tensor, tokens: tl.tensor,
    CAUSAL: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Whole tiles (0) and the rest (1); if causal, the columns before some rows (0), beside (1) or after them (2)."""
    edge, beyond, end = tokens // COLUMNS * COLUMNS + 0 * first_row, tokens + 0 * first_row, tokens + 0 * first_row
    if CAUSAL:
        edge, beyond = first_row, tl.minimum(first_row + ROWS, tokens)
    begin = beyond
    if STRETCH == 0:
        begin, end = 0 * first_row, edge
    if STRETCH == 1:
        begin, end = edge, beyond
    return begin, end


@triton.jit
def _collect(
    g_x: tl.tensor, g_v: tl.tensor, g_diagonal: tl.tensor, begin: tl.tensor, end: tl.tensor,
    x_i: tl.tensor, v_i: tl.tensor, g_l_i: tl.tensor,
    X: tl.tensor, V: tl.tensor, v_row: tl.tensor, GradL: tl.tensor, Delta: tl.tensor, Peaks: tl.tensor,
    Padding: tl.tensor, Seed: tl.tensor, head: tl.tensor, rows: tl.tensor, heads: tl.tensor, tokens: tl.tensor,
    AS_QUERIES: tl.constexpr, AS_KEYS: tl.constexpr, MASKED: tl.constexpr, CAUSAL: tl.constexpr, DROPOUT: tl.constexpr,
    SCALE: tl.constexpr, PRECISION: tl.constexpr,
    WIDTH: tl.constexpr, PADDED: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Adds what flows into some rows from a stretch of columns. The pointers are to their head."""
    Reciprocals, real = Peaks + tokens, rows < tokens
    real_i = real_keys(Padding, head // heads, rows, tokens)
    peak_i = tl.load(Peaks + rows, real, 0.0)
    reciprocal_i = tl.load(Reciprocals + rows, real, 0.0)
    delta_i = tl.load(Delta + rows, real, 0.0)
    for first_column in range(begin, end, COLUMNS):
        columns = first_column + tl.arange(0, COLUMNS)
        i, j, exists = rows[:, None], columns[None, :], columns < tokens
        x_j = load_rows(X, columns, WIDTH, tokens, WIDTH, PADDED, MASKED)
        scores = product(x_i, tl.trans(x_j), PRECISION)
        g_scores = tl.zeros([ROWS, COLUMNS], tl.float32)

        if AS_QUERIES:
            seen = scores
            if MASKED:
                seen = masked(scores, i, j, real_keys(Padding, head // heads, columns, tokens)[None, :], CAUSAL)
            p_ij = tl.exp2((seen - peak_i[:, None]) * (SCALE * LOG2_E)) * reciprocal_i[:, None]
            d_p = product(g_l_i, tl.trans(load_rows(V, columns, v_row, tokens, WIDTH, PADDED, MASKED)), PRECISION)
            if DROPOUT > 0:
                d_p *= dropout_factors(Seed, head, i, j, tokens, DROPOUT)
            g_scores += p_ij * (d_p - delta_i[:, None])
            if x_i.dtype == tl.float32:
                # Where a row attends only to itself, dP − δ on the diagonal is all rounding error. A row
                # of this gradient sums to zero, so the diagonal is minus the rest. 16 bits hide the error.
                g_diagonal -= tl.sum(tl.where(i == j, 0.0, g_scores), 1)

        if AS_KEYS:
            g_l_j = load_rows(GradL, columns, WIDTH, tokens, WIDTH, PADDED, MASKED)
            peak_j = tl.load(Peaks + columns, exists, 0.0)
            reciprocal_j = tl.load(Reciprocals + columns, exists, 0.0)
            delta_j = tl.load(Delta + columns, exists, 0.0)
            seen = scores
            if MASKED:
                seen = masked(scores, j, i, real_i[:, None], CAUSAL)
            p_ji = tl.exp2((seen - peak_j[None, :]) * (SCALE * LOG2_E)) * reciprocal_j[None, :]
            applied = p_ji
            if DROPOUT > 0:
                applied *= dropout_factors(Seed, head, j, i, tokens, DROPOUT)
            g_scores += applied * product(v_i, tl.trans(g_l_j), PRECISION) - p_ji * delta_j[None, :]
            g_v += product(narrow(applied, x_i.dtype), g_l_j, PRECISION)

        if x_i.dtype == tl.float32:
            g_scores = tl.where(i == j, 0.0, g_scores)
        g_x += product(narrow(g_scores, x_i.dtype), x_j, PRECISION)
    return g_x, g_v, g_diagonal


@triton.jit
def step_backward(
    program: tl.tensor, V: tl.tensor, v_batch: tl.tensor, v_head: tl.tensor, v_row: tl.tensor,
    X: tl.tensor, Normalisers: tl.tensor, Signs: tl.tensor, GradL: tl.tensor, Delta: tl.tensor,
    EarlierL: tl.tensor, EarlierGradL: tl.tensor, EarlierDelta: tl.tensor,
    GradW: tl.tensor, SumK: tl.tensor, SumV: tl.tensor,
    GradK: tl.tensor, GradV: tl.tensor, GradTau: tl.tensor,
    Padding: tl.tensor, Seed: tl.tensor, heads: tl.tensor, tokens: tl.tensor,
    FIRST: tl.constexpr, LAST: tl.constexpr, CAUSAL: tl.constexpr, DROPOUT: tl.constexpr,
    SCALE: tl.constexpr, PRECISION: tl.constexpr,
    WIDTH: tl.constexpr, PADDED: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, EDGE: tl.constexpr,
) -> None:  # fmt: skip
    """One iteration's gradients. FIRST and LAST count as in the forward pass, so LAST runs first.

    The scores are symmetric, so one tile of them gives P_ij and P_ji. A program thus finds all that
    flows into its own rows, without atomics, and the same bits on every run. Under a causal mask the
    columns come in three stretches: before these rows only P_ij exists, and after them only P_ji.
    """
    dtype: tl.constexpr = X.dtype.element_ty
    head, rows = own_rows(tokens, ROWS, program)
    per_row, real = head * tokens + rows, rows < tokens
    start = head * tokens * WIDTH
    own, inside = tile(rows, WIDTH, tokens, WIDTH, PADDED)
    own_v = offsets(rows, v_row, PADDED)
    V += head_start(head, heads, v_batch, v_head)

    x_i = tl.load(X + start + own, inside, 0.0)
    v_i = tl.load(V + own_v, inside, 0.0)
    g_l_i = tl.load(GradL + start + own, inside, 0.0)
    g_x = tl.zeros([ROWS, PADDED], tl.float32)
    g_v = tl.zeros([ROWS, PADDED], tl.float32)
    g_diagonal = tl.zeros([ROWS], tl.float32)
    for stretch in tl.static_range(3 if CAUSAL else 2):
        begin, end = _stretch(stretch, tl.min(rows), tokens, CAUSAL, ROWS, COLUMNS)
        g_x, g_v, g_diagonal = _collect(
            g_x, g_v, g_diagonal, begin, end, x_i, v_i, g_l_i,
            X + start, V, v_row, GradL + start, Delta + head * tokens, Normalisers + head * 2 * tokens,
            Padding, Seed, head, rows, heads, tokens,
            stretch < 2, stretch > 0 or not CAUSAL, stretch > 0 or Padding is not None, CAUSAL, DROPOUT,
            SCALE, PRECISION, WIDTH, PADDED, ROWS, EDGE if stretch > 0 else COLUMNS,
        )  # fmt: skip
    if dtype == tl.float32:
        g_x += 2 * g_diagonal[:, None] * x_i
    g_x *= SCALE

    g = g_x
    if not LAST:
        g += tl.load(GradW + start + own, inside, 0.0).to(tl.float32)
    sign = tl.load(Signs + start + own, inside, 0).to(tl.float32)
    g_a = tl.where(sign == 0, g, 0.0)
    g_tau = tl.sum(g * sign, 1)
    g_k = g_a
    if not LAST:
        g_tau += tl.load(GradTau + per_row, real, 0.0)
        g_k += tl.load(SumK + start + own, inside, 0.0).to(tl.float32)
        g_v += tl.load(SumV + start + own, inside, 0.0).to(tl.float32)
        tl.debug_barrier()  # As in the forward pass.

    tl.store(GradTau + per_row, g_tau, real)
    if FIRST:
        tl.store(GradK + start + own, narrow(g_k, dtype), inside)
        tl.store(GradV + start + own, narrow(g_v, dtype), inside)
    else:
        g_w = g_a - 2 * g_x
        tl.store(SumK + start + own, narrow(g_k, SumK.dtype.element_ty), inside)
        tl.store(SumV + start + own, narrow(g_v, SumV.dtype.element_ty), inside)
        tl.store(GradW + start + own, narrow(g_w, GradW.dtype.element_ty), inside)
        g_l = g - g_a - g_w
        _hand_back(g_l, EarlierGradL + start + own, EarlierL + start + own, EarlierDelta + per_row, inside, real)
