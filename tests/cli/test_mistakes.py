import subprocess
from pathlib import Path

import pytest

from tests.commands import TINY, command_line, mistake, run
from tests.layouts import split_folders


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("attention=rcp", "rpc, scaled, sink, softmax"),
        ("attention=softmax attention.iterations=2", "attention=softmax has no option 'iterations'"),
        ("attention.lambda=2", "its options are layers, share_qk, others, iterations, lam"),
        ("attention.layers=[12]", "choose from 0 to 11"),
        ("attention.layers=0,1", "write a list as [a,b]"),
        ("attention.iterations=0", "iterations is 0"),
        ("attention.backend=cuda", "choose from auto, reference, triton"),
        ("batch_size=100 trainer.accumulate_grad_batches=3", "use 99 or 102"),
        ("model.heads=5", "no multiple of model.heads=5"),
        ("model=deit_huge", "choose from deit_base"),
        ("lr=0.1", "try optim.lr"),
        ("+unused=1", "no option 'unused'"),
        ("seed", "write key=value"),
        ("seed=-1", "seed is -1"),
        ("trainer.epochs=3", "trainer has no option 'epochs'"),
        ("trainer.max_epochs=null", "needs an end"),
        ("trainer.precision=8", "choose from auto, 32-true"),
        ("trainer.accelerator=abacus", "Lightning refuses"),
        ("augment.rand_augment=rand-x3", "rand-m9-mstd0.5-inc1"),
        ("ema.decay=0.9", "ema.enabled=true"),
        ("data.fraction=10", "(0, 1]"),
        ("suite=imagenet_z", "cascade, cifar_c, clean"),
        ("suite=pgd suites.pgd.eps=8", "write 8/255"),
        ("suites.pgd.step=8", "suites.pgd has no option 'step'"),
        ("task=digits", "task=imagenet"),
        ("logger=false", "choose from csv"),
        ("model=224", "choose from deit_base"),
        ("run_dir=", "has no value"),
        ("experiment=null trainer.check_val_every_n_epoch=0", "at least 1"),
        ("trainer.min_epochs=3", "cannot be set"),
        ("attention.backend=triton trainer.accelerator=cpu model.heads=1", "up to 128 wide"),
    ],
)
def test_the_config_is_checked_before_any_data_is_read(words, message):
    assert message in mistake("train", "task=imagenet", "data.root=absent", *words.split())
    assert not list(Path().iterdir())


@pytest.mark.parametrize("word", ["trainer.val_check_interval=1000", "trainer.limit_val_batches=0.01"])
def test_a_validation_setting_that_does_not_fit_the_data_is_named(word):
    assert word.split("=")[0].removeprefix("trainer.") in mistake("train", *TINY, word)


@pytest.mark.slow
@pytest.mark.long
def test_a_broken_image_on_one_of_two_ranks_is_one_line(tmp_path):
    file = split_folders(tmp_path / "data") / "train/bee/3.JPEG"
    file.write_bytes(b"broken")
    words = "experiment=imagenet_mini", "batch_size=6", "data.root=data", "run_dir=run", "trainer.devices=2"
    done = subprocess.run(command_line("train", *TINY, *words), capture_output=True, text=True, timeout=300)
    assert done.returncode != 0
    assert done.stderr.count(f"{file} cannot be read") == 1
    assert "Traceback" not in done.stderr


def test_missing_data_is_named(monkeypatch):
    assert "set DATA_ROOT" in mistake("train", "task=imagenet")
    monkeypatch.setenv("DATA_ROOT", "/absent")
    assert "no folder /absent/imagenet" in mistake("train", "task=imagenet")


def test_a_suites_data_is_checked_before_training(tmp_path):
    words = *TINY, "experiment=imagenet_mini", "batch_size=4", f"data.root={split_folders(tmp_path / 'data')}"
    assert "suites.imagenet_a.root" in mistake("train", *words, "suite=[imagenet_a]")
    assert not Path("runs").exists()


@pytest.mark.parametrize("workers", [0, 1])
def test_a_broken_image_is_named_and_the_run_can_go_on_once_it_is_mended(tmp_path, workers):
    file = split_folders(tmp_path / "data") / "train/bee/3.JPEG"
    whole = file.read_bytes()
    file.write_bytes(whole[:-200])
    words = *TINY, "experiment=imagenet_mini", "batch_size=6", "trainer.max_epochs=1", "data.root=data", "run_dir=run"
    assert mistake("train", *words, f"data.workers={workers}").startswith(f"error: {file} cannot be read")
    file.write_bytes(whole)
    assert "top-1" in run("train", *words)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("checkpoint=absent", "absent does not exist"),
        ("checkpoint=[]", "is empty"),
        ("checkpoint=.", "has no checkpoints/last.ckpt"),
        ("checkpoint=timm/resnet1", "try resnet"),
        ("data.contamination=0.2", "it is a key of train"),
        ("suite=[clean,imagenet_a]", "does not fit the task digits"),
        ("suite=[clean,fgsm] suites.fgsm.eps=[1/255,8]", "write 8/255"),
        ("suite=corruptions suites.corruptions.severities=6", "from 1 to 5"),
        ("suite=corruptions suites.corruptions.corruptions=rain", "gaussian_noise"),
        ("suite=cw suites.cw.eps=1/255", "its options are radius"),
        ("suites.pgd.eps=1/255", "pgd is not run"),
        ("attention.iteration=2", "its options are layers"),
        ("model=deit_tiny", "from the checkpoint"),
        ("task=imagenet", "of the task digits"),
        ("data.holdout=0.1", "has seen those samples"),
        ("weights=best", "choose from raw, ema"),
    ],
)
def test_eval_names_a_mistake_before_any_suite_starts(trained_run, words, message):
    assert message in mistake("eval", f"checkpoint={trained_run}", "run_dir=scores", *words.split())
    assert not Path("scores").exists()


def test_missing_arguments_are_named():
    assert "add checkpoint=" in mistake("eval")
    assert "choose from train, eval" in mistake(None, "fit")
    assert "RUNS" in mistake("report")


def test_a_sweep_goes_on_past_a_bad_job_and_then_fails(capsys):
    with pytest.raises(SystemExit, match="1"):
        run("train", "-m", *TINY, "trainer.max_steps=1", "attention.iterations=0,1")
    assert "1 of 2 jobs failed" in capsys.readouterr().err
    assert len(list(Path("runs").glob("digits/*/seed0/results.json"))) == 1
