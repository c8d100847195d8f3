"""No lost or damaged file, and no failure of the data, costs a run its work."""

import json
import multiprocessing
import os
import shlex
import shutil
import signal
from pathlib import Path

import pytest
import torch

from robust_attention.tasks.classification import ClassificationModule
from tests.commands import TINY, WHOLE_RECIPE, cut_short, mistake, read, run, stored
from tests.layouts import encoded, picture, split_folders
from tests.processes import launch

RECIPE = *WHOLE_RECIPE, "keep_every=2"
OWN_IMAGES = *TINY, "task=imagenet", "model=vit_digits", "data.root=data", "augment.repeats=1", "batch_size=2"
OWN_IMAGES += ("trainer.max_epochs=2",)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    run("train", *RECIPE, run_dir=(folder := tmp_path_factory.mktemp("unbroken")))
    return folder


def contents(folder):
    return {file: file.read_bytes() for file in Path(folder).rglob("[!.]*") if file.is_file()}


def assert_same_weights(one, other):
    torch.testing.assert_close(stored(one)["state_dict"], stored(other)["state_dict"], atol=0, rtol=0)


def stop_at(step, monkeypatch, *words):
    loss = ClassificationModule.loss

    def stopping(module, batch):
        if module.global_step == step - 1:
            os.kill(os.getpid(), signal.SIGTERM)
        return loss(module, batch)

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(ClassificationModule, "loss", stopping)
        run("train", *words)


@pytest.mark.parametrize("harm", [Path.unlink, cut_short])
def test_a_finished_run_without_its_last_checkpoint_stays_finished(unbroken, harm):
    harm(shutil.copytree(unbroken, Path("run")) / "checkpoints/last.ckpt")
    before = contents("run")
    assert "not trained again" in run("train", *RECIPE, run_dir="run")
    assert "has finished, but" in mistake("train", *RECIPE, "suite=fgsm", run_dir="run")
    assert contents("run") == before
    assert "1 done" in run("status", "run")


@pytest.mark.parametrize("harm", [Path.unlink, cut_short])
@pytest.mark.parametrize("status_too", [False, True])
def test_the_newest_whole_checkpoint_is_named_and_resumes_exactly(unbroken, monkeypatch, harm, status_too):
    stop_at(7, monkeypatch, *RECIPE, "run_dir=run")
    harm(Path("run/checkpoints/last.ckpt"))
    if status_too:
        Path("run/status.json").unlink()
    before = contents("run")
    line = mistake("train", *RECIPE, run_dir="run")
    assert "of step 6" in line
    assert contents("run") == before
    run("train", *RECIPE, shlex.split(line)[-1], run_dir="run")
    assert_same_weights("run", unbroken)
    assert stored("run")["progress"]["history"] == stored(unbroken)["progress"]["history"]


def test_resume_from_takes_no_older_or_foreign_checkpoint(unbroken, trained_run, monkeypatch):
    stop_at(4, monkeypatch, *RECIPE, "run_dir=early")
    shutil.copytree(unbroken, "run")
    Path("run/checkpoints/last.ckpt").unlink()
    assert "would overwrite" in mistake("train", *RECIPE, run_dir="run", resume_from="early/checkpoints/last.ckpt")
    foreign = trained_run / "checkpoints/last.ckpt"
    assert "is of another run" in mistake("train", *RECIPE, run_dir="run", resume_from=foreign)


def test_a_run_that_has_lost_all_checkpoints_does_not_start_again(monkeypatch):
    stop_at(4, monkeypatch, *RECIPE, "run_dir=run")
    shutil.rmtree("run/checkpoints")
    assert "no other checkpoint is whole" in mistake("train", *RECIPE, run_dir="run")


def test_a_damaged_status_is_written_again_and_partial_files_are_cleared(unbroken, monkeypatch):
    stop_at(4, monkeypatch, *RECIPE, "run_dir=run")
    Path("run/status.json").write_text(json.dumps({"format_version": 1}))
    (partial := Path("run/checkpoints/.last.ckpt.0123abcd.partial")).touch()
    run("train", *RECIPE, run_dir="run")
    assert_same_weights("run", unbroken)
    assert read("run/status.json")["state"] == "finished"
    assert not partial.exists()


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
@pytest.mark.long
def test_a_broken_training_image_is_named_after_a_save(ranks):
    image = split_folders(Path("data"), count=12) / "train/bee/1.JPEG"  # It is not in the fingerprint.
    words, whole = (*OWN_IMAGES, "trainer.max_epochs=1"), image.read_bytes()
    launch("train", *words, ranks=ranks, run_dir="unbroken")
    cut_short(image)
    codes, printed = launch("train", *words, ranks=ranks, run_dir="run")
    assert set(codes) == {1}
    assert printed.count("bee/1.JPEG cannot be read") == 1
    assert 0 < stored("run")["global_step"] < 18
    image.write_bytes(whole)
    launch("train", *words, ranks=ranks, run_dir="run")
    assert_same_weights("run", "unbroken")


def test_replaced_images_are_listed_and_resuming_stays_exact(monkeypatch):
    cut_short(split_folders(Path("data"), count=12) / "train/bee/1.JPEG")
    words = *OWN_IMAGES, "trainer.max_epochs=2", "data.replace_broken=true"
    run("train", *words, run_dir="unbroken")
    stop_at(20, monkeypatch, *words, "run_dir=run")
    run("train", *words, "data.workers=1", run_dir="run")
    assert_same_weights("run", "unbroken")
    assert read("run/results.json")["training"]["replaced_images"] == [str(Path("data/train/bee/1.JPEG").absolute())]


def test_a_broken_validation_image_is_found_before_training():
    cut_short(split_folders(Path("data"), count=12) / "val/bee/1.JPEG")
    assert "val/bee/1.JPEG cannot be read" in mistake("train", *OWN_IMAGES, "data.replace_broken=true", run_dir="run")
    assert not Path("run/checkpoints").exists()


@pytest.mark.slow
def test_a_killed_loader_worker_ends_training_after_a_save(monkeypatch):
    loss, others = ClassificationModule.loss, set(multiprocessing.active_children())

    def killing(module, batch):
        if module.global_step == 2:
            for worker in set(multiprocessing.active_children()) - others:
                worker.kill()
        return loss(module, batch)

    monkeypatch.setattr(ClassificationModule, "loss", killing)
    assert "loader worker was killed" in mistake("train", *TINY, "data.workers=1", run_dir="run")
    assert stored("run")["global_step"] >= 3


def test_an_edit_to_a_fingerprinted_image_names_the_run_that_it_leaves_behind(monkeypatch, capsys):
    first = sorted(split_folders(Path("data")).glob("train/*/*"))[0]
    loss = ClassificationModule.loss
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(ClassificationModule, "loss", lambda *both: signal.raise_signal(signal.SIGTERM) or loss(*both))
        run("train", *OWN_IMAGES)
    (stopped,) = Path("runs/imagenet").glob("*/seed0")
    first.write_bytes(encoded(picture(99)))
    run("train", *OWN_IMAGES)
    assert f"add init_from={stopped} init_state=all" in capsys.readouterr().err
    assert "resuming from step 1" in run("train", *OWN_IMAGES, f"init_from={stopped}", "init_state=all")


def test_a_limited_score_does_not_stand_for_a_whole_one_once_the_weights_are_gone():
    words = *TINY, "trainer.max_steps=1", "run_dir=run"
    run("train", *words, "suites.clean.samples=4")
    Path("run/checkpoints/last.ckpt").unlink()
    assert "Its scores are kept" in run("train", *words, "suites.clean.samples=4")
    assert "last.ckpt is missing" in mistake("train", *words)
