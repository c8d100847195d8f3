"""The kernels on a GPU if there is one, and in Triton's interpreter otherwise."""

import math

import pytest
import torch

from robust_attention.models import VisionTransformer
from robust_attention.models.vit import ViTConfig
from robust_attention.ops import rpc_attention_with_shrinkage
from robust_attention.ops.kernels.schedules import Schedule, Tiles, forced
from robust_attention.ops.rpc import fused as rpc_fused
from robust_attention.ops.rpc import threshold as rpc_threshold
from tests.commands import only_in_ci
from tests.ops.accuracy import assert_accurate, draw, kernel, reference, with_gradients

pytest.importorskip("triton")

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DTYPES = [torch.float32, torch.float16, torch.bfloat16]
SEEDS = range(8)


ACTING = [(0.3, "pcp", 0.4), (0.6, "released", 1.5), (0.8, "pcp", 0.3)]


@pytest.mark.parametrize(
    ("dtype", "std", "threshold", "lam"),
    only_in_ci(
        [(dtype, *case) for dtype in DTYPES for case in ACTING],
        [(dtype, *case) for dtype, case in zip(DTYPES, ACTING, strict=True)],
    ),
    ids=str,
)
def test_accuracy_with_shrinkage_acting(dtype, std, threshold, lam):
    inputs = draw((1, 1, 17, 48), std, SEEDS, dtype, DEVICE)
    options = {"iterations": 3, "lam": lam, "threshold": threshold}
    assert rpc_attention_with_shrinkage(*inputs[:2], **options, backend="reference")[1] > 0.02
    assert_accurate(inputs, **options)


@pytest.mark.parametrize(
    ("shape", "dtype", "options"),
    [
        ((1, 2, 1, 16), torch.float32, {}),
        ((1, 1, 33, 128), torch.float32, {"iterations": 2, "lam": 1.0}),
        ((1, 1, 17, 16), torch.float32, {"lam": math.inf}),
        ((1, 1, 17, 24), torch.float32, {"iterations": 1, "lam": 1.0}),
        ((1, 1, 65, 16), torch.float16, {"iterations": 2, "lam": 1.0}),
    ],
    ids=str,
)
def test_accuracy_on_awkward_sizes(shape, dtype, options):
    assert_accurate(draw(shape, 0.6, SEEDS, dtype, DEVICE), **options)


@pytest.mark.parametrize("options", [{"iterations": 3}, {"iterations": 1}, {"iterations": 2, "causal": True}], ids=str)
def test_the_resident_schedule_gives_the_stepped_ones_bits(options):
    inputs, results = draw((1, 2, 35, 16), device=DEVICE), []
    for resident in (False, True):
        with forced(Schedule(Tiles(32, 32), Tiles(32, 16), resident)):
            results.append([*with_gradients(kernel, *inputs, lam=0.3, **options), kernel(*inputs[:2], **options)])
    torch.testing.assert_close(*results, atol=0, rtol=0)


@pytest.mark.long
def test_a_deit_head():
    inputs = draw((1, 1, 197, 64), 0.4, device=DEVICE)
    ours, exact = with_gradients(kernel, *inputs, lam=1.0), with_gradients(reference, *inputs, lam=1.0)
    torch.testing.assert_close(ours, exact, atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("lam", [4.0, math.inf])
@pytest.mark.parametrize("threshold", ["released", "pcp"])
@pytest.mark.parametrize("attend", [kernel, reference])
def test_zero_keys_stay_finite(attend, threshold, lam):
    results = with_gradients(attend, *draw((1, 1, 5, 16), 0.0, device=DEVICE), threshold=threshold, lam=lam)
    assert all(result.isfinite().all() for result in results)


def test_strided_inputs_give_the_same_results():
    k, v, upstream = draw((2, 2, 9, 16), device=DEVICE)
    projected = torch.stack([k, v]).permute(1, 3, 0, 2, 4).contiguous().permute(2, 0, 3, 1, 4)
    expected = with_gradients(kernel, k, v, upstream, iterations=2, lam=0.5)
    for inputs in [(*projected, upstream), (k.mT.contiguous().mT, v, upstream.mT.contiguous().mT)]:
        assert not inputs[0].is_contiguous()
        torch.testing.assert_close(with_gradients(kernel, *inputs, iterations=2, lam=0.5), expected)


def test_inference_gives_the_same_output_and_share():
    k, v, _ = draw((1, 2, 20, 16), device=DEVICE)
    results = [rpc_attention_with_shrinkage(k, v, lam=0.5, backend=name) for name in ("triton", "reference")]
    assert results[0][1] > 0
    torch.testing.assert_close(*results, atol=1e-5, rtol=1e-5)


def test_the_operator_is_registered_correctly():
    k, v, _ = draw((1, 1, 5, 16), device=DEVICE)
    arguments = k.requires_grad_(), v.requires_grad_(), torch.ones(1, 1, 5, device=DEVICE, requires_grad=True), 2, True
    masks = True, torch.arange(5, device=DEVICE)[None] == 0, 0.5, torch.tensor([7], device=DEVICE)
    assert set(torch.library.opcheck(rpc_fused.rpc_forward, (*arguments, *masks)).values()) == {"SUCCESS"}
    threshold = k, 0.5, True, *masks[:2]
    assert set(torch.library.opcheck(rpc_threshold.threshold_forward, threshold).values()) == {"SUCCESS"}


def _small_model(backend):
    torch.manual_seed(0)
    shape = ViTConfig(image_size=16, patch_size=8, width=32, depth=2, heads=2, drop_path=0, init="torch")
    attention = {"name": "rpc", "iterations": 2, "lam": 0.5, "backend": backend}
    return VisionTransformer(shape, 3, attention).to(DEVICE)


@pytest.mark.parametrize("backend", ["triton", "reference"])
def test_a_block_compiles_as_one_graph(backend):
    block, x = _small_model(backend).blocks[0], torch.randn(1, 5, 32, device=DEVICE, requires_grad=True)
    compiled = torch.compile(block, fullgraph=True, backend="inductor" if DEVICE == "cuda" else "aot_eager")
    outputs = [attended.output for attended, _ in (compiled(x), block(x))]
    torch.testing.assert_close(*[(out, *torch.autograd.grad(out.sum(), x)) for out in outputs], atol=1e-4, rtol=1e-4)


def test_both_back_ends_train_to_the_same_losses():
    images, labels = torch.randn(3, 3, 16, 16, generator=torch.Generator().manual_seed(1)), torch.arange(3)
    curves = []
    for backend in ("triton", "reference"):
        model = _small_model(backend)
        optimiser = torch.optim.SGD(model.parameters(), lr=0.05)
        curves.append([])
        for _ in range(6):
            loss = torch.nn.functional.cross_entropy(model(images.to(DEVICE)), labels.to(DEVICE))
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            curves[-1].append(loss.item())
    assert curves[0][-1] < 0.7 * curves[0][0]
    assert curves[0] == pytest.approx(curves[1], rel=1e-4)
