"""The recipes at their real size, and the package as it is installed."""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from robust_attention import load_model
from robust_attention.data.images.classes import imagenet_classes
from tests import layouts
from tests.commands import CHECKOUT, TINY, first_in_ci, read, run, run_process, same_scores, suites

pytestmark = pytest.mark.slow


def test_the_quickstart_learns_the_digits_and_its_last_line_repeats_the_score():
    printed = run_process("train")
    (folder,) = Path("runs/digits").glob("rpc-*/seed0")
    trained = suites(folder)["clean"]["metrics"]
    assert trained["top1"] >= 90
    assert "Epoch 25 of 25" in printed
    _, script, *words = shlex.split(printed.splitlines()[-1])
    assert Path(script) == CHECKOUT / "eval.py"
    run("eval", *words, batch_size=37, run_dir="again")
    assert suites("again")["clean"]["metrics"] == same_scores(trained)


@pytest.mark.long
def test_the_small_imagenet_recipe_learns_and_eval_repeats_its_score(sample_data):
    root = f"data.root={sample_data / 'tiny_imagenet_10'}"
    run("train", "task=imagenet", "attention=rpc", "experiment=imagenet_mini", root, run_dir="run")
    trained = suites("run")["clean"]
    assert trained["metrics"]["top1"] >= 58
    shutil.move("run/checkpoints/last.ckpt", "alone.ckpt")
    shutil.rmtree("run")
    run("eval", root, checkpoint="alone.ckpt")
    assert (suites("alone-scores")["clean"]["metrics"], trained["samples"]) == (same_scores(trained["metrics"]), 500)


@pytest.mark.parametrize("layout", first_in_ci(layouts.LAYOUTS))
def test_deit_tiny_steps_on_a_thousand_classes_in_every_layout(sample_data, tmp_path, layout):
    files = layouts.labelled_files(sample_data / "imagenet_samples")
    root = layout(tmp_path / "data", files, files)
    short = "batch_size=4", "trainer.max_steps=2", "trainer.limit_val_batches=1", "suites.clean.samples=4"
    assert "1,000 training and 1,000 validation" in run(
        "train", "task=imagenet", f"data.root={root}", *short, run_dir="run"
    )
    assert load_model("run").class_ids == imagenet_classes()
    assert read("run/results.json")["training"]["history"][0]["train/loss"] == pytest.approx(6.9, abs=0.5)


@pytest.mark.long
def test_the_small_language_recipe_beats_a_unigram_model(sample_data):
    words = f"data.root={sample_data / 'wikitext-2'}", "data.train_split=valid", "data.val_split=test"
    printed = run(
        "train", "experiment=wikitext103_mini", *words, "trainer.limit_val_batches=2", suite="word_swap", run_dir="run"
    )
    clean, swapped = (suites("run")[name]["metrics"]["perplexity"] for name in ("clean", "word_swap"))
    assert clean < 450
    assert abs(swapped - clean) > 1
    assert "This text is WikiText-2" in printed


@pytest.mark.long
def test_the_published_language_model_steps_with_the_whole_vocabulary(tmp_path):
    words = [f"w{index}" for index in range(267_733)]
    for split, kept in (("train", words), ("valid", words[::2000]), ("test", words[1::2000])):
        (tmp_path / f"{split}.txt").write_text(" ".join(kept))
    short = "batch_size=2", "trainer.max_steps=2", "trainer.accelerator=cpu"
    printed = run("train", "task=wikitext103", f"data.root={tmp_path}", *short, run_dir="run")
    assert "a vocabulary of 267,735, cut at [20000, 40000, 200000]" in printed
    assert "backend: reference" in printed
    assert "32-true" in printed
    assert 1e4 < suites("run")["clean"]["metrics"]["perplexity"] < 1e10


def test_the_wheel_trains_outside_the_checkout(tmp_path):
    def python(*words, **options):
        done = subprocess.run([sys.executable, *map(str, words)], capture_output=True, text=True, **options)
        assert done.returncode == 0, done.stderr
        return done.stdout

    python("-m", "build", "--no-isolation", "--outdir", "dist", CHECKOUT)
    python("-m", "pip", "install", "--no-deps", "--no-index", "--target", "site", *Path("dist").glob("*.whl"))
    installed = {"env": os.environ | {"PYTHONPATH": str(tmp_path / "site")}}
    conf = python("-c", "from robust_attention.config.composing import CONF; print(CONF)", **installed)
    assert Path(conf.strip()).is_relative_to(tmp_path.resolve())
    python("site/bin/robust-attention", "train", *TINY, "trainer.max_steps=2", **installed)
    python("site/bin/robust-attention", "report", "runs", **installed)
    assert Path("report/report.html").is_file()
