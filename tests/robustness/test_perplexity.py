import math
import shutil
from pathlib import Path

import pytest
import torch

from robust_attention import load_model
from robust_attention.tasks.language import LanguageModule
from tests.commands import TINY_LM, mistake, read, records, run, run_process, suites
from tests.layouts import corpus


@pytest.fixture(scope="module")
def lm_run(tmp_path_factory):
    root = tmp_path_factory.mktemp("lm")
    words = "trainer.max_steps=120", "optim.warmup_steps=5", "optim.lr=0.01", f"data.root={corpus(root / 'text')}"
    run("train", *TINY_LM, *words, run_dir=root / "run")
    return root / "run"


@torch.no_grad()
def plain_perplexity(model, file, context, stride):
    """One forward pass for each token."""
    ids = model.encode(file.read_text())
    total = 0.0
    for target in range(1, len(ids)):
        start = stride * math.ceil(max(target - context, 0) / stride)
        total -= model(ids[None, start:target])[0, -1, ids[target]].item()
    return math.exp(total / (len(ids) - 1)), len(ids) - 1


@pytest.mark.parametrize(("context", "stride"), [(8, 8), (8, 1), (5, 3)])
def test_perplexity_equals_a_plain_loops(lm_run, context, stride):
    words = [f"suites.clean.context={context}", f"suites.clean.stride={stride}"] * (stride != 8)
    printed = run("eval", *words, batch_size=7, checkpoint=lm_run, run_dir="run")
    model, found = load_model(lm_run), suites("run")["clean"]
    test, valid = (
        plain_perplexity(model, lm_run.parent / f"text/wiki.{s}.tokens", context, stride) for s in ("test", "valid")
    )
    assert found["metrics"] == pytest.approx({"perplexity": test[0], "validation_perplexity": valid[0]}, rel=1e-5)
    assert found["samples"] == test[1]
    assert test[0] < len(model.vocabulary) / 3
    assert f"context {context}, stride {stride}, vocabulary {len(model.vocabulary)}" in printed


def test_training_validates_as_the_suite_does_and_keeps_the_lowest(lm_run):
    history = read(lm_run / "results.json")["training"]["history"]
    assert history[-1]["val/perplexity"] == pytest.approx(
        suites(lm_run)["clean"]["metrics"]["validation_perplexity"], rel=1e-4
    )
    best = torch.load(lm_run / "checkpoints/best.ckpt", weights_only=True)["global_step"]
    assert best == min(history, key=lambda row: row["val/perplexity"])["step"]


def test_a_checkpoint_alone_scores_text(lm_run):
    model = load_model(shutil.copy(lm_run / "checkpoints/last.ckpt", "alone.ckpt"))
    ids = model.encode("w1 w2 the unheard-of")
    assert [model.vocabulary.words[index] for index in ids] == ["w1", "w2", "the", "<unk>", "<eos>"]
    expected = model(torch.cat([ids[-1:], ids[:-1]])[None])[0].gather(1, ids[:, None])[:, 0]
    torch.testing.assert_close(model.score("w1 w2 the unheard-of"), expected)
    assert model.perplexity("w1 w2 the , " * 9, stride=1) < model.perplexity(", the w2 w1 " * 9, stride=1)


def test_eval_needs_no_training_text(lm_run):
    shutil.copytree(lm_run.parent / "text", "text", ignore=shutil.ignore_patterns("*train*"))
    run("eval", "data.root=text", checkpoint=lm_run, run_dir="run")
    assert suites("run")["clean"]["metrics"] == pytest.approx(suites(lm_run)["clean"]["metrics"])


def test_word_swap_changes_the_score_and_records_the_rate_reached(lm_run):
    run("eval", "suites.word_swap.rate=[0.015,0.5]", suite="word_swap", checkpoint=lm_run, run_dir="run")
    few, many = records("run")
    assert few["cells"]["clean"]["perplexity"] < few["metrics"]["perplexity"] < many["metrics"]["perplexity"]
    lines = [line for line in (lm_run.parent / "text/wiki.test.tokens").read_text().splitlines() if line.strip()]
    words = sum(len(line.replace(",", "").split()) for line in lines)
    assert few["protocol"]["rate_reached"] == pytest.approx(len(lines) / words, abs=1e-6)
    run("eval", "suites.word_swap.samples=30", suite="word_swap", checkpoint=lm_run, run_dir="run")
    assert 0 < suites("run")["word_swap"]["protocol"]["swapped"] < 8


def test_another_validation_split_is_another_score_and_the_training_text_draws_a_warning(lm_run):
    assert "WARNING" not in run("eval", checkpoint=lm_run, run_dir="run")
    assert "validation split is the training text" in run(
        "eval", "data.val_split=train", checkpoint=lm_run, run_dir="run"
    )
    assert "scored split is the training text" in run("eval", "data.test_split=train", checkpoint=lm_run, run_dir="run")
    assert len(records("run")) == 3


def test_the_report_takes_lower_perplexity_as_better(lm_run):
    root = f"data.root={lm_run.parent / 'text'}"
    run("train", "-m", *TINY_LM, root, "trainer.max_steps=1,60", "optim.lr=0.01", "optim.warmup_steps=5", "seed=0,1,2")
    winners = [line for line in run("report", "runs").splitlines() if "rpc" in line and " *" in line]
    assert ["max_steps=60" in line for line in winners] == [True, True]  # on test, and on validation
    assert "val/perplexity" in Path("report/report.html").read_text()


def test_a_resumed_run_ends_with_the_same_bits(lm_run, monkeypatch):
    words = *TINY_LM, f"data.root={lm_run.parent / 'text'}", "trainer.max_steps=6", "model.attention_dropout=0.1"
    words += "trainer.log_every_n_steps=1", "checkpoint_minutes=0"
    run("train", *words, run_dir="unbroken")
    loss = LanguageModule.loss
    with monkeypatch.context() as patch:
        patch.setattr(
            LanguageModule,
            "loss",
            lambda self, batch: loss(self, batch) if self.global_step < 3 else Path("absent").read_text(),
        )
        mistake("train", *words, run_dir="run")
    assert "resuming from step 3" in run("train", *words, "data.workers=1", run_dir="run")
    torch.testing.assert_close(load_model("run").state_dict(), load_model("unbroken").state_dict(), atol=0, rtol=0)


@pytest.mark.slow
@pytest.mark.long
def test_two_ranks_train_and_score_as_one_does(lm_run):
    words = *TINY_LM, f"data.root={lm_run.parent / 'text'}", "trainer.max_steps=3", "model.dropout=0", "optim.eps=0.01"
    run("train", *words, "model.cutoffs=[]", run_dir="one")
    run_process("train", *words, "model.cutoffs=[]", "trainer.devices=2", run_dir="two")
    one, two = suites("one")["clean"], suites("two")["clean"]
    assert one["metrics"] == pytest.approx(two["metrics"], rel=1e-5)
    assert one["samples"] == two["samples"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("batch_size=500", "lower batch_size or model.context"),
        ("data.test_split=final", "has no split 'final'"),
        ("suite=pgd", "choose from clean, word_swap"),
        ("suites.clean.stride=9", "would skip tokens"),
        ("suites.clean.context=9", "the model's is 8"),
        ("suites.word_swap.rate=2.5", "(0, 1)"),
        ("model.cutoffs=[20,10]", "a rising list"),
        ("optim.warmup_epochs=1", "both set"),
    ],
)
def test_mistakes_are_named_before_training(lm_run, words, message):
    assert message in mistake("train", *TINY_LM, f"data.root={lm_run.parent / 'text'}", *words.split())
    assert not Path("runs").exists()
