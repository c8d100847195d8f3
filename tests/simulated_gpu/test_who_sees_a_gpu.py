"""On a machine with a GPU, tests/conftest.py shows it only to the tests that ask for it."""

from functools import partial
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

TESTS = """
import os

import pytest
import torch

from robust_attention.training.devices import find_devices


def chosen_by_auto():
    return find_devices({"accelerator": "auto", "devices": 1}).device.type


@pytest.fixture(scope="module")
def chosen_in_a_fixture():
    return chosen_by_auto()


def test_plain(chosen_in_a_fixture):
    assert (chosen_in_a_fixture, chosen_by_auto(), os.environ["CUDA_VISIBLE_DEVICES"]) == ("cpu", "cpu", "")


@pytest.mark.gpu
def test_marked():
    assert chosen_by_auto() == "cuda"
    assert os.environ["CUDA_VISIBLE_DEVICES"] != ""


def test_with_the_fixture(device):
    assert device.type == "cuda" and torch.cuda.is_available()
"""


def test_only_the_tests_that_ask_for_a_gpu_see_it(simulated_gpu):
    Path("test_inner.py").write_text(TESTS)
    options = ["-p", "tests.conftest", "-o", "markers=gpu", "--basetemp=inner"]
    result = simulated_gpu.call(partial(pytest.main, ["test_inner.py", *options]))
    assert " 3 passed" in result.stdout
    assert result.value == pytest.ExitCode.OK
