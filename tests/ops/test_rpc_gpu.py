"""What only a GPU can show. `test_rpc_kernel.py` runs there too."""

import pytest
import torch

from robust_attention.ops import rpc_attention
from robust_attention.ops.rpc import rpc_backend
from tests.ops.accuracy import assert_accurate, draw, with_gradients

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("std", [0.3, 0.6, 0.8])
@pytest.mark.parametrize("shape", [(4, 3, 197, 64), (1, 3, 1025, 64), (2, 8, 256, 16), (2, 2, 70, 128)], ids=str)
@pytest.mark.parametrize("causal", [False, True])
def test_accuracy_at_full_size(shape, std, dtype, causal):
    assert_accurate(draw(shape, std, range(8), dtype, "cuda"), lam=0.5, threshold="pcp", causal=causal)


def test_auto_takes_the_kernel():
    assert rpc_backend("auto", torch.device("cuda"), torch.bfloat16, 64).name == "triton"


def test_every_run_gives_the_same_bits():
    inputs = draw((64, 3, 197, 64), dtype=torch.bfloat16, device="cuda")
    first, second = (with_gradients(rpc_attention, *inputs, lam=1.0) for _ in range(2))
    torch.testing.assert_close(first, second, atol=0, rtol=0)


def test_forward_and_backward_replay_from_a_cuda_graph():
    inputs, fresh = (draw((4, 3, 197, 64), seeds=[seed], dtype=torch.bfloat16, device="cuda") for seed in (0, 1))
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        expected = with_gradients(rpc_attention, *fresh)
    torch.cuda.current_stream().wait_stream(stream)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = with_gradients(rpc_attention, *inputs)
    for tensor, values in zip(inputs, fresh, strict=True):
        tensor.copy_(values)
    graph.replay()
    torch.testing.assert_close(captured, expected, atol=0, rtol=0)
