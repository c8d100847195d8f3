"""Device bugs that every test on a CPU passes. The simulated GPU must stop at each, with CUDA's complaint."""

import pytest
import torch

from tests.simulated_gpu.tiny_tasks import REFERENCE, tiny_task

pytestmark = pytest.mark.slow


def tensor_left_on_the_cpu(monkeypatch):
    def sinusoids(positions, width):
        return torch.zeros(len(positions), width)

    monkeypatch.setattr("robust_attention.models.decoder.sinusoids", sinusoids)


def generator_of_the_cpu(monkeypatch):
    def uniform(target):
        return torch.rand(target.images.shape, device=target.images.device, generator=torch.Generator())

    monkeypatch.setattr("robust_attention.robustness.attacks.runner.Target.uniform", uniform)


def numpy_without_cpu(monkeypatch):
    def validation_step(module, batch, batch_idx):
        batch[1].numpy()

    monkeypatch.setattr("robust_attention.tasks.classification.ClassificationModule.validation_step", validation_step)


@pytest.mark.parametrize(
    ("bug", "task", "overrides", "message"),
    [
        (tensor_left_on_the_cpu, "wikitext103", [], "on the same device, but found ['cpu', 'cuda:0'], in aten.add"),
        (generator_of_the_cpu, "digits", ["suite=noise"], "for generator but found 'cpu', in aten.rand"),
        (numpy_without_cpu, "digits", [], "can't convert cuda:0 device type tensor to numpy"),
    ],
    ids=["cpu_tensor", "cpu_generator", "numpy"],
)
def test_a_bug_on_one_gpu_is_caught(simulated_gpu, bug, task, overrides, message):
    assert message in simulated_gpu.run("train", *tiny_task(task), REFERENCE, *overrides, patch=bug, code=1).stderr


def cpu_tensor_given_to_nccl(monkeypatch):
    def loss(module, batch):
        module.trainer.strategy.reduce(torch.zeros(1))

    monkeypatch.setattr("robust_attention.tasks.classification.ClassificationModule.loss", loss)


def first_gpu_used_by_every_rank(monkeypatch):
    def normalise(model, images):
        return images - torch.zeros(3, 1, 1, device="cuda:0")

    monkeypatch.setattr("robust_attention.models.classifier.ImageClassifier.normalise", normalise)


@pytest.mark.parametrize(
    ("bug", "message"),
    [
        (cpu_tensor_given_to_nccl, "NCCL's all_reduce got a tensor on cpu"),
        (first_gpu_used_by_every_rank, "on the same device, but found ['cuda:0', 'cuda:1'], in aten.sub"),
    ],
    ids=["nccl", "wrong_gpu"],
)
def test_a_bug_on_two_gpus_is_caught(simulated_gpu, bug, message):
    assert message in simulated_gpu.run("train", *tiny_task("digits"), REFERENCE, ranks=2, patch=bug, code=1).stderr
