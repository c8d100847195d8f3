"""Triton kernels for RPC-Attention. docs/kernel.md has the mathematics, in these letters.

    A = K − L + U      W = clamp(A, ±τ) + L      X = W − 2U      L ← softmax(X Xᵀ/√D) V      U ← W − L

Only the attention product mixes rows. So an iteration is one flash-attention pass, whose epilogue
writes the next X. A tensor without stride arguments is contiguous [B·H, N, D] or [B·H, N].

`program` is None, unless the resident schedule calls a kernel for one of its tiles. `done` and `left` count the
launches of a pass before and after this one. Columns that no mask touches come in tiles of COLUMNS, and the rest in
tiles of EDGE: 197 tokens are 3 × 64 and 16, not 4 × 64.
"""

import triton
import triton.language as tl

from robust_attention.ops.kernels.tiles import (
    as_epilogue_tile,
    dropout_factors,
    epilogue_tile,
    head_start,
    load_rows,
    masked,
    narrow,
    own_tile,
    product,
    real_keys,
    row_sums,
)

LOG2_E = tl.constexpr(1.4426950408889634)
BELOW_ANY_SCORE = tl.constexpr(-1e30)


@triton.jit
def _shrink(a: tl.tensor, tau: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """clamp(a, ±τ), and the side on which it acted. A NaN passes through."""
    above, below = a > tau, a < -tau
    return tl.where(above, tau, tl.where(below, -tau, a)), tl.where(above, 1, tl.where(below, -1, 0))


@triton.jit
def start_forward(
    program: tl.tensor, K: tl.tensor, k_batch: tl.tensor, k_head: tl.tensor, k_row: tl.tensor,
    Tau: tl.tensor, X: tl.tensor, Signs: tl.tensor, Shrunk: tl.tensor,
    heads: tl.tensor, tokens: tl.tensor,
    KEEP: tl.constexpr, WIDTH: tl.constexpr, PADDED: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """The first X, for which L = U = 0."""
    head, first_row = own_tile(tokens, ROWS, program)
    rows, features, inside = epilogue_tile(first_row, tokens, ROWS, WIDTH, PADDED)
    start, own = head * tokens * WIDTH, rows * WIDTH + features
    per_row, real = head * tokens + rows, rows < tokens
    K += head_start(head, heads, k_batch, k_head)

    k = tl.load(K + (rows * k_row + features), inside, 0.0).to(tl.float32)
    x, sign = _shrink(k, tl.load(Tau + per_row, real, 0.0))
    tl.store(X + start + own, narrow(x, X.dtype.element_ty), inside)
    tl.store(Shrunk + per_row, row_sums(sign & 1).to(tl.float32), real)
    if KEEP:
        tl.store(Signs + start + own, sign.to(tl.int8), inside)


@triton.jit
def _attend(
    peak: tl.tensor, total: tl.tensor, low_rank: tl.tensor, columns: tl.tensor,
    x: tl.tensor, X: tl.tensor, V: tl.tensor, v_row: tl.tensor, Padding: tl.tensor, Seed: tl.tensor,
    head: tl.tensor, rows: tl.tensor, heads: tl.tensor, tokens: tl.tensor,
    MASKED: tl.constexpr, CAUSAL: tl.constexpr, DROPOUT: tl.constexpr, SCALE: tl.constexpr, PRECISION: tl.constexpr,
    WIDTH: tl.constexpr, PADDED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Takes a tile of columns into the running softmax."""
    x_j = load_rows(X, columns, WIDTH, tokens, WIDTH, PADDED, MASKED)
    v_j = load_rows(V, columns, v_row, tokens, WIDTH, PADDED, MASKED)
    scores = product(x, tl.trans(x_j), PRECISION)
    if MASKED:
        real_j = real_keys(Padding, head // heads, columns, tokens)
        scores = masked(scores, rows[:, None], columns[None, :], real_j[None, :], CAUSAL)
    new_peak = tl.maximum(peak, tl.max(scores, 1))
    p = tl.exp2((scores - new_peak[:, None]) * (SCALE * LOG2_E))
    fade = tl.exp2((peak - new_peak) * (SCALE * LOG2_E))
    total = total * fade + tl.sum(p, 1)
    if DROPOUT > 0:
        p *= dropout_factors(Seed, head, rows[:, None], columns[None, :], tokens, DROPOUT)
    return new_peak, total, product(narrow(p, x.dtype), v_j, PRECISION, low_rank * fade[:, None])


# Triton would otherwise build a kernel again for each iteration.
@triton.jit(do_not_specialize=["done", "left"], do_not_specialize_on_alignment=["Normalisers"])
def step_forward(
    program: tl.tensor, K: tl.tensor, k_batch: tl.tensor, k_head: tl.tensor, k_row: tl.tensor,
    V: tl.tensor, v_batch: tl.tensor, v_head: tl.tensor, v_row: tl.tensor,
    Out: tl.tensor, out_batch: tl.tensor, out_head: tl.tensor, out_row: tl.tensor,
    Tau: tl.tensor, X: tl.tensor, W: tl.tensor, Change: tl.tensor, Normalisers: tl.tensor,
    NextX: tl.tensor, NextSigns: tl.tensor, Shrunk: tl.tensor, Padding: tl.tensor, Seed: tl.tensor,
    done: tl.tensor, left: tl.tensor, heads: tl.tensor, tokens: tl.tensor,
    KEEP: tl.constexpr, CAUSAL: tl.constexpr, DROPOUT: tl.constexpr, SCALE: tl.constexpr, PRECISION: tl.constexpr,
    WIDTH: tl.constexpr, PADDED: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, EDGE: tl.constexpr,
) -> None:  # fmt: skip
    """One iteration: L from X, and then the next X, or the output. `Change` gets L − V."""
    dtype: tl.constexpr = X.dtype.element_ty
    head, first_row = own_tile(tokens, ROWS, program)
    rows, start = first_row + tl.arange(0, ROWS), head * tokens * WIDTH
    K += head_start(head, heads, k_batch, k_head)
    V += head_start(head, heads, v_batch, v_head)
    X += start

    x = load_rows(X, rows, WIDTH, tokens, WIDTH, PADDED, True)
    # Finite, so that a row with nothing to attend to never takes −∞ from −∞.
    peak = tl.full([ROWS], BELOW_ANY_SCORE, tl.float32)
    total = tl.zeros([ROWS], tl.float32)
    low_rank = tl.zeros([ROWS, PADDED], tl.float32)
    edge = first_row if CAUSAL else tokens // COLUMNS * COLUMNS
    for piece in tl.static_range(ROWS // COLUMNS if CAUSAL else EDGE > 0):
        peak, total, low_rank = _attend(
            peak, total, low_rank, edge + piece * EDGE + tl.arange(0, EDGE), x, X, V, v_row, Padding, Seed,
            head, rows, heads, tokens, True, CAUSAL, DROPOUT, SCALE, PRECISION, WIDTH, PADDED,
        )  # fmt: skip
    for first_column in range(0, edge, COLUMNS):
        peak, total, low_rank = _attend(
            peak, total, low_rank, first_column + tl.arange(0, COLUMNS), x, X, V, v_row, Padding, Seed,
            head, rows, heads, tokens, Padding is not None, False, DROPOUT, SCALE, PRECISION, WIDTH, PADDED,
        )  # fmt: skip
    total = tl.where(total == 0, 1.0, total)
    # The reciprocal saves time, and costs a rounding that only float32 would show.
    low_rank = low_rank / total[:, None] if dtype == tl.float32 else low_rank * (1 / total)[:, None]
    if KEEP:
        log_total = tl.log2(total)
        if dtype == tl.float32:  # One log-sum-exp would lose float32's digits at large scores.
            tl.store(Normalisers + (head * 2 + 1) * tokens + rows, peak, rows < tokens)
        else:
            log_total += peak * (SCALE * LOG2_E)
        tl.store(Normalisers + head * 2 * tokens + rows, log_total, rows < tokens)

    rows, features, inside = epilogue_tile(first_row, tokens, ROWS, WIDTH, PADDED)
    own, per_row, real = rows * WIDTH + features, head * tokens + rows, rows < tokens
    if KEEP:
        v = tl.load(V + (rows * v_row + features), inside, 0.0)
    k = tl.load(K + (rows * k_row + features), inside & (left > 0), 0.0)
    w = tl.load(W + start + own, inside & ((left > 0) & (done > 0)), 0.0)
    tau = tl.load(Tau + per_row, real, 0.0)
    shrunk = tl.load(Shrunk + per_row, real, 0.0)
    low_rank = as_epilogue_tile(low_rank)
    if KEEP:
        tl.store(Change + start + own, narrow(low_rank - v.to(tl.float32), dtype), inside)
    if left == 0:
        Out += head_start(head, heads, out_batch, out_head)
        tl.store(Out + (rows * out_row + features), narrow(low_rank, dtype), inside)
    else:
        if done == 0:
            w, _ = _shrink(k.to(tl.float32), tau)
        # Several threads may hold one element: none may overwrite it before all have read it.
        tl.debug_barrier()

        dual = w - low_rank
        clamped, sign = _shrink(k.to(tl.float32) - low_rank + dual, tau)
        w = clamped + low_rank
        tl.store(NextX + start + own, narrow(w - 2 * dual, dtype), inside)
        if KEEP:
            tl.store(NextSigns + start + own, sign.to(tl.int8), inside)
        tl.store(Shrunk + per_row, shrunk + row_sums(sign & 1).to(tl.float32), real)
        if left > 1:  # The last iteration reads no W.
            tl.store(W + start + own, w, inside)


@triton.jit
def _hand_back(
    g_l: tl.tensor, GradL: tl.tensor, V: tl.tensor, Change: tl.tensor, Delta: tl.tensor,
    inside: tl.tensor, real: tl.tensor,
) -> None:  # fmt: skip
    """Store gL and δ = gL·L. δ is taken from gL as rounded, or it would not cancel against gL·V."""
    low_rank = tl.load(V, inside, 0.0).to(tl.float32) + tl.load(Change, inside, 0.0).to(tl.float32)
    g_l = narrow(g_l, GradL.dtype.element_ty)
    tl.store(GradL, g_l, inside)
    tl.store(Delta, row_sums(g_l.to(tl.float32) * low_rank), real)


@triton.jit
def start_backward(
    program: tl.tensor, GradOut: tl.tensor, out_batch: tl.tensor, out_head: tl.tensor, out_row: tl.tensor,
    V: tl.tensor, v_batch: tl.tensor, v_head: tl.tensor, v_row: tl.tensor,
    Change: tl.tensor, GradL: tl.tensor, Delta: tl.tensor, heads: tl.tensor, tokens: tl.tensor,
    WIDTH: tl.constexpr, PADDED: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """gL and δ of the last iteration."""
    head, first_row = own_tile(tokens, ROWS, program)
    rows, features, inside = epilogue_tile(first_row, tokens, ROWS, WIDTH, PADDED)
    start, own = head * tokens * WIDTH, rows * WIDTH + features
    GradOut += head_start(head, heads, out_batch, out_head)
    V += head_start(head, heads, v_batch, v_head)

    g_l = tl.load(GradOut + (rows * out_row + features), inside, 0.0).to(tl.float32)
    _hand_back(
        g_l, GradL + start + own, V + (rows * v_row + features), Change + start + own, Delta + head * tokens + rows,
        inside, rows < tokens,
    )  # fmt: skip


@triton.jit
def _load_softmax_rows(
    Normalisers: tl.tensor, Delta: tl.tensor, rows: tl.tensor, tokens: tl.tensor,
    MASKED: tl.constexpr, WIDE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Each row's largest score, log₂ Σexp and δ. Unless WIDE, the first is within the second."""
    real = rows < tokens if MASKED else tl.full(rows.shape, 1, tl.int1)
    log_total = tl.load(Normalisers + rows, real, 0.0)
    peak = tl.load(Normalisers + tokens + rows, real, 0.0) if WIDE else tl.zeros_like(log_total)
    return peak, log_total, tl.load(Delta + rows, real, 0.0)


@triton.jit
def _collect(
    g_x: tl.tensor, g_v: tl.tensor, g_diagonal: tl.tensor, columns: tl.tensor,
    x_i: tl.tensor, v_i: tl.tensor, g_l_i: tl.tensor, peak_i: tl.tensor, log_total_i: tl.tensor, delta_i: tl.tensor,
    X: tl.tensor, V: tl.tensor, v_row: tl.tensor, GradL: tl.tensor, Delta: tl.tensor, Normalisers: tl.tensor,
    Padding: tl.tensor, Seed: tl.tensor, head: tl.tensor, rows: tl.tensor, heads: tl.tensor, tokens: tl.tensor,
    AS_QUERIES: tl.constexpr, AS_KEYS: tl.constexpr, MASKED: tl.constexpr, CAUSAL: tl.constexpr, DROPOUT: tl.constexpr,
    SCALE: tl.constexpr, PRECISION: tl.constexpr, WIDTH: tl.constexpr, PADDED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Adds what flows into some rows from a tile of columns. The pointers are to their head."""
    WIDE: tl.constexpr = x_i.dtype == tl.float32
    i, j = rows[:, None], columns[None, :]
    x_j = load_rows(X, columns, WIDTH, tokens, WIDTH, PADDED, MASKED)
    if AS_QUERIES:
        v_j = load_rows(V, columns, v_row, tokens, WIDTH, PADDED, MASKED)
    if AS_KEYS:
        g_l_j = load_rows(GradL, columns, WIDTH, tokens, WIDTH, PADDED, MASKED)
        peak_j, log_total_j, delta_j = _load_softmax_rows(Normalisers, Delta, columns, tokens, MASKED, WIDE)
    scores = product(x_i, tl.trans(x_j), PRECISION)

    if AS_QUERIES:
        d_p = product(g_l_i, tl.trans(v_j), PRECISION)
        seen = scores
        if MASKED:
            seen = masked(scores, i, j, real_keys(Padding, head // heads, columns, tokens)[None, :], CAUSAL)
        if WIDE:
            seen = seen - peak_i[:, None]
        p_ij = tl.exp2(seen * (SCALE * LOG2_E) - log_total_i[:, None])
        if DROPOUT > 0:
            d_p *= dropout_factors(Seed, head, i, j, tokens, DROPOUT)
        g_scores = p_ij * (d_p - delta_i[:, None])
        if WIDE:
            # Where a row attends only to itself, dP − δ on the diagonal is all rounding error. A row
            # of this gradient sums to zero, so the diagonal is minus the rest. 16 bits hide the error.
            g_diagonal -= tl.sum(tl.where(i == j, 0.0, g_scores), 1)

    if AS_KEYS:
        d_p = product(v_i, tl.trans(g_l_j), PRECISION)
        seen = scores
        if CAUSAL or Padding is not None:  # A column beyond the last token has no gL and no δ, so it adds nothing.
            seen = masked(scores, j, i, real_keys(Padding, head // heads, rows, tokens)[:, None], CAUSAL)
        if WIDE:
            seen = seen - peak_j[None, :]
        p_ji = tl.exp2(seen * (SCALE * LOG2_E) - log_total_j[None, :])
        applied = p_ji
        if DROPOUT > 0:
            factors = dropout_factors(Seed, head, j, i, tokens, DROPOUT)
            applied, d_p = p_ji * factors, d_p * factors
        as_keys = p_ji * (d_p - delta_j[None, :])
        g_scores = g_scores + as_keys if AS_QUERIES else as_keys
        g_v = product(narrow(applied, x_i.dtype), g_l_j, PRECISION, g_v)

    if WIDE:
        g_scores = tl.where(i == j, 0.0, g_scores)
    return product(narrow(g_scores, x_i.dtype), x_j, PRECISION, g_x), g_v, g_diagonal


@triton.jit(do_not_specialize=["done", "left"], do_not_specialize_on_alignment=["Normalisers", "Delta", "EarlierDelta"])
def step_backward(
    program: tl.tensor, V: tl.tensor, v_batch: tl.tensor, v_head: tl.tensor, v_row: tl.tensor,
    X: tl.tensor, Normalisers: tl.tensor, Signs: tl.tensor, GradL: tl.tensor, Delta: tl.tensor,
    EarlierChange: tl.tensor, EarlierGradL: tl.tensor, EarlierDelta: tl.tensor,
    GradW: tl.tensor, GradK: tl.tensor, GradV: tl.tensor, GradTau: tl.tensor, Padding: tl.tensor, Seed: tl.tensor,
    done: tl.tensor, left: tl.tensor, heads: tl.tensor, tokens: tl.tensor,
    CAUSAL: tl.constexpr, DROPOUT: tl.constexpr, SCALE: tl.constexpr, PRECISION: tl.constexpr,
    WIDTH: tl.constexpr, PADDED: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, EDGE: tl.constexpr,
) -> None:  # fmt: skip
    """Adds one iteration's gradients to those of the later ones.

    The scores are symmetric, so one tile of them gives P_ij and P_ji. A program thus finds all that
    flows into its own rows, without atomics, and bitwise the same on every run. Under a causal mask the
    columns come in three stretches: before these rows only P_ij exists, and after them only P_ji.
    """
    dtype: tl.constexpr = X.dtype.element_ty
    head, first_row = own_tile(tokens, ROWS, program)
    rows, start = first_row + tl.arange(0, ROWS), head * tokens * WIDTH
    V += head_start(head, heads, v_batch, v_head)
    X += start
    GradL += start
    Delta += head * tokens
    Normalisers += head * 2 * tokens

    x_i = load_rows(X, rows, WIDTH, tokens, WIDTH, PADDED, True)
    v_i = load_rows(V, rows, v_row, tokens, WIDTH, PADDED, True)
    g_l_i = load_rows(GradL, rows, WIDTH, tokens, WIDTH, PADDED, True)
    peak_i, log_total_i, delta_i = _load_softmax_rows(Normalisers, Delta, rows, tokens, True, dtype == tl.float32)
    g_x = tl.zeros([ROWS, PADDED], tl.float32)
    g_v = tl.zeros([ROWS, PADDED], tl.float32)
    g_diagonal = tl.zeros([ROWS], tl.float32)
    edge = first_row if CAUSAL else tokens // COLUMNS * COLUMNS
    for piece in tl.static_range(ROWS // COLUMNS if CAUSAL else EDGE > 0):
        g_x, g_v, g_diagonal = _collect(
            g_x, g_v, g_diagonal, edge + piece * EDGE + tl.arange(0, EDGE),
            x_i, v_i, g_l_i, peak_i, log_total_i, delta_i, X, V, v_row, GradL, Delta, Normalisers, Padding, Seed,
            head, rows, heads, tokens, True, True, True, CAUSAL, DROPOUT, SCALE, PRECISION, WIDTH, PADDED,
        )  # fmt: skip
    for first_column in range(0, edge, COLUMNS):
        g_x, g_v, g_diagonal = _collect(
            g_x, g_v, g_diagonal, first_column + tl.arange(0, COLUMNS),
            x_i, v_i, g_l_i, peak_i, log_total_i, delta_i, X, V, v_row, GradL, Delta, Normalisers, Padding, Seed,
            head, rows, heads, tokens, True, not CAUSAL, Padding is not None, False, DROPOUT, SCALE, PRECISION,
            WIDTH, PADDED,
        )  # fmt: skip
    if CAUSAL:
        for first_column in range(first_row + ROWS, tokens, COLUMNS):
            g_x, g_v, g_diagonal = _collect(
                g_x, g_v, g_diagonal, first_column + tl.arange(0, COLUMNS),
                x_i, v_i, g_l_i, peak_i, log_total_i, delta_i, X, V, v_row, GradL, Delta, Normalisers, Padding, Seed,
                head, rows, heads, tokens, False, True, True, False, DROPOUT, SCALE, PRECISION, WIDTH, PADDED,
            )  # fmt: skip
    if dtype == tl.float32:
        g_x += 2 * g_diagonal[:, None] * x_i

    rows, features, inside = epilogue_tile(first_row, tokens, ROWS, WIDTH, PADDED)
    g_x, g_v = as_epilogue_tile(g_x * SCALE), as_epilogue_tile(g_v)
    own, per_row, real = rows * WIDTH + features, head * tokens + rows, rows < tokens
    summed = inside & (done > 0)
    g_v += tl.load(GradV + start + own, summed, 0.0).to(tl.float32)
    tl.debug_barrier()  # As in the forward pass.
    tl.store(GradV + start + own, narrow(g_v, dtype), inside)

    g_w = tl.load(GradW + start + own, summed, 0.0)
    sign = tl.load(Signs + start + own, inside, 0)
    g_k = tl.load(GradK + start + own, summed, 0.0)
    g_tau = tl.load(GradTau + per_row, real & (done > 0), 0.0)
    tl.debug_barrier()
    g = g_x + g_w.to(tl.float32)
    g_a = tl.where(sign == 0, g, 0.0)
    tl.store(GradTau + per_row, g_tau + row_sums(tl.where(sign < 0, -g, g - g_a)), real)
    tl.store(GradK + start + own, narrow(g_a + g_k.to(tl.float32), dtype), inside)
    if left > 0:
        earlier_g_w = g_a - 2 * g_x
        tl.store(GradW + start + own, narrow(earlier_g_w, dtype), inside)
        _hand_back(
            g - g_a - earlier_g_w, EarlierGradL + start + own, V + (rows * v_row + features),
            EarlierChange + start + own, EarlierDelta + per_row, inside, real,
        )  # fmt: skip
