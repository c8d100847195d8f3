"""Triton device functions for kernels in which each program owns a tile of one head's rows."""

import triton
import triton.language as tl

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def own_tile(tokens: tl.tensor, ROWS: tl.constexpr, stand_in: tl.tensor = None) -> tuple[tl.tensor, tl.tensor]:
    """The head, counted over B·H, and the first row of this program, or another. A head's tiles are neighbours."""
    tiles = tl.cdiv(tokens, ROWS)
    program = tl.program_id(0)
    if stand_in is not None:
        program = stand_in + 0 * program
    return (program // tiles).to(tl.int64), (program % tiles) * ROWS


@triton.jit
def own_rows(tokens: tl.tensor, ROWS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The head and the row numbers of this program."""
    head, first_row = own_tile(tokens, ROWS)
    return head, first_row + tl.arange(0, ROWS)


@triton.jit
def head_start(head: tl.tensor, heads: tl.tensor, batch_stride: tl.tensor, head_stride: tl.tensor) -> tl.tensor:
    return (head // heads) * batch_stride + (head % heads) * head_stride


@triton.jit
def tile(
    rows: tl.tensor, row_stride: tl.tensor, tokens: tl.tensor, WIDTH: tl.constexpr, PADDED: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Where some rows lie within a head, and which entries exist. PADDED is WIDTH, rounded up to a power of two."""
    features = tl.arange(0, PADDED)[None, :]
    return rows[:, None] * row_stride + features, (rows[:, None] < tokens) & (features < WIDTH)


@triton.jit
def load_rows(
    Head: tl.tensor, rows: tl.tensor, row_stride: tl.tensor, tokens: tl.tensor,
    WIDTH: tl.constexpr, PADDED: tl.constexpr, MASKED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Without MASKED, all of those rows must exist."""
    places, present = tile(rows, row_stride, tokens, WIDTH, PADDED)
    if MASKED or WIDTH != PADDED:  # noqa: SIM108
        loaded = tl.load(Head + places, present, 0.0)
    else:
        loaded = tl.load(Head + places)
    return loaded


@triton.jit
def epilogue_tile(
    first_row: tl.tensor, tokens: tl.tensor, ROWS: tl.constexpr, WIDTH: tl.constexpr, PADDED: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The rows and features of a [1, ROWS, PADDED] tile for elementwise work, and which entries exist.

    Eight features for each thread give int8, 16-bit and float32 tensors one layout.
    """
    rows = first_row + tl.arange(0, ROWS)[None, :, None]
    features = tl.max_contiguous(tl.arange(0, PADDED)[None, None, :], [1, 1, 8])
    return rows, features, (rows < tokens) & (features < WIDTH)


@triton.jit
def as_epilogue_tile(x: tl.tensor) -> tl.tensor:
    """Reshapes a matrix product, which makes Triton convert it once to the layout of the loads and stores.

    Otherwise it converts each of those to the product's layout, through shared memory.
    """
    return tl.reshape(x, [1, x.shape[0], x.shape[1]])


@triton.jit
def row_sums(x: tl.tensor) -> tl.tensor:
    """Of an epilogue's tile."""
    return tl.sum(x, 2, keep_dims=True)


@triton.jit
def narrow(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Round float32 to the nearest value of `dtype`."""
    if INTERPRETED and dtype == tl.bfloat16:
        # The interpreter truncates where a GPU rounds to nearest even.
        bits = x.to(tl.uint32, bitcast=True)
        x = ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16 << 16).to(tl.float32, bitcast=True)
    return x.to(dtype)


@triton.jit
def product(a: tl.tensor, b: tl.tensor, PRECISION: tl.constexpr, start: tl.tensor = None) -> tl.tensor:
    """start + a @ b, summed in float32."""
    if INTERPRETED:
        # The interpreter multiplies the raw bits of bfloat16.
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b, start, input_precision=PRECISION)


@triton.jit
def real_keys(Padding: tl.tensor, sample: tl.tensor, keys: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    """Which of those keys exist and are not padding. `Padding` is [B, N], or None."""
    real = keys < tokens
    if Padding is not None:
        real = tl.load(Padding + sample * tokens + keys, real, 1) == 0
    return real


@triton.jit
def masked(scores: tl.tensor, queries: tl.tensor, keys: tl.tensor, real: tl.tensor, CAUSAL: tl.constexpr) -> tl.tensor:
    """−∞ where the query cannot see the key."""
    if CAUSAL:
        real = real & (keys <= queries)
    return tl.where(real, scores, float("-inf"))


@triton.jit
def dropout_factors(
    Seed: tl.tensor, head: tl.tensor, queries: tl.tensor, keys: tl.tensor, tokens: tl.tensor, DROPOUT: tl.constexpr
) -> tl.tensor:
    """0 or 1/(1 − p). A function of the weight's place, so the backward pass draws the same without storing it."""
    draw = tl.rand(tl.load(Seed) + head, queries * tokens + keys)
    return tl.where(draw < DROPOUT, 0.0, 1 / (1 - DROPOUT))
