"""A user's own backbone, task, callback and module run on the simulated GPU."""

from pathlib import Path

import pytest
import torch

from robust_attention import evaluate
from tests.commands import CHECKOUT, stored, suites
from tests.hf_models import glue_folder, saved
from tests.layouts import class_folders
from tests.simulated_gpu.fake_cuda import GPU_NAME
from tests.simulated_gpu.tiny_tasks import REFERENCE, tiny_task

pytestmark = pytest.mark.slow

SHORT = "batch_size=4", "trainer.max_steps=2", "trainer.limit_val_batches=1", "suites.clean.samples=4", "data.workers=0"
SIZES = {"embed_dim": 16, "depth": 2, "num_heads": 1, "patch_size": 14}
JOBS = {
    "timm": (
        *("model=timm", "model.name=deit3_small_patch16_224", "model.image_size=28", "attention=rpc", REFERENCE),
        *(f"model.kwargs.{key}={value}" for key, value in SIZES.items()),
    ),
    "task": (f"plugins={CHECKOUT / 'examples/majority.py'}", "task=majority", "data.train_size=16", REFERENCE),
}


@pytest.mark.parametrize("job", JOBS)
def test_it_trains_and_is_scored(simulated_gpu, job):
    simulated_gpu.run("train", *JOBS[job], *SHORT, run_dir="run")
    assert suites("run")["clean"]["environment"]["hardware"] == GPU_NAME


def test_early_stopping_reads_the_gpus_metrics(simulated_gpu):
    early = {"_target_": "lightning.pytorch.callbacks.EarlyStopping", "monitor": "val/loss", "patience": 1}
    callback = [f"+callbacks.early.{key}={value}" for key, value in (early | {"min_delta": 100}).items()]
    job = *tiny_task("digits"), REFERENCE, "trainer.limit_train_batches=1", "trainer.max_steps=9"
    simulated_gpu.run("train", *job, *callback, run_dir="run")
    assert stored("run")["global_step"] == 2
    assert suites("run")["clean"]["environment"]["hardware"] == GPU_NAME


def score_a_module():
    module = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3 * 8 * 8, 10))
    options = "task=digits", "suite=fgsm", "suites.fgsm.samples=4", "data.workers=0", "run_dir=run"
    evaluate(module, *options, classes=list("0123456789"), image_size=8)
    return module[1].weight.device.type


def test_a_module_is_scored_on_the_gpu_and_comes_back(simulated_gpu):
    assert simulated_gpu.call(score_a_module).value == "cpu"
    assert suites("run")["fgsm"]["environment"]["hardware"] == GPU_NAME


def test_a_hugging_face_classifier_is_fine_tuned_and_attacked(simulated_gpu):
    job = "task=text_classification", f"data.root={glue_folder('sst')}", f"init_from={saved('parent', 'bert')}"
    simulated_gpu.run("train", *job, "data.max_tokens=16", "attention=rpc", REFERENCE, *SHORT, run_dir="run")
    simulated_gpu.run("eval", "suite=deepwordbug", "suites.deepwordbug.samples=4", "attention=pro", checkpoint="run")
    assert suites(next(Path("run/swaps").iterdir()))["deepwordbug"]["environment"]["hardware"] == GPU_NAME


@pytest.mark.parametrize("kind", ["vit", "llama"])
def test_a_hugging_face_model_is_swapped_and_scored(simulated_gpu, kind):
    if kind == "vit":
        checkpoint = saved("model", kind, "AutoModelForImageClassification", num_labels=10)
        class_folders(Path("images/val"), ["0", "1"])
        options = "data.root=images", "suite=fgsm", "suites.fgsm.source=unchanged"
    else:
        checkpoint, options = saved("model", kind, "AutoModelForCausalLM"), ("data.root=.",)
        Path("test.txt").write_text("the film was good\n" * 20)
    simulated_gpu.run("eval", *options, "attention=pid", "data.workers=0", checkpoint=checkpoint, run_dir="run")
    (summary,) = suites(next(Path("run/swaps").iterdir())).values()
    assert summary["environment"]["hardware"] == GPU_NAME
