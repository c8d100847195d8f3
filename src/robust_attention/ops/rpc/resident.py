"""RPC's resident schedule: one program runs all iterations of one head, so that the head's tensors stay in cache.

It calls the stepped kernels for each tile in turn, and so gives bitwise the same result. It has no dropout.
X, Change, Normalisers and Signs are stacked over the iterations, and GradL and Delta have two buffers.
"""

import triton
import triton.language as tl

from robust_attention.ops.rpc.kernels import start_backward, start_forward, step_backward, step_forward


@triton.jit
def _own_tiles(tokens: tl.tensor, ROWS: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The range of stepped programs that this one stands for, and the number of rows in all heads."""
    tiles = tl.cdiv(tokens, ROWS)
    first = tl.program_id(0) * tiles
    return first, first + tiles, tl.num_programs(0).to(tl.int64) * tokens


@triton.jit(do_not_specialize=["iterations", "buffers"])
def forward(
    K: tl.tensor, k_batch: tl.tensor, k_head: tl.tensor, k_row: tl.tensor,
    V: tl.tensor, v_batch: tl.tensor, v_head: tl.tensor, v_row: tl.tensor,
    Out: tl.tensor, out_batch: tl.tensor, out_head: tl.tensor, out_row: tl.tensor,
    Tau: tl.tensor, X: tl.tensor, W: tl.tensor, Change: tl.tensor, Normalisers: tl.tensor, Signs: tl.tensor,
    Shrunk: tl.tensor, Padding: tl.tensor, heads: tl.tensor, tokens: tl.tensor,
    iterations: tl.tensor, buffers: tl.tensor, KEEP: tl.constexpr, CAUSAL: tl.constexpr,
    SCALE: tl.constexpr, PRECISION: tl.constexpr,
    WIDTH: tl.constexpr, PADDED: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, EDGE: tl.constexpr,
) -> None:  # fmt: skip
    first, end, rows = _own_tiles(tokens, ROWS)
    size = rows * WIDTH
    for program in range(first, end):
        start_forward(
            program, K, k_batch, k_head, k_row, Tau, X, Signs, Shrunk, heads, tokens, KEEP, WIDTH, PADDED, ROWS
        )
    for t in range(iterations):
        tl.debug_barrier()
        # What the compiler would hoist out of this loop spills registers.
        for program in tl.range(first, end, disable_licm=True):
            step_forward(
                program, K, k_batch, k_head, k_row, V, v_batch, v_head, v_row, Out, out_batch, out_head, out_row,
                Tau, X + t % buffers * size, W, Change + t * size, Normalisers + t * 2 * rows,
                X + (t + 1) % buffers * size, Signs + (t + 1) * size, Shrunk, Padding, None, t, iterations - 1 - t,
                heads, tokens, KEEP, CAUSAL, 0, SCALE, PRECISION, WIDTH, PADDED, ROWS, COLUMNS, EDGE,
            )  # fmt: skip


@triton.jit(do_not_specialize=["iterations"])
def backward(
    GradOut: tl.tensor, out_batch: tl.tensor, out_head: tl.tensor, out_row: tl.tensor,
    V: tl.tensor, v_batch: tl.tensor, v_head: tl.tensor, v_row: tl.tensor,
    X: tl.tensor, Normalisers: tl.tensor, Signs: tl.tensor, Change: tl.tensor, GradL: tl.tensor, Delta: tl.tensor,
    GradW: tl.tensor, GradK: tl.tensor, GradV: tl.tensor, GradTau: tl.tensor, Padding: tl.tensor,
    heads: tl.tensor, tokens: tl.tensor,
    iterations: tl.tensor, CAUSAL: tl.constexpr, SCALE: tl.constexpr, PRECISION: tl.constexpr,
    WIDTH: tl.constexpr, PADDED: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, EDGE: tl.constexpr,
) -> None:  # fmt: skip
    first, end, rows = _own_tiles(tokens, ROWS)
    size = rows * WIDTH
    for program in range(first, end):
        start_backward(
            program, GradOut, out_batch, out_head, out_row, V, v_batch, v_head, v_row,
            Change + (iterations - 1) * size, GradL, Delta, heads, tokens, WIDTH, PADDED, ROWS,
        )  # fmt: skip
    for done in range(iterations):
        t, own, other = iterations - 1 - done, done % 2, (done + 1) % 2
        tl.debug_barrier()
        for program in tl.range(first, end, disable_licm=True):
            step_backward(
                program, V, v_batch, v_head, v_row, X + t * size, Normalisers + t * 2 * rows, Signs + t * size,
                GradL + own * size, Delta + own * rows, Change + (t - 1) * size, GradL + other * size,
                Delta + other * rows, GradW, GradK, GradV, GradTau, Padding, None, done, t, heads, tokens,
                CAUSAL, 0, SCALE, PRECISION, WIDTH, PADDED, ROWS, COLUMNS, EDGE,
            )  # fmt: skip
