"""Run folders that earlier releases wrote. They are never made anew: a new format version adds a folder."""

import shutil
from pathlib import Path

import pytest
import torch

from robust_attention import load_model
from robust_attention.models.loading import weights_hash
from tests.commands import CHECKOUT, curves, read, records, run, suites
from tests.layouts import corpus

SMALLEST = "model.width=8 model.depth=1 model.heads=1 model.patch_size=4 model.image_size=8 trainer.accelerator=cpu"


@pytest.fixture(params=["1"])
def old_run(request):
    return shutil.copytree(CHECKOUT / "tests/formats" / request.param, Path("old"))


def test_its_weights_load_and_give_its_score(old_run):
    stored = suites(old_run)["clean"]
    assert weights_hash(load_model(old_run).network) == stored["weights"]["hash"]
    assert load_model(old_run, weights="ema").classes == tuple("0123456789")
    run("eval", checkpoint=old_run, run_dir="again")
    assert suites("again")["clean"]["protocol"] == stored["protocol"]
    for name, value in stored["metrics"].items():
        assert suites("again")["clean"]["metrics"][name] == pytest.approx(value, abs=0.3)


def test_its_scores_are_scored_again_under_their_names_and_reported(old_run):
    before = {(one["suite"], one["metrics"]["top1"]) for one in records(old_run)}
    names = sorted(Path(old_run, "records").iterdir())
    run("eval", "suites.pgd.early_stop=false", checkpoint=old_run, suite="[clean,pgd]")
    assert sorted(Path(old_run, "records").iterdir()) == names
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


def test_its_segmenter_still_scores_and_its_command_finds_it():
    old = shutil.copytree(CHECKOUT / "tests/formats/1-segmentation", Path("old"))
    data, stored = f"data.root={old / 'data'}", suites(old / "run")["clean"]
    run("eval", data, checkpoint=old / "run", run_dir="again")
    again = suites("again")["clean"]
    assert (again["protocol"], again["metrics"]) == (stored["protocol"], pytest.approx(stored["metrics"], abs=0.3))
    assert f"{stored['metrics']['miou']:.2f} (1 seed)" in run("report", old / "run")
    words = f"task=ade20k {SMALLEST} batch_size=2 trainer.max_steps=4".split()
    assert "not trained again" in run("train", *words, data, run_dir=old / "run")


def test_its_stopped_run_resumes_to_the_weights_that_it_would_have_reached():
    old = shutil.copytree(CHECKOUT / "tests/formats/1-stopped", Path("old"))
    assert "stopped" in run("status", old)
    words = f"{SMALLEST} trainer.max_steps=6 trainer.log_every_n_steps=1 ema.enabled=true ema.decay=0.5".split()
    run("train", *words, run_dir=old)
    assert [row["step"] for row in curves(old)] == list("123456")
    unbroken = load_model(CHECKOUT / "tests/formats/1-export")
    torch.testing.assert_close(load_model(old).state_dict(), unbroken.state_dict(), atol=1e-4, rtol=1e-3)


def test_its_export_is_scored_and_starts_a_run():
    old = shutil.copytree(CHECKOUT / "tests/formats/1-export", Path("old"))
    run("eval", checkpoint=old)
    assert f"{suites(old)['clean']['metrics']['top1']:.2f}" in (old / "README.md").read_text()
    run("train", *SMALLEST.split(), "trainer.max_steps=1", init_from=old, run_dir="child")
    assert read("child/status.json")["parent"]["weights"] == read(old / "config.json")["weights"]["hash"]


def test_its_prepared_data_is_the_data_that_it_was_made_from():
    old = shutil.copytree(CHECKOUT / "tests/formats/1-files", Path("old"))
    words = f"task=imagenet {SMALLEST} batch_size=2 trainer.max_steps=2".split()
    assert "not trained again" in run("train", *words, f"data.root={old / 'prepared'}", run_dir=old / "run")
    assert suites(old / "run")["clean"]["samples"] == 4
