"""Every task, variant and pipeline trains on the simulated GPU, and its step never makes the host wait."""

import math
import re

import pytest
import torch

from robust_attention.attention import variant_names
from robust_attention.attention.registry import variant_class, variant_options
from robust_attention.data.images import STREAMING_PIPELINES
from robust_attention.training.module import TaskModule
from tests.commands import curves, first_in_ci, stored, suites
from tests.simulated_gpu.fake_cuda import GPU_NAME
from tests.simulated_gpu.fake_tensors import state
from tests.simulated_gpu.tiny_tasks import REFERENCE, TASKS, tiny_task

pytestmark = pytest.mark.slow


def mark_steps(monkeypatch):
    """Puts "step <n>" among the syncs, where that step starts."""
    start = TaskModule.on_train_batch_start

    def marked_start(module, *args):
        state.syncs.append(f"step {module.global_step}")
        start(module, *args)

    monkeypatch.setattr(TaskModule, "on_train_batch_start", marked_start)


def syncs_of_a_step(result):
    """From the start of the second step to that of the third, so with the transfer of a batch and all callbacks."""
    return result.syncs[result.syncs.index("step 1") + 1 : result.syncs.index("step 2")]


def train(simulated_gpu, task, *overrides, patch=mark_steps, **options):
    """Trains and scores a tiny task, and checks that both took place on the GPU and gave finite numbers."""
    result = simulated_gpu.run("train", *tiny_task(task), *overrides, run_dir="run", patch=patch, **options)
    checkpoint, clean = stored("run"), suites("run")["clean"]
    assert checkpoint["global_step"] == 3
    assert checkpoint["progress"]["hardware"] == f"{options.get('ranks', 1)} × {GPU_NAME}"
    assert clean["environment"]["hardware"] == GPU_NAME
    assert all(weight.isfinite().all() for weight in checkpoint["state_dict"].values())
    assert all(map(math.isfinite, [*checkpoint["progress"]["history"][-1].values(), *clean["metrics"].values()]))
    return result


def all_tasks(long):
    return [pytest.param(task, marks=pytest.mark.long if task in long else ()) for task in TASKS]


@pytest.mark.parametrize("task", all_tasks(long=["ade20k", "cifar10", "digits", "text_classification"]))
def test_a_tasks_default_step_takes_the_kernel_in_bf16_and_never_syncs(simulated_gpu, task):
    # Segmenter's decoder has a token for each class, which would take the interpreter half a minute.
    only_encoder = ["attention.decoder_layers=[]"] if task == "ade20k" else []
    result = train(simulated_gpu, task, "attention.iterations=1", *only_encoder)
    assert any(torch.bfloat16 in launch.dtypes for launch in result.launches)
    assert stored("run")["optimizer_states"][0]["param_groups"][0]["fused"]
    assert syncs_of_a_step(result) == []


def read_the_loss_in_each_step(monkeypatch):
    training_step = TaskModule.training_step

    def reading_step(module, *args):
        outputs = training_step(module, *args)
        outputs["loss"].item()
        return outputs

    mark_steps(monkeypatch)
    monkeypatch.setattr(TaskModule, "training_step", reading_step)


def test_a_planted_sync_is_found(simulated_gpu):
    (sync,) = syncs_of_a_step(train(simulated_gpu, "digits", REFERENCE, patch=read_the_loss_in_each_step))
    assert sync.startswith(f"_local_scalar_dense at {__name__}:")


@pytest.mark.parametrize("task", all_tasks(long=["digits", "imagenet", "cifar10"]))
def test_a_step_on_two_gpus_never_syncs(simulated_gpu, task):
    assert syncs_of_a_step(train(simulated_gpu, task, REFERENCE, ranks=2)) == []


def forbid_side_streams(monkeypatch):
    monkeypatch.setattr(torch.cuda, "Stream", lambda *_: pytest.exit("A side stream was made."))


def test_ddp_is_built_on_the_stream_that_trains(simulated_gpu):
    train(simulated_gpu, "digits", REFERENCE, ranks=2, patch=forbid_side_streams)


def has_kernel(variant):
    return "backend" in variant_options(variant_class(variant))


@pytest.mark.parametrize("task", first_in_ci(["wikitext103", "imagenet"]))
@pytest.mark.parametrize("variant", variant_names())
def test_a_variant_trains_without_a_sync(simulated_gpu, variant, task):
    backend = [REFERENCE] if has_kernel(variant) else []
    result = train(simulated_gpu, task, f"attention={variant}", *backend)
    assert stored("run")["run"]["settings"]["attention"]["name"] == variant
    assert syncs_of_a_step(result) == []


# The tasks' defaults take RPC's kernel.
@pytest.mark.parametrize("variant", [name for name in variant_names() if has_kernel(name) and name != "rpc"])
def test_a_variant_takes_its_kernel_without_a_sync(simulated_gpu, variant):
    result = train(simulated_gpu, "imagenet", f"attention={variant}", "attention.layers=[0]")
    assert any(torch.bfloat16 in launch.dtypes for launch in result.launches)
    assert syncs_of_a_step(result) == []


@pytest.mark.parametrize("workers", first_in_ci([0, 1]))
@pytest.mark.parametrize("pipeline", STREAMING_PIPELINES)
def test_a_pipeline_feeds_the_gpu(simulated_gpu, pipeline, workers):
    options = f"data.pipeline={pipeline}", f"data.workers={workers}", "batch_size=4"
    result = train(simulated_gpu, "imagenet", REFERENCE, *options)
    assert stored("run")["progress"]["pipeline"] == pipeline
    assert "Pillow decodes" not in result.stderr  # That fallback would hide an error in decoding on the device.
    # The JPEG decoder has a stream of its own, for which the pipeline waits on purpose.
    expected = ["synchronize at robust_attention.data.images.pipelines"] if pipeline == "gpu" else []
    assert [re.sub(r":\d+$", "", sync) for sync in syncs_of_a_step(result)] == expected


@pytest.mark.parametrize("capability", [(9, 0), (7, 5)], ids=["bf16", "fp16"])
def test_adversarial_training_on_dirty_data_needs_no_sync(simulated_gpu, capability):
    options = "adversarial.eps=4/255", "adversarial.val_steps=1", "data.contamination=0.5", "data.label_noise=0.2"
    result = train(simulated_gpu, "cifar10", REFERENCE, *options, capability=capability)
    assert "val/robust_top1" in stored("run")["progress"]["history"][-1]
    assert [
        sync for sync in syncs_of_a_step(result) if "precision.amp" not in sync
    ] == []  # fp16's loss scaling has one.


def test_a_gpu_before_ampere_trains_in_fp16_on_the_reference(simulated_gpu):
    result = train(simulated_gpu, "imagenet", "trainer.gradient_clip_val=1", capability=(7, 5))
    assert f"16-mixed on {GPU_NAME}" in result.stdout
    assert stored("run")["MixedPrecision"]["scale"] > 1
    assert result.launches == []


def test_activation_checkpointing_replays_the_gpus_dropout(simulated_gpu):
    overrides = *tiny_task("imagenet"), REFERENCE, "model.dropout=0.2", "optim.warmup_epochs=0"
    simulated_gpu.run("train", *overrides, run_dir="plain")
    simulated_gpu.run("train", *overrides, "activation_checkpointing=true", run_dir="recomputed")
    torch.testing.assert_close(stored("recomputed")["state_dict"], stored("plain")["state_dict"], atol=0, rtol=0)


@pytest.mark.parametrize("task", ["imagenet", "wikitext103", "ade20k"])
def test_diagnostics_and_the_moving_average_work_on_the_gpu(simulated_gpu, task):
    result = train(simulated_gpu, task, REFERENCE, "diagnostics=true", "ema.enabled=true", "compile=false")
    assert any(column.startswith("diagnostics/layer0/") for column in curves("run")[0])
    assert stored("run")["ema_state_dict"].keys() == stored("run")["state_dict"].keys()
    assert syncs_of_a_step(result) == []
