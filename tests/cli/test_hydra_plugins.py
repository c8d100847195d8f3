"""Hydra's own sweepers and launchers."""

import threading
from pathlib import Path

import pytest
import torch
import yaml

from robust_attention.launch.local import on_a_free_gpu
from tests.commands import TINY, first_in_ci, mistake, read, run, run_process

SHORT = *TINY, "trainer.max_steps=3", "suites.clean.samples=4"


def test_optuna_tunes_the_validation_metric_on_a_holdout():
    printed = run("train", *SHORT, "hparams_search=optuna", "hydra.sweeper.n_trials=3")
    results = [read(file) for file in Path("runs/digits").glob("*/seed0/results.json")]
    assert [one["settings"]["data"]["holdout"] for one in results] == [0.1] * 3
    (file,) = Path("runs/.sweeps").glob("*/optimization_results.yaml")
    best = max(one["training"]["history"][-1]["val/top1"] for one in results)
    assert yaml.safe_load(file.read_text())["best_value"] == best
    assert f"Best value: {best}" in printed


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("hydra.sweeper.direction=minimize", "set hydra.sweeper.direction=maximize"),
        ("hydra/launcher=slurm", "with hydra/launcher=joblib"),
        ("batch_size=0", "batch_size is 0"),
    ],
)
def test_a_search_that_cannot_work_ends_before_its_first_trial(override, message):
    assert message in mistake("train", *SHORT, "hparams_search=optuna", override)
    assert not Path("runs/digits").exists()


def test_a_search_whose_trials_all_fail_says_so(capsys):
    with pytest.raises(SystemExit):
        run("train", *SHORT, "hparams_search=optuna", "hydra.sweeper.n_trials=2", "batch_size=100000")
    assert "error: Every trial failed" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("workers", first_in_ci([0, 1]))
def test_joblib_runs_a_sweeps_jobs_side_by_side(workers):
    options = "hydra/launcher=joblib", "hydra.launcher.n_jobs=2", f"data.workers={workers}"
    run_process("train", "-m", *SHORT, *options, "seed=0,1")
    assert "2 done" in run("status")


def test_jobs_side_by_side_each_hold_a_gpu_and_a_further_one_waits(monkeypatch, tmp_path):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    config, taken = {"trainer": {"accelerator": "auto", "devices": 1}}, []

    def third_job():
        with on_a_free_gpu(config, tmp_path) as own:
            taken.append(own["trainer"]["devices"])

    with on_a_free_gpu(config, tmp_path) as first:
        with on_a_free_gpu(config, tmp_path) as second:
            (waiting := threading.Thread(target=third_job)).start()
            waiting.join(1)
            assert not taken
        waiting.join()
    assert [first["trainer"]["devices"], second["trainer"]["devices"], *taken] == [[0], [1], [1]]
