"""The attention operators beside their baselines, at the three tasks' shapes and over token counts."""

from collections.abc import Callable, Iterator, Mapping
from functools import cached_property, partial
from typing import NamedTuple

import torch
from torch import Tensor

from robust_attention.diagnostics.published import ITERATIONS, library, pursuit, written_out
from robust_attention.diagnostics.setting import Setting
from robust_attention.diagnostics.timing import Benchmark, CannotRun, Implementation, agreed, compare, repeated
from robust_attention.hardware import allowing_tf32
from robust_attention.ops import fourier_attention, rpc_attention
from robust_attention.ops.kernels.backends import choose_backend
from robust_attention.ops.kernels.calls import uses_tf32

Operator = Callable[[Tensor, Tensor], Tensor]

ONE_CALL, PUBLISHED, COMPILED = "one call of the library's attention", "the loop as published", "compiled"
COMPILED_LOOP = f"that loop, {COMPILED}"
KERNEL, REFERENCE = "backend=triton", "backend=reference"

# At 1 the softmax saturates, and any result would agree.
_KEY_STD = 0.58
_FOURIER_R = 0.5
# A CPU that runs out of memory raises no error that could be caught.
_MOST_CPU_BYTES = 4 * 2**30


class OperatorShape(NamedTuple):
    batch: int
    heads: int
    tokens: int
    width: int
    causal: bool = False

    def __str__(self) -> str:
        return "×".join(map(str, self[:4])) + (", causal" if self.causal else "")


def task_shape(task: str, setting: Setting) -> OperatorShape:
    model, batch = getattr(setting.size, task)
    site = model.site(0)
    batch, heads, tokens, width = setting.size.operator_shape or (batch, site.heads, site.tokens, site.head_dim)
    return OperatorShape(batch, heads, tokens, width, site.causal)


def task_shapes(setting: Setting) -> dict[str, OperatorShape]:
    return {task: task_shape(task, setting) for task in setting.tasks}


class OperatorInputs:
    """Random inputs of one shape. An operator is timed on them once it agrees with the reference in a wider type."""

    def __init__(
        self, shape: OperatorShape, reference: Operator, setting: Setting, dtype: torch.dtype | None = None
    ) -> None:
        self.shape, self._reference, self._setting, self.dtype = shape, reference, setting, dtype or setting.dtype
        generator = torch.Generator().manual_seed(0)
        drawn = (std * torch.randn(shape[:4], generator=generator) for std in (_KEY_STD, 1, 1))
        self._inputs = [x.to(setting.device, self.dtype) for x in drawn]

    @cached_property
    def _expected(self) -> list[Tensor]:
        wide = torch.float64 if self.dtype == torch.float32 else torch.float32
        return _both_ways(self._reference, *(x.to(wide) for x in self._inputs))

    def implementation(self, name: str, operator: Operator, backward: bool) -> Implementation:
        setting, inputs = self._setting, self._inputs
        if name.startswith(KERNEL) and (chosen := choose_backend("auto", setting.device, self.dtype)).name != "triton":
            raise CannotRun(chosen.reason)
        if name.endswith(COMPILED):
            if setting.compile is False:
                raise CannotRun("compile=false")
            operator = torch.compile(operator, dynamic=False)
        kept = 4 * (ITERATIONS + 2) * self.shape.batch * self.shape.heads * self.shape.tokens**2
        if name == PUBLISHED and not setting.on_gpu and kept > _MOST_CPU_BYTES:
            raise CannotRun(f"it would take about {kept / 2**30:.0f} GiB")

        def work() -> list[Tensor]:
            return _both_ways(operator, *inputs) if backward else [operator(*inputs[:2])]

        found, tolerance = work(), 0.01 if self.dtype == torch.float32 and not uses_tf32(self.dtype) else 0.15
        error = None if name == ONE_CALL else agreed(name, found, self._expected[: len(found)], tolerance)
        return repeated(work, setting, error, graphed=True)

    def benchmark(self, key: str, title: str, operators: Mapping[str, Operator], backward: bool = True) -> Benchmark:
        implementations = {
            name: partial(self.implementation, name, operator, backward) for name, operator in operators.items()
        }
        passes = "forward and backward" if backward else "forward"
        return Benchmark(key, f"{title} at {self.shape}: {passes}", None, compare(implementations, self._setting))


def _both_ways(operator: Operator, k: Tensor, v: Tensor, upstream: Tensor) -> list[Tensor]:
    inputs = k.detach().requires_grad_(), v.detach().requires_grad_()
    out = operator(*inputs)
    return [out.detach(), *torch.autograd.grad(out, inputs, upstream.to(out.dtype))]


def rpc_implementations(causal: bool) -> dict[str, Operator]:
    return {
        ONE_CALL: lambda k, v: library(k, v, causal),
        PUBLISHED: lambda k, v: pursuit(k, v, causal, written_out),
        "the loop over the library's attention": lambda k, v: pursuit(k, v, causal, library),
        COMPILED_LOOP: lambda k, v: pursuit(k, v, causal, library),
        REFERENCE: lambda k, v: rpc_attention(k, v, causal=causal, backend="reference"),
        KERNEL: lambda k, v: rpc_attention(k, v, causal=causal, backend="triton"),
    }


def fourier_implementations(causal: bool) -> dict[str, Operator]:
    def on(backend: str) -> Operator:
        return lambda k, v: fourier_attention(k.flip(2), k, v, _FOURIER_R, causal=causal, backend=backend)

    return {REFERENCE: on("reference"), f"the reference, {COMPILED}": on("reference"), KERNEL: on("triton")}


def rpc(setting: Setting) -> Iterator[Benchmark]:
    for task, shape in task_shapes(setting).items():
        yield from rpc_at(shape, f"operator/{task}", setting)


def rpc_at(shape: OperatorShape, key: str, setting: Setting) -> Iterator[Benchmark]:
    operators = rpc_implementations(shape.causal)
    inputs = OperatorInputs(shape, operators[REFERENCE], setting)
    yield inputs.benchmark(f"{key}/forward", "RPC", operators, backward=False)
    yield inputs.benchmark(f"{key}/both", "RPC", operators)
    if setting.on_gpu:  # The types of scoring and of attacks, which run eagerly.
        inputs = OperatorInputs(shape, operators[REFERENCE], setting, torch.float32)
        backends = {name: operators[name] for name in (REFERENCE, KERNEL)}
        for precision in ("float32", "tf32"):
            with allowing_tf32(precision == "tf32"):
                benchmark = inputs.benchmark(f"{key}/{precision}", f"RPC in {precision}", backends)
            yield benchmark


def scaling(setting: Setting) -> Iterator[Benchmark]:
    operators, like = rpc_implementations(causal=False), task_shape("scenes", setting)
    for tokens in setting.size.token_counts:
        inputs = OperatorInputs(like._replace(tokens=tokens), operators[REFERENCE], setting)
        yield inputs.benchmark(f"scaling/{tokens}", "RPC", operators)


def fourier(setting: Setting) -> Iterator[Benchmark]:
    for task, shape in task_shapes(setting).items():
        operators = fourier_implementations(shape.causal)
        yield OperatorInputs(shape, operators[REFERENCE], setting).benchmark(f"fourier/{task}", "Fourier", operators)
