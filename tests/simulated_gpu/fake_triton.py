"""Runs Triton kernels on the simulated GPU, in Triton's interpreter, and records each launch."""

from typing import NamedTuple

import torch

from tests.simulated_gpu.fake_tensors import cuda_device, state


class KernelLaunch(NamedTuple):
    name: str
    dtypes: set[torch.dtype]  # of its tensor arguments


def install():
    from triton.runtime.interpreter import InterpretedFunction

    interpret = InterpretedFunction.run

    def run(kernel, *args, **kwargs):
        dtypes = {x.dtype for x in (*args, *kwargs.values()) if torch.is_tensor(x)}
        state.launches.append(KernelLaunch(kernel.fn.__name__, dtypes))
        return interpret(kernel, *map(_on_cpu, args), **{name: _on_cpu(value) for name, value in kwargs.items()})

    InterpretedFunction.run = run


def _on_cpu(argument):
    """The interpreter works in place on a tensor's values. Triton launches on the current device."""
    if isinstance(argument, tuple) and any(map(torch.is_tensor, argument)):
        return tuple(map(_on_cpu, argument))
    if not torch.is_tensor(argument):
        return argument
    if argument.device != cuda_device():
        raise ValueError(f"Pointer argument on {argument.device} cannot be accessed from Triton on {cuda_device()}")
    return argument.on_cpu
