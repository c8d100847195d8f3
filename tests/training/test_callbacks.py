"""Callbacks and loggers that a config names by `_target_`."""

import csv
import signal
from pathlib import Path

import pytest

from robust_attention import load_model
from robust_attention.runs.exports import state_hash
from robust_attention.tasks.classification import ClassificationModule
from tests.commands import TINY, curves, mistake, read, run, stored, suites
from tests.processes import launch

SHORT = *TINY, "trainer.limit_train_batches=2", "trainer.limit_val_batches=1", "suites.clean.samples=8"
CALLBACKS = "lightning.pytorch.callbacks"
# No validation improves on the first by 1,000 points.
EARLY = (
    f"+callbacks.early._target_={CALLBACKS}.EarlyStopping",
    *(f"+callbacks.early.{option}" for option in ("monitor=val/top1", "mode=max", "min_delta=1000", "patience=3")),
)
OWN = """
from pathlib import Path
from lightning import Callback

class StopAt(Callback):
    def __init__(self, step):
        self.step = step

    def on_train_batch_end(self, trainer, module, *_):
        module.log("own/step", float(trainer.global_step))
        trainer.should_stop |= trainer.global_step == self.step

class Watcher(Callback):
    affects_weights = False

class Unsafe(Callback):
    def state_dict(self):
        return {"file": Path("x")}
"""


def test_a_run_that_early_stopping_ends_is_finished_and_scored():
    assert "A callback ended the run at step 8 of 50" in run("train", *SHORT, *EARLY, run_dir="run")
    assert [read("run/status.json")[key] for key in ("state", "step", "total_steps")] == ["finished", 8, 8]
    assert suites("run")["clean"]["weights"]["step"] == 8
    assert "is not trained again" in run("train", *SHORT, *EARLY, run_dir="run")
    assert "1 done" in run("status", "run")
    assert "Left out" not in run("report", "run", "--format=terminal")


@pytest.mark.parametrize("method", ["loss", "validation_step"])
def test_a_callbacks_state_survives_a_resume(monkeypatch, method):
    run("train", *SHORT, *EARLY, run_dir="unbroken")
    original = getattr(ClassificationModule, method)

    def signalled(module, *arguments):
        if module.global_step == 4:
            signal.raise_signal(signal.SIGTERM)
        return original(module, *arguments)

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(ClassificationModule, method, signalled)
        run("train", *SHORT, *EARLY, run_dir="run")
    assert read("run/status.json")["step"] < 8
    run("train", *SHORT, *EARLY, run_dir="run")
    assert stored("run")["global_step"] == 8
    assert state_hash(stored("run")["state_dict"]) == state_hash(stored("unbroken")["state_dict"])


@pytest.mark.slow
def test_two_ranks_stop_early_together():
    ended = launch("train", *SHORT, *EARLY, ranks=2, run_dir="run")
    assert ended.codes == [0, 0], ended.printed
    assert suites("run")["clean"]["weights"]["step"] == 8


def test_a_users_callback_may_stop_within_an_epoch_and_its_last_weights_are_validated():
    Path("own.py").write_text(OWN)
    options = "plugins=own.py", "+callbacks.stop._target_=own.StopAt", "+callbacks.stop.step=3"
    run("train", *SHORT, *options, "trainer.check_val_every_n_epoch=9", "trainer.log_every_n_steps=1", run_dir="run")
    assert [row["step"] for row in read("run/results.json")["training"]["history"]] == [3]
    assert any(row.get("own/step") for row in curves("run"))


def test_only_callbacks_that_may_change_the_weights_enter_the_hash():
    Path("own.py").write_text(OWN)
    quick = *SHORT, "trainer.max_steps=2", "plugins=own.py"
    watchers = f"+callbacks.lr._target_={CALLBACKS}.LearningRateMonitor", "+callbacks.own._target_=own.Watcher"
    run("train", *quick, *watchers)
    assert "is not trained again" in run("train", *quick)
    run("train", *quick, *EARLY)
    run("train", *quick, *EARLY, "callbacks.early.patience=4")
    assert len(list(Path("runs/digits").iterdir())) == 3
    assert "callbacks.early.patience=4" in run("report", "runs", "--format=terminal")


def test_a_model_checkpoint_monitors_our_metrics_and_writes_files_that_load():
    options = ("_target_=" + CALLBACKS + ".ModelCheckpoint", "monitor=val/loss", "dirpath=kept", "filename=lowest")
    run("train", *SHORT, "trainer.max_epochs=2", *(f"+callbacks.keep.{one}" for one in options), run_dir="run")
    assert len(load_model("kept/lowest.ckpt").classes) == 10


@pytest.mark.parametrize("key", ["logger", "logger.mine"])
def test_a_lightning_logger_gets_the_curves_and_the_scores(key):
    run("train", *SHORT, "trainer.max_steps=2", f"+{key}._target_=lightning.pytorch.loggers.CSVLogger", run_dir="run")
    rows = list(csv.DictReader(Path("run/lightning_logs/version_0/metrics.csv").read_text().splitlines()))
    assert {"train/loss", "val/top1", "clean/top1"} <= rows[0].keys()
    assert curves("run")[-1]["val/top1"]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["+callbacks.x.monitor=val/top1"], "callbacks.x has no _target_"),
        (["+callbacks.x._target_=nowhere.Callback"], "add plugins=<file>.py"),
        ([f"+callbacks.x._target_={CALLBACKS}.EarlyStopping"], "cannot be built"),
        (["+callbacks.x._target_=torch.nn.ReLU"], "is no Callback"),
        ([f"+callbacks.x._target_={CALLBACKS}.Timer"], "use trainer.max_time"),
        ([*EARLY, "callbacks.early.monitor=val_acc"], "monitors 'val_acc', which is not logged; choose from train/"),
        (["plugins=own.py", "+callbacks.x._target_=own.Unsafe"], "cannot be loaded safely"),
        (["+logger.x._target_=nowhere.Logger"], "logger.x._target_=nowhere.Logger cannot be imported"),
    ],
)
def test_a_wrong_callback_or_logger_is_one_line(overrides, message):
    Path("own.py").write_text(OWN)
    assert message in mistake("train", *SHORT, *overrides)


def test_a_callback_that_prefers_the_worse_metric_draws_a_warning(capsys):
    run("train", *SHORT, *EARLY, "callbacks.early.mode=min", "trainer.max_steps=1")
    assert "add +callbacks.early.mode=max" in capsys.readouterr().err
