"""Run folders that earlier releases wrote. They are never made anew: a new format version adds a folder."""

import shutil
from pathlib import Path

import pytest

from robust_attention import load_model
from robust_attention.models.checkpoints import weights_hash
from tests.commands import CHECKOUT, read, records, run, suites
from tests.layouts import corpus


@pytest.fixture(params=["1"])
def old_run(request):
    return shutil.copytree(CHECKOUT / "tests/formats" / request.param, Path("old"))


def test_its_weights_load_and_give_its_score(old_run):
    stored = suites(old_run)["clean"]
    assert weights_hash(load_model(old_run).network) == stored["weights"]["hash"]
    assert load_model(old_run, weights="ema").classes == tuple("0123456789")
    run("eval", checkpoint=old_run, run_dir="again")
    assert suites("again")["clean"]["protocol"] == stored["protocol"]
    assert suites("again")["clean"]["metrics"] == pytest.approx(stored["metrics"], abs=0.3)


def test_its_scores_are_kept_reused_and_reported(old_run):
    before = {(one["suite"], one["metrics"]["top1"]) for one in records(old_run)}
    assert "Cells: 0 scored" in run("eval", checkpoint=old_run, suite="[clean,pgd]")
    assert {(one["suite"], one["metrics"]["top1"]) for one in records(old_run)} == before
    assert f"{suites(old_run)['clean']['metrics']['top1']:.2f} (1 seed)" in run("report", old_run)


def test_its_language_model_still_scores_text():
    old_run = CHECKOUT / "tests/formats/1-text"
    run("eval", f"data.root={corpus(Path('text'))}", checkpoint=old_run, run_dir="again")
    stored, again = suites(old_run)["clean"], suites("again")["clean"]
    assert (again["protocol"], again["metrics"]) == (stored["protocol"], pytest.approx(stored["metrics"], rel=1e-4))
    assert f"{stored['metrics']['perplexity']:.2f} (1 seed)" in run("report", old_run)


def test_its_command_still_finds_it_finished(old_run):
    model = "model.width=8 model.depth=1 model.heads=1 model.patch_size=4 model.image_size=8"
    words = f"{model} trainer.max_epochs=2 ema.enabled=true ema.decay=0.5 trainer.accelerator=cpu".split()
    assert "not trained again" in run("train", *words, run_dir=old_run)
    assert read(old_run / "status.json")["state"] == "finished"
