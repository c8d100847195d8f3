"""Times RPC-Attention's back ends and their rivals side by side, after checking that they agree.

    python benchmarks/rpc_operator.py [--shape 256 3 197 64]

On a GPU the times are medians under CUDA graphs, in bfloat16. On a CPU they are eager, in float32.
"""

import argparse
import statistics
import time
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from robust_attention.ops import rpc_attention
from robust_attention.provenance import hardware_name
from robust_attention.robustness.titles import aligned

Attend = Callable[[Tensor, Tensor], Tensor]
SHAPES = {"cuda": [(256, 3, 197, 64), (8, 3, 1025, 64)], "cpu": [(16, 3, 197, 64), (1, 3, 1025, 64)]}
ONE_CALL = "one call of the library's attention"


def as_published(k: Tensor, v: Tensor, attend: Attend) -> Tensor:
    _, heads, tokens, width = k.shape
    mu = tokens * heads * width / (4 * k.abs().sum((2, 3), keepdim=True, dtype=torch.float32))
    low_rank = multiplier = torch.zeros_like(k)
    for _ in range(4):
        residual = k - low_rank + multiplier / mu
        sparse = residual.sign() * (residual.abs() - 4 * mu).relu()
        low_rank = attend((k - sparse - multiplier / mu).to(v.dtype), v)
        multiplier = multiplier + mu * (k - low_rank - sparse)
    return low_rank


def written_out(x: Tensor, v: Tensor) -> Tensor:
    return (x @ x.mT * x.shape[-1] ** -0.5).softmax(-1, dtype=torch.float32).to(v.dtype) @ v


def library(x: Tensor, v: Tensor) -> Tensor:
    return scaled_dot_product_attention(x, x, v)


def rivals(device: torch.device) -> dict[str, Attend]:
    found: dict[str, Attend] = {
        ONE_CALL: library,
        "the loop as published": lambda k, v: as_published(k, v, written_out),
        "the loop over the library's attention": lambda k, v: as_published(k, v, library),
        "backend=reference": lambda k, v: rpc_attention(k, v, backend="reference"),
    }
    if device.type == "cuda":
        found["that loop, compiled"] = torch.compile(lambda k, v: as_published(k, v, library), dynamic=False)
        found["backend=triton"] = lambda k, v: rpc_attention(k, v, backend="triton")
    return found


def median_microseconds(work: Callable[[], object], device: torch.device) -> float:
    if device.type == "cuda":
        from triton.testing import do_bench_cudagraph

        return 1000 * do_bench_cudagraph(work, rep=100, return_mode="median")
    times = []
    for _ in range(10):
        start = time.perf_counter()
        work()
        times.append(1e6 * (time.perf_counter() - start))
    return statistics.median(times[1:])


def measure(attend: Attend, k: Tensor, v: Tensor) -> list[str]:
    def both_ways() -> object:
        inputs = k.detach().requires_grad_(), v.detach().requires_grad_()
        return torch.autograd.grad(attend(*inputs), inputs, v)

    times = [f"{median_microseconds(work, k.device):,.0f}" for work in (lambda: attend(k, v), both_ways)]
    if not k.is_cuda:
        return [*times, "not measured"]
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    both_ways()
    return [*times, f"{(torch.cuda.max_memory_allocated() - before) / 2**20:,.0f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shape", type=int, nargs=4, action="append", metavar=("B", "H", "N", "D"))
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    for shape in parser.parse_args().shape or SHAPES[device.type]:
        torch.manual_seed(0)
        k, v = (std * torch.randn(shape, device=device, dtype=dtype) for std in (0.58, 1))
        exact = rpc_attention(k.double(), v.double(), backend="reference")
        rows = [["", "forward (µs)", "forward + backward (µs)", "peak (MiB)"]]
        for name, attend in rivals(device).items():
            error = (attend(k, v) - exact).norm() / exact.norm()
            if name != ONE_CALL and not error < 0.05:
                raise SystemExit(f"{name} errs by {error:.1%}, so its time would mean nothing.")
            rows.append([name, *measure(attend, k, v)])
        print(f"{list(shape)}, {dtype}, {hardware_name(device)}, torch {torch.__version__}\n{aligned(rows)}\n")


if __name__ == "__main__":
    main()
