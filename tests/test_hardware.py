"""TF32's switches, and the versions that a run records."""

import importlib.metadata

import pytest
import torch

from robust_attention import hardware

BACKENDS = torch.backends
SWITCHES = BACKENDS.cuda.matmul, BACKENDS.cudnn.conv


@pytest.mark.parametrize("allowed", [False, True])
@pytest.mark.parametrize("value", ["tf32", "ieee"])
@pytest.mark.parametrize("switch", [BACKENDS, BACKENDS.cudnn, *SWITCHES], ids=["all", "cudnn", "matmul", "conv"])
def test_tf32_is_switched_and_restored_whatever_the_caller_has_set(switch, value, allowed):
    with hardware.allowing_tf32(False):
        switch.fp32_precision = value
        before = [one.fp32_precision for one in (BACKENDS, *SWITCHES)]
        with hardware.allowing_tf32(allowed):
            assert [one.fp32_precision for one in SWITCHES] == ["tf32" if allowed else "ieee"] * 2
            assert (BACKENDS.cuda.matmul.allow_tf32, BACKENDS.cudnn.allow_tf32) == (allowed, allowed)
            assert torch.get_float32_matmul_precision() == ("high" if allowed else "highest")
        assert [one.fp32_precision for one in (BACKENDS, *SWITCHES)] == before
        switch.fp32_precision = "none"


def test_the_older_switches_are_restored():
    with hardware.allowing_tf32(False):
        torch.set_float32_matmul_precision("medium")
        with hardware.allowing_tf32(True):
            pass
        assert (torch.get_float32_matmul_precision(), BACKENDS.cudnn.allow_tf32) == ("medium", False)


def test_a_bare_checkout_knows_its_version(monkeypatch):
    installed = importlib.metadata.version("robust-attention")
    monkeypatch.setattr(hardware, "version", dict.fromkeys(hardware._PACKAGES, "1").__getitem__)
    assert hardware.environment(torch.device("cpu"))["versions"]["robust-attention"] == installed
