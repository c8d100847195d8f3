"""timm's optimisers and schedules, chosen independently."""

import math
import signal

import pytest
import torch

from robust_attention.runs.exports import state_hash
from robust_attention.tasks.classification import ClassificationModule
from robust_attention.training.optimizer import OptimizerConfig
from tests.commands import TINY, mistake, read, run, stored

SHORT = *TINY, "trainer.max_steps=4", "trainer.limit_val_batches=1", "suites.clean.samples=2"


def rates(**options):
    """At the steps 0, 25, 50 and 90 of 100, at ten an epoch."""
    config = OptimizerConfig(lr=1, reference_batch=None, warmup_epochs=0, min_lr=0, **options).resolved()
    optimiser = config.build(torch.nn.Linear(2, 2), (), 1)
    schedule, found = config.build_schedule(optimiser, 10, 100), []
    for step in (0, 25, 50, 90):
        schedule.step_update(step)
        found.append(optimiser.param_groups[0]["lr"])
    return found


COSINE = [(1 + math.cos(math.pi * share)) / 2 for share in (0, 0.25, 0.5, 0.9)]
POLY = [(1 - share) ** 0.9 for share in (0, 0.25, 0.5, 0.9)]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, COSINE),
        ({"name": "lamb"}, COSINE),
        ({"name": "sgd"}, POLY),
        ({"name": "sgd", "schedule": "cosine"}, COSINE),
        ({"schedule": "poly"}, POLY),
        ({"schedule": "constant"}, [1, 1, 1, 1]),
        ({"schedule": "step", "decay_epochs": 4, "decay_rate": 0.5}, [1, 1, 0.5, 0.25]),
        ({"schedule": "multistep", "decay_milestones": [2, 8]}, [1, 0.1, 0.1, 0.01]),
        ({"schedule": "wsd"}, [1, 1, 1, 1 - 0.5**0.5]),
    ],
)
def test_the_rate_follows_the_chosen_schedule(options, expected):
    assert rates(**options) == pytest.approx(expected)


def test_spelling_a_default_out_finds_the_same_run():
    assert "Optimiser: sgd, with the poly schedule" in run("train", *SHORT, "+optim.name=sgd")
    for same in (["optim.name=sgd", "optim.schedule=poly"], ["+optim.name=sgd", "~optim.betas", "~optim.eps"]):
        assert "is not trained again" in run("train", *SHORT, *same)
    assert "Optimiser: adamw" in run("train", *SHORT)
    assert "is not trained again" in run("train", *SHORT, "optim.name=adamw", "optim.schedule=cosine")


@pytest.mark.parametrize("name", ["lamb", "lion", "adan", "muon"])
def test_a_run_resumes_exactly_with_any_optimiser(monkeypatch, name):
    options = *SHORT, f"optim.name={name}", "optim.schedule=tanh"
    run("train", *options, run_dir="unbroken")
    loss = ClassificationModule.loss
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(ClassificationModule, "loss", lambda *both: signal.raise_signal(signal.SIGTERM) or loss(*both))
        run("train", *options, run_dir="run")
    assert "resuming from step 1" in run("train", *options, run_dir="run")
    assert state_hash(stored("run")["state_dict"]) == state_hash(stored("unbroken")["state_dict"])
    assert read("run/status.json")["settings"]["optim"]["name"] == name


def test_an_optimisers_other_arguments_reach_it():
    run("train", *SHORT, "optim.kwargs.amsgrad=true", run_dir="run")
    assert stored("run")["optimizer_states"][0]["param_groups"][0]["amsgrad"]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("optim.name=adamww", "try adamw"),
        ("optim.name=adahessian", "second derivatives"),
        ("optim.name=fusedlamb", "timm cannot build"),
        ("optim.schedule=plateau", "choose from cosine"),
        ("optim.momentum=0.5", "adamw has no momentum"),
        ("optim.name=sgd optim.eps=0.1", "sgd has no eps"),
        ("optim.power=2", "set optim.schedule=poly"),
        ("optim.schedule=step optim.min_lr=0.001", "has no min_lr"),
        ("optim.betas=[0.9]", "give 2 numbers"),
        ("optim.kwargs.nothing=1", "check optim.kwargs"),
    ],
)
def test_an_option_that_cannot_apply_is_refused(overrides, message):
    assert message in mistake("train", *SHORT, *overrides.split())
