"""The check that a job makes before it uses a kernel: sound kernels pass with room to spare, and faulty ones fail."""

import pytest
import torch

from robust_attention.hardware import PRECISIONS, allowing_tf32
from robust_attention.ops.fourier import launch as fourier_launch
from robust_attention.ops.kernel_check.comparison import kernel_errors, tolerance
from robust_attention.ops.kernels.calls import KernelCall
from robust_attention.ops.rpc import launch as rpc_launch

pytest.importorskip("triton")

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
# Tokens, width, causal, padding and dropout: DeiT, the language model, Segmenter's decoder, and the widest head.
REAL_CALLS = (197, 64), (256, 16, True), (1174, 64, False, False, 0.1), (70, 128, True, True, 0.1)


@pytest.mark.parametrize("operator", ["RPC", "Fourier"])
@pytest.mark.parametrize(
    ("precision", "shape"),
    [
        ("bf16-mixed", (21, 8, True, True, 0.25)),
        ("32-true", (1, 8)),
        *(pytest.param("bf16-mixed", shape, marks=pytest.mark.gpu) for shape in REAL_CALLS),
        *(pytest.param(name, REAL_CALLS[0], marks=pytest.mark.gpu) for name in ("32-true", "tf32", "16-mixed")),
    ],
    ids=str,
)
def test_a_sound_kernel_stays_within_half_of_the_tolerance(operator, precision, shape):
    call, state = KernelCall(operator, PRECISIONS[precision], 1, *shape), torch.get_rng_state()
    with allowing_tf32(precision == "tf32"):
        assert max(kernel_errors(call, DEVICE).values()) < tolerance(call.dtype) / 2
    assert torch.equal(torch.get_rng_state(), state)


def spoil(monkeypatch, launcher, function, index, change):
    """After the launch, changes one of its arguments in place."""
    sound = getattr(launcher, function)

    def faulty(*arguments):
        sound(*arguments)
        change(arguments[index])

    monkeypatch.setattr(launcher, function, faulty)


@pytest.mark.parametrize(
    ("operator", "fault", "shows_in"),
    [
        ("RPC", (rpc_launch, "forward", 6, lambda out: out[:, :, -1].zero_()), "output"),
        ("RPC", (rpc_launch, "backward", -3, lambda grad: grad[0, 0, 0, 0].fill_(torch.nan)), "gradient of k"),
        ("RPC", (rpc_launch, "threshold_backward", -1, torch.Tensor.zero_), "threshold's gradient of k"),
        ("Fourier", (fourier_launch, "backward", -3, lambda grad: grad.mul_(1.1)), "gradient of q"),
    ],
    ids=["last row lost", "one NaN", "threshold's gradient lost", "gradient a tenth too large"],
)
def test_a_fault_is_beyond_the_tolerance(monkeypatch, operator, fault, shows_in):
    spoil(monkeypatch, *fault)
    assert kernel_errors(KernelCall(operator, torch.bfloat16, 1, 9, 16), DEVICE)[shows_in] > tolerance(torch.bfloat16)


def test_a_kernel_that_drops_nothing_is_beyond_the_tolerance(monkeypatch):
    monkeypatch.setattr(rpc_launch.Masks, "settings", lambda masks, last=True: {"CAUSAL": False, "DROPOUT": 0.0})
    call = KernelCall("RPC", torch.bfloat16, 1, 16, 16, dropout=0.5)
    assert kernel_errors(call, DEVICE)["output"] > tolerance(call.dtype)
