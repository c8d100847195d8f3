"""Makes `torch.cuda` answer as on a machine with GPUs. It cannot be undone, so it needs a process of its own."""

import contextlib
import ctypes
import importlib.util
import sys
import warnings
from types import SimpleNamespace

import torch

from tests.simulated_gpu.fake_tensors import CudaMode, CudaTensor, Generator, cuda_device, record_sync, state

GPU_NAME = "Simulated GPU"
# Before adding one, check `_HAS_PRIMARY_CONTEXT` against its ATen/detail/AcceleratorHooksInterface.h.
TORCH_VERSIONS = ("2.11", "2.14")

# The virtual table of at::CUDAHooksInterface, in pointers: two of header, two destructors, isBuilt, isAvailable.
_HEADER, _HAS_PRIMARY_CONTEXT, _TABLE_LENGTH = 2, 6, 96
_keep_alive = []


def why_unsupported():
    """The reason that the simulation cannot run here, or None."""
    if sys.platform != "linux":
        return "the simulated GPU needs Linux"
    if torch.version.cuda is None or importlib.util.find_spec("triton") is None:
        return "the simulated GPU needs a CUDA build of torch, and Triton"
    if ".".join(torch.__version__.split(".")[:2]) not in TORCH_VERSIONS:
        return (
            f"the simulated GPU patches the internals of torch {' or '.join(TORCH_VERSIONS)}, not {torch.__version__}"
        )
    return None


def install():
    from torch.optim import optimizer
    from torch.utils import _foreach_utils

    # `torch.compiler.reset` imports it on a GPU. That is slow, and inspects what is about to be patched.
    importlib.import_module("torch._inductor.cudagraph_trees")
    _claim_primary_context()
    torch._C._ensureCUDADeviceGuardSet()  # These two as in FakeTensorMode.
    torch._C._set_only_lift_cpu_tensors(True)
    torch.autograd.set_multithreading_enabled(False)
    torch.__future__.set_overwrite_module_params_on_conversion(True)
    for module in (optimizer, _foreach_utils):
        module._foreach_supported_types.append(CudaTensor)

    library = torch.library.Library("aten", "IMPL")
    for key in ("CUDA", "AutogradCUDA"):
        library.impl("scaled_dot_product_attention", _math_attention, key)
    _keep_alive.append(library)

    vars(torch.cuda).update(_devices() | _streams() | _memory(), default_generators=state.default_generators)
    for name in ("_lazy_init", "current_device", "device_count"):  # It has imported them by name.
        setattr(torch.cuda.random, name, getattr(torch.cuda, name))
    torch._C._cuda_clearCublasWorkspaces = _do_nothing
    torch.ops.image.decode_jpegs_cuda = _decode_jpegs
    torch.Generator = Generator
    torch.compile = _leave_eager
    torch.accelerator.is_available = lambda: False  # So a loader pins nothing.
    warnings.filterwarnings("ignore", ".*pin_memory")
    CudaMode().__enter__()


def _claim_primary_context():
    """Replaces CUDAHooks::hasPrimaryContext, which autograd calls in C++ and which needs a driver."""
    get_hooks = ctypes.CDLL(f"{torch.__path__[0]}/lib/libtorch_cpu.so")._ZN2at6detail12getCUDAHooksEv
    get_hooks.restype = ctypes.POINTER(ctypes.c_void_p)
    hooks, pointer = get_hooks(), ctypes.sizeof(ctypes.c_void_p)
    original = ctypes.string_at(hooks[0] - _HEADER * pointer, _TABLE_LENGTH * pointer)
    table = (ctypes.c_void_p * _TABLE_LENGTH).from_buffer_copy(original)
    always_true = ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_void_p, ctypes.c_int8)(lambda *_: True)
    table[_HAS_PRIMARY_CONTEXT] = ctypes.cast(always_true, ctypes.c_void_p)
    hooks[0] = ctypes.addressof(table) + _HEADER * pointer
    _keep_alive.extend([table, always_true])


def _math_attention(q, k, v, attn_mask=None, dropout_p=0.0, is_causal=False, *, scale=None, enable_gqa=False):
    """SDPA's math backend. Choosing a fused one would ask the driver."""
    if attn_mask is not None and not attn_mask.is_floating_point():
        attn_mask = torch.zeros_like(attn_mask, dtype=q.dtype).masked_fill(~attn_mask, -torch.inf)
    return torch.ops.aten._scaled_dot_product_attention_math(
        q, k, v, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
    )[0]


def _decode_jpegs(files, mode, device):
    """Stands in for torchvision's nvJPEG decoder."""
    return [CudaTensor(torch.ops.image.decode_jpeg(file, mode, False), cuda_device(device)) for file in files]


def _leave_eager(model=None, **_):
    """Stands in for `torch.compile`, so that all else that `compile=auto` switches on for CUDA still runs."""
    return _leave_eager if model is None else model


def _do_nothing(*_, **__):
    pass


def _devices():
    def set_device(device):
        state.current = cuda_device(device).index
        torch._C._accelerator_setDeviceIndex(state.current)  # `x.cuda()` asks C++.

    def exchange_device(index):
        if index < 0:
            return -1
        previous = state.current
        set_device(index)
        return previous

    def get_device_properties(device=None):
        major, minor = state.capability
        return SimpleNamespace(
            name=GPU_NAME, major=major, minor=minor, total_memory=80 << 30, multi_processor_count=132
        )

    return {
        "_initialized": True,  # Activation checkpointing reads it, to know whether to save the GPU's random state.
        "_lazy_init": _do_nothing,
        "init": _do_nothing,
        "is_available": lambda: True,
        "is_bf16_supported": lambda including_emulation=True: including_emulation or state.capability >= (8, 0),
        "device_count": lambda: state.count,
        "current_device": lambda: state.current,
        "set_device": set_device,
        "_exchange_device": exchange_device,
        "_maybe_exchange_device": exchange_device,
        "get_device_properties": get_device_properties,
    }


class _Stream:
    """All work is done at once and in order, so streams cannot race."""

    __init__ = wait_stream = _do_nothing

    def synchronize(self):
        record_sync("synchronize")


def _streams():
    return {
        "Stream": _Stream,
        "current_stream": _Stream,
        "default_stream": _Stream,
        "stream": contextlib.nullcontext,
        "synchronize": lambda device=None: record_sync("synchronize"),
        "is_current_stream_capturing": lambda: False,
    }


def _memory():
    return {
        "empty_cache": _do_nothing,
        "reset_peak_memory_stats": _do_nothing,
        "memory_allocated": lambda device=None: 0,
        "max_memory_allocated": lambda device=None: 0,
    }
