"""CUDA tensors whose arithmetic is done on the CPU, under the rules that CUDA enforces.

PyTorch's C++ sees true CUDA tensors, so CUDA's autocast lists apply. Mixed devices, a generator of the wrong device
and `.numpy()` all raise, as on a GPU. Each operation that would block the host is recorded.
"""

import sys
from collections import defaultdict
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from torch._decomp import decomposition_table
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing

CPU = torch.device("cpu")

_INDEXING = ("index", "index_put", "index_put_", "_index_put_impl_")
# They return a Python value, or a tensor whose shape depends on the data.
_SYNCING = (
    *("_local_scalar_dense", "equal", "is_nonzero", "allclose"),
    *("nonzero", "masked_select", "bincount", "_unique2", "unique_dim", "unique_consecutive"),
)


@dataclass
class State:
    """Of this process's simulated GPUs."""

    count: int = 1
    capability: tuple[int, int] = (9, 0)
    current: int = 0
    default_generators: dict = field(default_factory=lambda: defaultdict(torch._C.Generator))  # by device index
    syncs: list[str] = field(default_factory=list)
    launches: list = field(default_factory=list)


state = State()
# The dispatcher may hand over a new Python object for a generator, so they are known by their C++ address.
_generator_devices = {}


def record_sync(what):
    """Notes that the host would wait here, with the line that called into torch."""
    frame = sys._getframe(1)
    while frame.f_globals["__name__"].startswith(("torch.", f"{__package__}.fake_")):
        frame = frame.f_back
    state.syncs.append(f"{what} at {frame.f_globals['__name__']}:{frame.f_lineno}")


def cuda_device(device=None):
    """The device, with its index, that an argument of a `torch.cuda` function stands for."""
    index = device if device is None or isinstance(device, int) else torch.device(device).index
    index = state.current if index is None else index
    if index >= state.count:
        raise RuntimeError("CUDA error: invalid device ordinal")
    return torch.device("cuda", index)


class CudaTensor(torch.Tensor):
    """Claims to be on `device`, and keeps its values in `on_cpu`."""

    __torch_function__ = torch._C._disabled_torch_function_impl
    __module__ = "torch"  # Foolbox recognises tensors by this.

    def __new__(cls, on_cpu, device):
        self = cls._make_wrapper_subclass(
            cls, on_cpu.shape, on_cpu.stride(), on_cpu.storage_offset(), dtype=on_cpu.dtype, device=device
        )
        self.on_cpu = on_cpu
        return self

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        return _dispatch(op, args, kwargs or {})

    def numpy(self, force=False):
        if not force:
            raise TypeError(f"can't convert {self.device} device type tensor to numpy. Use Tensor.cpu() first.")
        return self.detach().cpu().numpy()

    def tolist(self):
        return self.detach().cpu().tolist()

    def __reduce_ex__(self, protocol):
        return self.on_cpu.__reduce_ex__(protocol)

    def __repr__(self):
        return f"{self.on_cpu} on {self.device}"

    def __format__(self, spec):
        return format(self.detach().cpu(), spec)


class Generator(torch.Generator):
    """A CPU generator that remembers which device it was made for."""

    def __new__(cls, device="cpu"):
        self = super().__new__(cls)
        _generator_devices[self._cdata] = torch.device(device)
        return self

    def __init__(self, device="cpu"):
        pass

    @property
    def device(self):
        return _generator_devices[self._cdata]


class CudaMode(TorchDispatchMode):
    """Catches what has no CUDA tensor among its inputs, such as `torch.zeros(3, device="cuda")` and `x.cuda()`."""

    @classmethod
    def _should_skip_dynamo(cls):
        """Nothing is compiled here, and disabling Dynamo around each operation is slow."""
        return False

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return _dispatch(op, args, kwargs or {})


def _dispatch(op, args, kwargs):
    name, leaves = op.overloadpacket.__name__, _leaves([*args, *kwargs.values()])
    on_gpu = [x for x in leaves if isinstance(x, CudaTensor)]
    if on_gpu and op.namespace == "robust_attention":
        with CudaMode():  # A custom operator's Python body has to see CUDA tensors too.
            return op.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.CUDA), *args, **kwargs)

    device = _output_device(name, args, kwargs, on_gpu)
    _check_generators(op, leaves, device)
    if not on_gpu and device.type != "cuda":
        return op(*args, **kwargs)

    if name in ("_to_copy", "copy_"):
        _record_blocking_copy(name, args, kwargs, device)
    else:
        _check_same_device(op, name, args, leaves)
        if _syncs(op, name, args, kwargs):
            record_sync(name)
    return _run_on_cpu(op, args, kwargs, on_gpu, device)


def _leaves(arguments):
    """This and `_map_tensors` are several times faster than pytree, and an operator's lists are not nested."""
    return [x for argument in arguments for x in (argument if isinstance(argument, list | tuple) else [argument])]


def _map_tensors(function, value):
    if isinstance(value, list | tuple):
        return type(value)([_map_tensors(function, x) for x in value])
    return function(value) if isinstance(value, torch.Tensor) else value


def _unwrap(tensor):
    return tensor.on_cpu if isinstance(tensor, CudaTensor) else tensor


def _output_device(name, args, kwargs, on_gpu):
    if kwargs.get("device") is not None:
        return cuda_device(kwargs["device"]) if kwargs["device"].type == "cuda" else kwargs["device"]
    if name == "copy_":
        return args[0].device
    return on_gpu[0].device if on_gpu else CPU


def _check_generators(op, leaves, device):
    for generator in (x for x in leaves if isinstance(x, torch._C.Generator)):
        found = _generator_devices.get(generator._cdata, CPU).type
        if found != device.type:
            raise RuntimeError(f"Expected a '{device.type}' device type for generator but found '{found}', in {op}")


def _check_same_device(op, name, args, leaves):
    """CUDA takes two things from the CPU: indices, and scalars that are only read."""
    indices = args[1] if name in _INDEXING and args[0].is_cuda else ()
    written = args[0] if name.endswith("_") else None
    tensors = [x for x in leaves if torch.is_tensor(x) and not any(x is index for index in indices)]
    devices = sorted({str(x.device) for x in tensors if x.is_cuda or x.ndim > 0 or x is written})
    if len(devices) > 1:
        raise RuntimeError(f"Expected all tensors to be on the same device, but found {devices}, in {op}")


def _record_blocking_copy(name, args, kwargs, device):
    source = args[1] if name == "copy_" else args[0]
    non_blocking = kwargs.get("non_blocking") or any(args[2:])
    if source.device.type != device.type and not non_blocking:
        record_sync(f"copy to {device.type}")


def _syncs(op, name, args, kwargs):
    if name in _INDEXING:
        indices = [index for index in args[1] if index is not None]
        # PyTorch turns `x[mask] = number` into masked_fill_.
        fills = name != "index" and len(indices) == 1 and not args[2].is_cuda and args[2].numel() == 1
        return any(not index.is_cuda or (index.dtype == torch.bool and not fills) for index in indices)
    if op is torch.ops.aten.repeat_interleave.Tensor:
        return kwargs.get("output_size") is None
    return name in _SYNCING


def _run_on_cpu(op, args, kwargs, on_gpu, device):
    cpu_args = _map_tensors(_unwrap, args)
    cpu_kwargs = {name: _map_tensors(_unwrap, value) for name, value in kwargs.items()}
    if kwargs.get("device") is not None and device.type == "cuda":
        cpu_kwargs["device"] = CPU
    if device.type != "cuda":
        return op(*cpu_args, **cpu_kwargs)
    if torch.Tag.nondeterministic_seeded in op.tags:
        with _drawing_from(state.default_generators[device.index]):
            result = op(*cpu_args, **cpu_kwargs)
    elif op is torch.ops.aten._fused_rms_norm_backward.default:  # It has no kernel for a CPU.
        result = decomposition_table[op](*cpu_args, **cpu_kwargs)
    else:
        result = op(*cpu_args, **cpu_kwargs)

    inputs = {id(x.on_cpu): x for x in on_gpu}  # An in-place operation returns its input.
    result = _map_tensors(lambda x: inputs[id(x)] if id(x) in inputs else CudaTensor(x, device), result)
    if torch.Tag.inplace_view in op.tags:
        return_and_correct_aliasing(op, args, kwargs, result)
    return result


@contextmanager
def _drawing_from(generator):
    """Lends the CPU's default generator another's state, since not every random operation takes a generator."""
    cpu_state = torch.get_rng_state()
    torch.set_rng_state(generator.get_state())
    try:
        yield
    finally:
        generator.set_state(torch.get_rng_state())
        torch.set_rng_state(cpu_state)
