"""RPC's resident schedule: one program takes a head through every stepped kernel, so that its state stays in cache.

It needs many short heads to fill a GPU. Tensors with one entry for each iteration come whole, as [T, B·H, …].
"""

import triton
import triton.language as tl

from robust_attention.ops.rpc_kernels import start_backward, start_forward, step_backward, step_forward


@triton.jit
def _own_tiles(tokens: tl.tensor, ROWS: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The stepped programs that this one stands for, and the number of rows in all heads."""
    tiles = tl.cdiv(tokens, ROWS)
    first = tl.program_id(0) * tiles
    return first, first + tiles, tl.num_programs(0).to(tl.int64) * tokens


@triton.jit
def forward(
    K: tl.tensor, k_batch: tl.tensor, k_head: tl.tensor, k_row: tl.tensor,
    V: tl.tensor, v_batch: tl.tensor, v_head: tl.tensor, v_row: tl.tensor,
    Out: tl.tensor, out_batch: tl.tensor, out_head: tl.tensor, out_row: tl.tensor,
    Tau: tl.tensor, X: tl.tensor, W: tl.tensor, L: tl.tensor, Normalisers: tl.tensor, Signs: tl.tensor,
    Shrunk: tl.tensor, Padding: tl.tensor, Seed: tl.tensor, heads: tl.tensor, tokens: tl.tensor,
    ITERATIONS: tl.constexpr, BUFFERS: tl.constexpr, KEEP: tl.constexpr, CAUSAL: tl.constexpr, DROPOUT: tl.constexpr,
    SCALE: tl.constexpr, PRECISION: tl.constexpr,
    WIDTH: tl.constexpr, PADDED: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, EDGE: tl.constexpr,
) -> None:  # fmt: skip
    first, end, rows = _own_tiles(tokens, ROWS)
    size = rows * WIDTH
    for program in range(first, end):
        start_forward(
            program, K, k_batch, k_head, k_row, Tau, X, Signs, Shrunk, heads, tokens, KEEP, WIDTH, PADDED, ROWS
        )
    for t in tl.static_range(ITERATIONS):
        tl.debug_barrier()
        for program in range(first, end):
            step_forward(
                program, K, k_batch, k_head, k_row, V, v_batch, v_head, v_row, Out, out_batch, out_head, out_row,
                Tau, X + t % BUFFERS * size, W, L + t * size, Normalisers + t * 2 * rows,
                X + (t + 1) % BUFFERS * size, Signs + (t + 1) * size, Shrunk, Padding, Seed, heads, tokens,
                t == 0, t == ITERATIONS - 1, KEEP, CAUSAL, DROPOUT * (t == ITERATIONS - 1),
                SCALE, PRECISION, WIDTH, PADDED, ROWS, COLUMNS, EDGE,
            )  # fmt: skip


@triton.jit
def backward(
    GradOut: tl.tensor, out_batch: tl.tensor, out_head: tl.tensor, out_row: tl.tensor,
    V: tl.tensor, v_batch: tl.tensor, v_head: tl.tensor, v_row: tl.tensor,
    X: tl.tensor, Normalisers: tl.tensor, Signs: tl.tensor, L: tl.tensor, GradL: tl.tensor, Delta: tl.tensor,
    GradW: tl.tensor, SumK: tl.tensor, SumV: tl.tensor, GradK: tl.tensor, GradV: tl.tensor, GradTau: tl.tensor,
    Padding: tl.tensor, Seed: tl.tensor, heads: tl.tensor, tokens: tl.tensor,
    ITERATIONS: tl.constexpr, CAUSAL: tl.constexpr, DROPOUT: tl.constexpr, SCALE: tl.constexpr, PRECISION: tl.constexpr,
    WIDTH: tl.constexpr, PADDED: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, EDGE: tl.constexpr,
) -> None:  # fmt: skip
    """GradL and Delta have two buffers, which take turns."""
    first, end, rows = _own_tiles(tokens, ROWS)
    size = rows * WIDTH
    for program in range(first, end):
        start_backward(
            program, GradOut, out_batch, out_head, out_row, L + (ITERATIONS - 1) * size, GradL, Delta,
            heads, tokens, WIDTH, PADDED, ROWS,
        )  # fmt: skip
    for done in tl.static_range(ITERATIONS):
        tl.debug_barrier()
        for program in range(first, end):
            step_backward(
                program, V, v_batch, v_head, v_row, X + (ITERATIONS - 1 - done) * size,
                Normalisers + (ITERATIONS - 1 - done) * 2 * rows, Signs + (ITERATIONS - 1 - done) * size,
                GradL + done % 2 * size, Delta + done % 2 * rows,
                L + (ITERATIONS - 2 - done) * size, GradL + (done + 1) % 2 * size, Delta + (done + 1) % 2 * rows,
                GradW, SumK, SumV, GradK, GradV, GradTau, Padding, Seed, heads, tokens,
                done == ITERATIONS - 1, done == 0, CAUSAL, DROPOUT * (done == 0),
                SCALE, PRECISION, WIDTH, PADDED, ROWS, COLUMNS, EDGE,
            )  # fmt: skip
