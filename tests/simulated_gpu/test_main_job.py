"""`task=imagenet attention=rpc` in bf16 on the fused kernel: it trains, is stopped, resumes and is scored."""

import contextlib
import os
import signal
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

from robust_attention.training.module import TaskModule
from tests.commands import first_in_ci, read, stored, suites
from tests.layouts import link_folders
from tests.simulated_gpu.client import Result
from tests.simulated_gpu.fake_cuda import GPU_NAME
from tests.simulated_gpu.tiny_tasks import REFERENCE, tiny_task

pytestmark = pytest.mark.slow


class MainJob(NamedTuple):
    ranks: int
    overrides: tuple[str, ...]
    folder: Path
    result: Result


def link_photos(samples, root):
    """Two training images and a validation image of each of three classes."""
    for split, count in (("train", 2), ("val", 1)):
        for folder in sorted((samples / "tiny_imagenet_10" / split).iterdir())[:3]:
            link_folders(root / split, [(file, folder.name) for file in sorted(folder.iterdir())[:count]])
    return root


@pytest.fixture(scope="module", params=first_in_ci([2, 1]), ids=["two_ranks", "one_rank"])
def uninterrupted(request, simulated_gpu, tmp_path_factory):
    ranks, folder = request.param, tmp_path_factory.mktemp("main_job")
    with contextlib.chdir(folder):
        overrides = *tiny_task("imagenet"), "attention=rpc", "attention.iterations=2", "ema.enabled=true"
        # A rate at which three steps move the weights, and dropout, which draws from the GPU's generator.
        overrides += "optim.warmup_epochs=0", "optim.reference_batch=null", "model.dropout=0.1"
        if os.environ.get("ROBUST_ATTENTION_SAMPLES"):
            overrides += (f"data.root={link_photos(request.getfixturevalue('sample_data'), folder / 'photos')}",)
        result = simulated_gpu.run("train", *overrides, ranks=ranks, run_dir="run")
    return MainJob(ranks, overrides, folder / "run", result)


def test_it_trains_in_bf16_on_the_kernel_and_is_scored(uninterrupted):
    result, progress = uninterrupted.result, stored(uninterrupted.folder)["progress"]
    assert f"bf16-mixed on {GPU_NAME}" in result.stdout
    assert any(torch.bfloat16 in launch.dtypes for launch in result.launches)
    assert result.stderr == ""
    assert (progress["step"], progress["hardware"]) == (3, f"{uninterrupted.ranks} × {GPU_NAME}")
    clean = suites(uninterrupted.folder)["clean"]
    assert (clean["samples"], clean["environment"]["hardware"]) == (2, GPU_NAME)
    assert "triton" in clean["environment"]["attention"][0]


def send_sigterm_in_the_first_step(monkeypatch):
    """To the last rank only, which has to tell the others."""
    training_step = TaskModule.training_step

    def signalled_step(module, *args):
        if module.global_rank == module.trainer.world_size - 1:
            signal.raise_signal(signal.SIGTERM)
        return training_step(module, *args)

    monkeypatch.setattr(TaskModule, "training_step", signalled_step)


def test_it_stops_at_a_signal_and_resumes_to_bitwise_identical_weights(simulated_gpu, uninterrupted):
    ranks, overrides = uninterrupted.ranks, (*uninterrupted.overrides, "run_dir=run")
    simulated_gpu.run("train", *overrides, ranks=ranks, patch=send_sigterm_in_the_first_step, code=128 + signal.SIGTERM)
    stopped = stored("run")
    assert (read("run/status.json")["state"], stopped["global_step"]) == ("stopped", 1)

    assert "from step 1" in simulated_gpu.run("train", *overrides, ranks=ranks).stdout
    resumed, expected = stored("run"), stored(uninterrupted.folder)
    for key in ("state_dict", "ema_state_dict"):
        torch.testing.assert_close(resumed[key], expected[key], atol=0, rtol=0)
    assert not torch.equal(resumed["state_dict"]["head.weight"], stopped["state_dict"]["head.weight"])
    assert suites("run")["clean"]["metrics"] == suites(uninterrupted.folder)["clean"]["metrics"]


def test_the_kernel_trains_as_the_reference_does(simulated_gpu, uninterrupted):
    result = simulated_gpu.run("train", *uninterrupted.overrides, REFERENCE, ranks=uninterrupted.ranks, run_dir="run")
    assert result.launches == []
    # Adam's first moment is a mean of the gradients, which its steps would hide by normalising them.
    found, expected = (stored(folder)["optimizer_states"][0]["state"] for folder in (uninterrupted.folder, "run"))
    for index, moments in expected.items():
        assert (found[index]["exp_avg"] - moments["exp_avg"]).norm() <= 0.05 * moments["exp_avg"].norm(), index


def test_eval_attacks_it_through_the_kernel_in_bf16(simulated_gpu, uninterrupted):
    overrides = f"checkpoint={uninterrupted.folder}", "suite=fgsm", "suites.fgsm.samples=2", "data.workers=0"
    result = simulated_gpu.run("eval", *overrides, "trainer.precision=bf16", ranks=uninterrupted.ranks, run_dir="run")
    assert any(torch.bfloat16 in launch.dtypes for launch in result.launches)
    fgsm = suites("run")["fgsm"]
    assert (fgsm["samples"], fgsm["protocol"]["autocast"]) == (2, "bfloat16")
    assert [cell["zero_gradients"] for cell in fgsm["cells"].values() if not cell.get("reference")] == [0]
