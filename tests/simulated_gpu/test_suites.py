"""Every suite gives on the simulated GPU the scores that it gives on the CPU."""

import contextlib
import functools
from pathlib import Path

import pytest

from robust_attention.data.images.classes import imagenet_classes
from robust_attention.robustness.suites.base import suite_class, suite_names
from tests.cifar_layouts import cifar_c
from tests.commands import only_in_ci, run, suites
from tests.layouts import class_folders
from tests.simulated_gpu.fake_cuda import GPU_NAME
from tests.simulated_gpu.tiny_tasks import CLASSES, REFERENCE, TASKS, tiny_task

pytestmark = pytest.mark.slow

# What makes a suite short. One that is not named here runs with its defaults.
SHORT = {
    "autoattack": ["eps=1/2550"],  # So small that some images withstand it, and reach all four of its attacks.
    "cascade": ["steps=2", "targets=2", "eps=1/255"],
    "corruptions": ["corruptions=[contrast]", "severities=[1]"],
    "cw": ["steps=2", "searches=2"],
    "patch_corruption": ["shares=[0.5]"],
    "patch_fool": ["steps=2", "lr=0.01"],
    "cifar_c": ["severities=[1]"],
    "pgd": ["steps=2"],
    "sld": ["steps=2"],
    "spsa": ["steps=2", "probes=2"],
    "square": ["queries=4"],
}
# Attacks skip the images that a model gets wrong, so the classifiers have to learn something.
LEARNING = {
    "digits": ["batch_size=64", "trainer.max_steps=40", "optim.warmup_epochs=0"],
    "imagenet": ["data.val_split=train"],
}


def each_suite_once():
    """Tasks of one kind share their suites, which are run on the first of them."""
    cases = {}
    for task in sorted(TASKS, key=lambda task: task == "cifar10"):
        for name in suite_names(task):
            cases.setdefault(suite_class(name, task), (task, name))
    return list(cases.values())


@pytest.fixture(scope="module")
def checkpoint_of(simulated_gpu, tmp_path_factory):
    @functools.cache
    def train_on_the_cpu(task):
        with contextlib.chdir(tmp_path_factory.mktemp(task)):
            overrides = *tiny_task(task), "attention.iterations=2", *LEARNING.get(task, [])
            run("train", *overrides, "trainer.accelerator=cpu", run_dir="run")
            return Path("run").absolute()

    return train_on_the_cpu


def published_data(suite):
    """A few images in the layout of a published test set, as the option that names them."""
    if suite in ("imagenet_a", "imagenet_r", "imagenet_o"):
        class_folders(Path("published"), imagenet_classes(suite[-1])[:2])
    elif suite == "imagenet_sketch":
        class_folders(Path("published"), CLASSES)
    elif suite == "imagenet_v2":
        class_folders(Path("published"), [str(imagenet_classes().index(name)) for name in CLASSES])
    elif suite == "imagenet_c":
        class_folders(Path("published/fog/1"), CLASSES, size=(224, 224))
    elif suite == "cifar_c":
        cifar_c("published")
    elif suite == "advglue":
        Path("published").write_text('{"sst2": [{"sentence": "good film", "label": 1}]}')
    else:
        return []
    return ["root=published"]


def shorten_autoattack(monkeypatch):
    """Its standard version has no option for the number of steps."""
    from pyautoattack import AutoAttack

    whole = AutoAttack.run_standard_evaluation

    def short(attack, *args, **kwargs):
        attack.apgd.n_iter = attack.apgd_targeted.n_iter = attack.fab.n_iter = attack.square.n_queries = 3
        attack.apgd_targeted.n_target_classes = attack.fab.n_target_classes = 1
        return whole(attack, *args, **kwargs)

    monkeypatch.setattr(AutoAttack, "run_standard_evaluation", short)


def assert_scores_as_on_the_cpu(simulated_gpu, checkpoint, suite, options, **simulation):
    overrides = f"checkpoint={checkpoint}", f"suite={suite}", REFERENCE, "data.workers=0"
    overrides += tuple(f"suites.{suite}.{option}" for option in options)
    simulated_gpu.run("eval", *overrides, run_dir="gpu", **simulation)
    run("eval", *overrides, "trainer.accelerator=cpu", run_dir="cpu")
    found, expected = suites("gpu")[suite], suites("cpu")[suite]
    assert found["environment"]["hardware"] == GPU_NAME
    assert (found["samples"], found["protocol"]) == (expected["samples"], expected["protocol"])
    assert found["metrics"] == pytest.approx(expected["metrics"], rel=1e-3, abs=0.05)
    return found


# One suite for each kind of cell, and each attack or distortion with tensor code of its own.
EVERYDAY = [
    *(("digits", name) for name in ("clean", "pgd", "cascade", "spsa", "sld", "patch_fool", "patch_corruption")),
    *(("ade20k", "fgsm"), ("imagenet", "imagenet_o"), ("wikitext103", "clean"), ("text_classification", "deepwordbug")),
]


@pytest.mark.parametrize(("task", "suite"), only_in_ci(each_suite_once(), EVERYDAY))
def test_a_suite_scores_as_on_the_cpu(simulated_gpu, checkpoint_of, monkeypatch, task, suite):
    patch = None
    if suite == "autoattack":
        pytest.importorskip("pyautoattack")
        patch = shorten_autoattack
        shorten_autoattack(monkeypatch)
    options = f"samples={1 if task == 'ade20k' else 8}", *SHORT.get(suite, []), *published_data(suite)
    found = assert_scores_as_on_the_cpu(simulated_gpu, checkpoint_of(task), suite, options, patch=patch)
    if task == "digits":
        assert found["metrics"]["top1"] > 0


def test_an_attack_on_two_gpus_transfers_from_a_second_model(simulated_gpu, checkpoint_of):
    run("train", *tiny_task("digits"), "attention=softmax", "trainer.accelerator=cpu", run_dir="source")
    options = "samples=9", "steps=2", "protocol=normalised", "source=source"
    assert_scores_as_on_the_cpu(simulated_gpu, checkpoint_of("digits"), "pgd", options, ranks=2)


def test_segmentation_on_two_gpus_averages_scales_and_flips(simulated_gpu, checkpoint_of):
    options = "samples=2", "scales=[1,1.25]", "flip=true"
    assert_scores_as_on_the_cpu(simulated_gpu, checkpoint_of("ade20k"), "clean", options, ranks=2)


def test_the_torch_generator_corrupts_on_the_gpu_as_on_the_cpu(simulated_gpu, checkpoint_of):
    options = "samples=3", "generator=torch", "severities=[5]"
    assert_scores_as_on_the_cpu(simulated_gpu, checkpoint_of("digits"), "corruptions", options)
