"""Lets ranks on simulated GPUs communicate: through Gloo, under NCCL's rule that tensors are on the current device."""

import inspect

import torch
from torch import distributed, nn
from torch.distributed.utils import _to_kwargs
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_leaves

from tests.simulated_gpu.fake_tensors import cuda_device

_COLLECTIVES = ("all_reduce", "all_gather", "all_gather_into_tensor", "broadcast", "reduce", "gather", "scatter")
_nccl_groups = []


def install():
    distributed.init_process_group = _on_gloo(distributed.init_process_group)
    distributed.new_group = _on_gloo(distributed.new_group)
    for name in _COLLECTIVES:
        setattr(distributed, name, _checking_devices(getattr(distributed, name)))
    # DDP's reducer is C++ that needs a driver.
    DistributedDataParallel.__init__ = _ddp_init
    DistributedDataParallel.forward = _ddp_forward
    DistributedDataParallel.train = nn.Module.train
    DistributedDataParallel._get_ddp_logging_data = lambda self: {}


def _on_gloo(make_group):
    def make_gloo_group(*args, **kwargs):
        arguments = inspect.signature(make_group).bind(*args, **kwargs).arguments
        backend = arguments.get("backend")
        arguments.pop("device_id", None)
        group = make_group(**arguments | {"backend": "gloo"}) or distributed.group.WORLD
        if backend == "nccl" or (backend is None and distributed.group.WORLD in _nccl_groups):
            _nccl_groups.append(group)
        return group

    return make_gloo_group


def _checking_devices(collective):
    def checked(*args, **kwargs):
        group = inspect.signature(collective).bind(*args, **kwargs).arguments.get("group") or distributed.group.WORLD
        if group in _nccl_groups:
            for tensor in filter(torch.is_tensor, tree_leaves((args, kwargs))):
                if tensor.device != cuda_device():
                    raise RuntimeError(
                        f"NCCL's {collective.__name__} got a tensor on {tensor.device}, not {cuda_device()}"
                    )
        return collective(*args, **kwargs)

    return checked


def _ddp_init(self, module, device_ids=None, **_):
    nn.Module.__init__(self)
    self.module, self.device_ids, self.static_graph, self.require_backward_grad_sync = module, device_ids, False, True

    def average(weight):
        if self.require_backward_grad_sync:
            distributed.all_reduce(weight.grad.div_(distributed.get_world_size()))

    for weight in module.parameters():
        distributed.broadcast(weight.detach(), 0)
        if weight.requires_grad:
            weight.register_post_accumulate_grad_hook(average)


def _ddp_forward(self, *args, **kwargs):
    """Moves the inputs to the device, as DDP does on a GPU and not on a CPU."""
    if self.device_ids:
        (args,), (kwargs,) = _to_kwargs(args, kwargs, cuda_device(self.device_ids[0]), False)
    return self.module(*args, **kwargs)
