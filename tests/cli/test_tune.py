"""`tune`, and what `report`, `status` and `bundle` make of its runs."""

import csv
import math
import shutil
from pathlib import Path

import pytest
import yaml

from robust_attention.jobs.config import JobResult
from robust_attention.launch import sweep
from robust_attention.tasks.classification import ClassificationModule
from robust_attention.tuning.spaces import draw, parse_space
from tests.commands import CHECKOUT, TINY, TINY_LM, mistake, read, run, suites
from tests.layouts import corpus
from tests.simulated_gpu.tiny_tasks import tiny_task

SHORT = [*TINY, "trainer.max_steps=3", "data.fraction=0.1", "suites.clean.samples=8"]
FILE = {
    "trials": 2,
    "shared": SHORT,
    "search": {"optim.lr": "tag(log, interval(1e-3, 1e-1))"},
    "variants": {"softmax": {}, "sharp": {"attention": "rpc", "attention.lam": "choice(1, 16)"}},
    "final": ["seed=1,2", "trainer.max_steps=4"],
}
TABLE = """rows:
  - {name: Softmax, where: attention=softmax}
  - {name: Sharp, where: attention=sharp}
columns: [{name: Clean, suite: clean}]
"""


def tuning_file(**changes):
    Path("tune.yaml").write_text(yaml.safe_dump(FILE | changes, sort_keys=False))
    return "tune.yaml"


def trials(root="runs"):
    return list(csv.DictReader(next(Path(root).glob("trials/*/trials.csv")).read_text().splitlines()))


def results(folder):
    return [read(file) for file in sorted(Path(folder).glob("*/*/seed*/results.json"))]


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tuned")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        run("tune", tuning_file())
    return folder / "runs"


def test_each_variant_gets_its_trials_on_a_holdout_and_its_best_gets_fresh_seeds_and_all_data(tuned):
    listed, finals = trials(tuned), results(tuned / "final")
    assert [row["variant"] for row in listed] == ["softmax", "softmax", "sharp", "sharp"]
    assert [row["optim.lr"] for row in listed[:2]] == [row["optim.lr"] for row in listed[2:]]
    for one in results(tuned / "trials"):
        assert (one["seed"], one["suites"]["clean"]["protocol"]["split"], one["training"]["step"]) == (0, "holdout", 3)
    for name, variant in {"softmax": "softmax", "sharp": "rpc"}.items():
        best = max((row for row in listed if row["variant"] == name), key=lambda row: float(row["val/top1"]))
        own = [one for one in finals if one["attention"]["name"] == variant]
        assert [(one["seed"], one["settings"]["data"]["holdout"], one["training"]["step"]) for one in own] == [
            (1, 0, 4),
            (2, 0, 4),
        ]
        assert {one["settings"]["optim"]["lr"] for one in own} == {float(best["optim.lr"])}


def test_a_table_needs_only_the_variant_and_notes_the_budget(tuned):
    Path("table.yaml").write_text(TABLE)
    printed = run("report", tuned / "final", "--table", "table.yaml", "--format", "terminal")
    assert "Tuned on held-out data, with 2 trials for each row." in printed
    assert "Warnings" not in printed


def test_a_larger_budget_and_a_new_variant_repeat_nothing_and_supersede_the_earlier_choice(tuned, monkeypatch):
    shutil.copytree(tuned, "runs")
    before = {file: file.stat().st_mtime_ns for file in Path("runs").rglob("last.ckpt")}
    seen = {float(row["optim.lr"]) for row in trials()}
    metrics = ClassificationModule.validation_metrics

    def new_trials_win(module):
        return metrics(module) | ({} if module.optimizer_config.lr in seen else {"val/top1": 100.0})

    monkeypatch.setattr(ClassificationModule, "validation_metrics", new_trials_win)
    run("tune", tuning_file(variants={"softmax": {}, "identity": {}}), "trials=3", "seed=1")
    assert {file: file.stat().st_mtime_ns for file in before} == before
    assert len(results("runs/trials")) == 4 + 1 + 3

    Path("table.yaml").write_text(TABLE)
    printed = run("report", "runs/final", "--table", "table.yaml", "--format", "terminal")
    assert "with 3 trials for Softmax; 2 trials for Sharp." in printed
    assert printed.count("tune has since chosen other settings for softmax") == 2


def test_a_changed_range_adds_to_the_budget_and_a_deeper_model_is_not_called_tuned(tuned):
    shutil.copytree(tuned, "runs")
    deeper = {"optim.lr": "choice(0.002, 0.004, 0.008)", "attention": "quest", "model.mlp_ratio": 1}
    run("tune", tuning_file(variants={"sharp": deeper}), "seed=1")
    Path("table.yaml").write_text(TABLE.replace("attention=sharp", "attention.name=quest"))
    printed = run("report", "runs", "--table", "table.yaml", "--format", "terminal")
    assert "with 2 trials for Softmax; 4 trials for Sharp." in printed
    assert "also differ in model.mlp_ratio" in printed
    assert "6 trial(s) of tune" in printed
    assert len(trials()) == 6


def test_a_bundle_has_the_ranges_and_the_trials(tuned):
    run("bundle", tuned, "out")
    assert yaml.safe_load(Path("out/commands/tune.yaml").read_text()) == FILE
    listed = list(csv.DictReader(Path("out/commands/trials.csv").read_text().splitlines()))
    assert listed == [{key: value for key, value in row.items() if key != "run"} for row in trials(tuned)]


def test_a_diverged_trial_counts_and_a_best_value_at_the_edge_is_named(monkeypatch, capsys):
    loss = ClassificationModule.loss

    def diverging(module, batch):
        value, extras = loss(module, batch)
        return value * (math.nan if module.optimizer_config.lr > 0.5 else 1), extras

    monkeypatch.setattr(ClassificationModule, "loss", diverging)
    file = tuning_file(variants=["softmax"], search={"optim.lr": "choice(0.01, 1)"}, final=["seed=1"], trials=8)
    for _ in range(2):
        run("tune", file)
        assert sorted((row["optim.lr"], row["diverged"]) for row in trials()) == [("0.01", "False"), ("1", "True")]
    assert "softmax: the best optim.lr, 0.01, is at the lower edge" in capsys.readouterr().err


def test_a_trial_that_fails_in_another_way_is_no_score(monkeypatch, capsys):
    monkeypatch.setattr(ClassificationModule, "loss", lambda *_: 1 / 0)
    with pytest.raises(SystemExit):
        run("tune", tuning_file(variants=["softmax"], trials=1))
    assert "error: The trial softmax optim.lr=" in capsys.readouterr().err
    assert not Path("runs/final").exists()


def test_trials_that_have_not_ended_stop_the_search():
    printed = run("tune", tuning_file(variants=["softmax"], trials=1), "trainer.max_time=00:00:00:00")
    assert "the same command goes on" in printed
    assert not Path("runs/final").exists()


@pytest.mark.parametrize("task", ["ade20k", "text_classification", "wikitext103", "majority"])
def test_every_task_is_tuned_without_the_split_that_it_reports(task):
    if task == "majority":
        shared = [f"plugins={CHECKOUT / 'examples/majority.py'}", "task=majority", "trainer.max_steps=2"]
    elif task == "wikitext103":
        shared = [*TINY_LM, f"data.root={corpus(Path('text'))}", "trainer.max_steps=2"]
    else:
        shared = [word for word in tiny_task(task) if not word.startswith(("attention", "batch_size", "max_device"))]
        shared += ["batch_size=2"]
    shared = list({word.partition("=")[0]: word for word in shared}.values())
    run("tune", tuning_file(shared=shared, variants=["softmax"], trials=1, final=["seed=1"]), "trainer.accelerator=cpu")
    (trial,), (final,) = results("runs/trials"), results("runs/final")
    if task == "wikitext103":  # It has a validation split beside its test split.
        assert float(trials()[0]["val/perplexity"]) == trial["training"]["history"][-1]["val/perplexity"]
        assert [one["suites"]["clean"]["protocol"]["split"] for one in (trial, final)] == ["validation", "test"]
        return
    assert (trial["settings"]["data"]["holdout"], final["settings"]["data"].get("holdout")) == (0.1, None)
    assert trial["settings"]["data"]["fingerprint"] != final["settings"]["data"]["fingerprint"]
    if task != "majority":
        assert [one["suites"]["clean"]["protocol"]["split"] for one in (trial, final)] == ["holdout", "validation"]
        (folder,) = Path("runs/trials").glob("*/*/seed0")
        run("eval", "data.holdout=0", "data.workers=0", checkpoint=folder)
        assert suites(folder)["clean"]["protocol"] == final["suites"]["clean"]["protocol"]
        assert "has seen those samples" in mistake("eval", "data.holdout=0.5", checkpoint=folder)


@pytest.mark.parametrize(
    ("changes", "words", "message"),
    [
        ({"trails": 3}, [], "has no option 'trails'"),
        ({"trials": 0}, [], "trials is 0"),
        ({"variants": None}, [], "has no `variants`"),
        ({"variants": {"softmax": {}, "rcp": {}}}, [], "rcp: There is no attention variant"),
        ({"variants": {"rpc": {"attention.lam": "choice(1, -4)"}}}, [], "attention.lam is -4"),
        ({"variants": {"rpc": {"attention.lam": "choice(1"}}}, [], "put quotes round it"),
        ({"variants": {"softmax": {"attention.lam": "choice(1, 4)"}}}, [], "no option 'lam'"),
        ({"search": {"optim.lrr": "interval(0, 1)"}}, [], "optim.lrr"),
        ({"search": {"optim.lr": "tag(log, interval(0, 1))"}}, [], "for log both above 0"),
        ({"search": {"optim.lr": 0.1}}, [], "move it to `shared`"),
        ({"search": {"seed": "choice(1, 2)"}}, [], "the same for every trial"),
        ({"search": None, "variants": ["softmax"]}, [], "Nothing is searched"),
        ({"final": ["seed=0,1"]}, [], "give the final runs other seeds"),
        ({"final": ["suite=pdg"]}, [], "pdg"),
        ({"final": ["suite=cifar_c"]}, [], "cifar_c"),
        ({}, ["optim.lr=0.1"], "also set or searched for softmax"),
        ({}, ["batch_size=8,16"], "batch_size has several values in the trials"),
        ({}, ["attention=rpc"], "list the variants under `variants`"),
    ],
)
def test_a_mistake_is_named_before_any_training(changes, words, message):
    assert message in mistake("tune", tuning_file(**changes), *words)
    assert not Path("runs").exists()


def test_the_first_trials_cover_the_range_and_later_ones_approach_the_best():
    spaces = {"x": parse_space("x", "interval(0, 8)"), "n": parse_space("n", "int(interval(1, 3))")}
    tried, losses = [], []
    for _ in range(24):
        tried.append(draw(spaces, tried, losses))
        x = float(tried[-1]["x"])
        losses.append(math.inf if x < 2 else abs(x - 6))
    assert sorted(float(one["x"]) // 2 for one in tried[:4]) == [0, 1, 2, 3]
    assert {one["n"] for one in tried} == {"1", "2", "3"}
    assert [spaces["x"].edge(best, ["1.9", "6.1", "6.5"]) for best in ("1.9", "6.1", "6.5")] == ["lower", None, "upper"]
    assert sorted(losses[4:])[10] < 1.5  # Random draws would have a median of 2.


@pytest.mark.long
def test_the_shipped_study_passes_its_checks(sample_data, monkeypatch):
    monkeypatch.setattr(sweep, "run_job", lambda *_: JobResult({}))
    monkeypatch.setenv("DATA_ROOT", str(sample_data))
    assert "The trial softmax optim.lr=" in mistake("tune", "rpc_controls")
