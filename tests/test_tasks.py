"""Tasks, data sets and metrics from a plug-in."""

import re
import shutil
import signal
from pathlib import Path

import pytest

from robust_attention import load_results
from robust_attention.runs.exports import state_hash
from robust_attention.tasks import TaskModule
from tests.commands import CHECKOUT, TINY, mistake, read, run, stored, suites
from tests.layouts import split_folders
from tests.processes import launch

PLUGIN = f"plugins={CHECKOUT / 'examples/majority.py'}"
SHORT = PLUGIN, "task=majority", "trainer.max_epochs=2", "data.train_size=256", "trainer.accelerator=cpu"
BIRDS = """
from robust_attention import register_task
from robust_attention.tasks import ImageClassification

@register_task("birds")
class Birds(ImageClassification):
    defaults = {"defaults": [{"override /model": "vit_digits"}], "batch_size": 2, "trainer": {"max_steps": 2}}
"""


def test_the_example_task_trains_resumes_is_scored_and_reported(monkeypatch, forget_plugins):
    run("train", *SHORT, run_dir="unbroken")
    loss = TaskModule.loss
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(TaskModule, "loss", lambda *both: signal.raise_signal(signal.SIGTERM) or loss(*both))
        run("train", *SHORT, run_dir="run")
    assert "resuming from step 1" in run("train", *SHORT, run_dir="run")
    assert state_hash(stored("run")["state_dict"]) == state_hash(stored("unbroken")["state_dict"])
    validated = read("run/results.json")["training"]["history"][-1]["val/error"]
    assert suites("run")["clean"]["metrics"] == {"error": pytest.approx(validated)}

    forget_plugins()
    assert "add plugins=<path to majority.py>" in mistake("eval", checkpoint="run")
    run("export", "run", "exported", PLUGIN)
    run("eval", PLUGIN, "suite=scrambled", "suites.scrambled.share=0", checkpoint="[run,exported]")
    assert suites("exported")["scrambled"]["metrics"] == suites("run")["clean"]["metrics"]
    forget_plugins()
    assert "scrambled: error rate ↓" in run("report", "run")
    assert set(load_results("run").lower_is_better) == {True}


@pytest.mark.slow
def test_it_trains_and_is_scored_on_two_ranks():
    ended = launch("train", *SHORT, "data.val_size=33", ranks=2, run_dir="run")
    assert ended.codes == [0, 0], ended.printed
    validated = read("run/results.json")["training"]["history"][-1]["val/error"]
    assert (suites("run")["clean"]["samples"], suites("run")["clean"]["metrics"]["error"]) == (
        33,
        pytest.approx(validated),
    )


def test_a_lower_is_better_metric_stars_the_lower_row_and_an_undeclared_one_none(forget_plugins):
    source = (CHECKOUT / "examples/majority.py").read_text()
    Path("undeclared.py").write_text(source.replace('\nregister_metric("error"', '\ndict(name="error"'))
    sweep = "-m", *SHORT[1:], "seed=0,1,2", "optim.lr=1e-9,0.01", "trainer.max_epochs=4", "attention=softmax"
    run("train", PLUGIN, *sweep)
    forget_plugins()
    printed = run("report", "runs", "--format=terminal")
    assert re.findall(r"optim.lr=(\S+) +[\d.]+ ± [\d.]+ \*", printed) == ["0.01"]

    shutil.rmtree("runs")
    run("train", "plugins=undeclared.py", *SHORT[1:], "trainer.max_steps=1")
    assert "error has no winner, since its direction is unknown" in run("report", "runs", "--format=terminal")


def test_a_users_images_get_their_own_task_with_the_image_suites(monkeypatch):
    Path("birds.py").write_text(BIRDS)
    split_folders(Path("data/birds"))
    monkeypatch.setenv("DATA_ROOT", "data")
    Path("mine/experiment").mkdir(parents=True)
    Path("mine/experiment/own.yaml").write_text("defaults:\n  - override /task: birds\nplugins: [birds.py]\n")
    run("train", *TINY, "--config-dir", "mine", "experiment=own", "suite=fgsm")
    (folder,) = Path("runs/birds").glob("*/seed0")
    assert suites(folder).keys() == {"clean", "fgsm"}
    assert read(folder / "results.json")["settings"]["model"]["patch_size"] == 8
    assert "is not trained again" in run("train", *TINY, "plugins=birds.py", "task=birds")
    assert run("report", "runs", "--format=terminal").startswith("birds")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('register_task("majority")', 'register_task("digits")', "The task 'digits' is built in"),
        ("    module_class = MajorityModule\n", "", "has no module_class"),
        ("    config_class = EncoderConfig\n", "", "needs a config_class"),
        ('tasks = ("majority",)', 'tasks = ("other",)', 'register one for it, with tasks = ("majority",)'),
        ('"val/error": errors', '"val/err": errors', "gives no val/error"),
        ('labels, reduction="none")', "labels)", "a value for each sample"),
        ("errors(model(batch[0]), batch[1])}", "errors(model(batch[0]), batch[1]).mean()}", "give one for each"),
    ],
)
def test_a_mistake_in_a_task_is_one_line(old, new, message):
    source = (CHECKOUT / "examples/majority.py").read_text()
    assert source.count(old) == 1
    Path("mine.py").write_text(source.replace(old, new))
    assert message in mistake("train", "plugins=mine.py", *SHORT[1:], "trainer.max_steps=1")
