"""The simulated GPU behaves as CUDA does, in the ways that the other tests rely on."""

import os
from functools import partial
from pathlib import Path

import pytest
import torch

from robust_attention.ops import rpc_attention
from tests.simulated_gpu import fake_cuda
from tests.simulated_gpu.fake_tensors import state

pytestmark = pytest.mark.slow

# Each takes a vector on the GPU.
SYNCING = {
    "item": lambda x: x.sum().item(),
    "if": lambda x: bool(x.any()),
    "tolist": lambda x: x.tolist(),
    "print": lambda x: f"{x.sum():.2f}",
    "cpu": lambda x: x.cpu(),
    "blocking copy": lambda x: torch.ones(3).to(x.device),
    "tensor from a list": lambda x: torch.tensor([1, 2], device=x.device),
    "mask": lambda x: x[x > 0],
    "indices on the CPU": lambda x: x[torch.tensor([0, 1])],
    "nonzero": lambda x: x.nonzero(),
    "unique": lambda x: x.unique(),
    "repeat_interleave": lambda x: x.repeat_interleave(x.long()),
    "synchronize": lambda x: torch.cuda.synchronize(),
}
NOT_SYNCING = {
    "non-blocking copy": lambda x: torch.ones(3).to(x.device, non_blocking=True),
    "fill under a mask": lambda x: x.__setitem__(x > 0, 1.0),
    "indices on the GPU": lambda x: x[x.long()],
    "CPU scalar": lambda x: x * torch.tensor(2.0),
}


def names_that_sync():
    found = []
    for name, operation in (SYNCING | NOT_SYNCING).items():
        state.syncs.clear()
        operation(torch.ones(3, device="cuda"))
        if state.syncs:
            found.append(name)
    return found


def test_the_operations_that_block_the_host_are_recorded_and_no_others(simulated_gpu):
    assert simulated_gpu.call(names_that_sync).value == list(SYNCING)


def dtypes_under_autocast():
    x = torch.ones(2, 2, device="cuda")
    with torch.autocast("cuda", torch.bfloat16):
        return (x @ x).dtype, (x @ x).softmax(0).dtype


def test_autocast_follows_cudas_lists(simulated_gpu):
    """On a CPU, softmax would stay in bf16."""
    assert simulated_gpu.call(dtypes_under_autocast).value == (torch.bfloat16, torch.float32)


def generators_moved_by_a_draw(device):
    def states():
        return {"cpu": torch.get_rng_state(), **{f"cuda:{i}": torch.cuda.get_rng_state(i) for i in (0, 1)}}

    before = states()
    torch.rand(3, device=device)
    return [name for name, after in states().items() if not torch.equal(after, before[name])]


@pytest.mark.parametrize("device", ["cpu", "cuda:1"])
def test_each_device_has_its_own_generator(simulated_gpu, device):
    assert simulated_gpu.call(partial(generators_moved_by_a_draw, device), gpus=2).value == [device]


def launch_the_kernel_on(device):
    x = torch.ones(1, 1, 4, 16, device=device)
    return str(rpc_attention(x, x, iterations=1, backend="triton").device)


def test_a_kernel_takes_the_tensors_of_any_gpu_and_none_of_the_cpu(simulated_gpu):
    assert simulated_gpu.call(partial(launch_the_kernel_on, "cuda:1"), gpus=2).value == "cuda:1"
    assert "cannot be accessed from Triton" in simulated_gpu.call(partial(launch_the_kernel_on, "cpu"), code=1).stderr


def gradient_under_ddp():
    rank = int(os.environ["RANK"])
    torch.distributed.init_process_group("nccl", f"file://{Path('rendezvous').absolute()}", rank=rank, world_size=2)
    torch.cuda.set_device(rank)
    model = torch.nn.Linear(1, 1).cuda()
    torch.nn.parallel.DistributedDataParallel(model, [rank])(torch.tensor([1.0 + rank])).backward()
    return model.weight.grad.item()


def test_ddp_averages_the_ranks_gradients(simulated_gpu):
    assert simulated_gpu.call(gradient_under_ddp, ranks=2).value == 1.5


def test_an_unknown_torch_is_a_reason_to_skip(simulated_gpu, monkeypatch):
    monkeypatch.setattr(torch, "__version__", "9.1.0+cu200")
    assert "not 9.1.0+cu200" in fake_cuda.why_unsupported()
