"""The tables that table files ask for, on made-up runs."""

import csv
import io
import shlex
import shutil
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

from robust_attention.config.composing import compose_one
from robust_attention.config.files import read_plain_yaml
from robust_attention.errors import UserError
from robust_attention.jobs.config import TrainConfig
from robust_attention.jobs.train import check_options
from robust_attention.report.defaults import IMPLIED
from robust_attention.report.document import Report
from robust_attention.report.labels import row_labels
from robust_attention.report.spec import ColumnSpec, RowSpec, TableSpec
from robust_attention.runs.settings import canonical
from robust_attention.training.config import AdversarialConfig
from robust_attention.training.trainer import TrainerConfig
from robust_attention.version import CONF, group_choices
from tests.commands import mistake, read, run
from tests.report.synthetic import add_records, add_swap, clean, fgsm, write_run

SCORES = {"softmax": [60, 63, 66], "rpc": [59, 62.1, 64.9], "rpc-laminf": [90, 90.1, 90.2]}
TABLE = """caption: 50% of λ & more
label: tab:main
where: data.label_noise=0
spread: std
baseline: No
rows:
  - {name: Ours, where: attention=rpc}
  - {name: RPC-SymViT, quoted: "Teo and Nguyen, Table 1", values: {Top-1: 99.5}, cite: teo24}
  - {name: No, where: attention=softmax}
  - {name: "λ = ∞", where: attention=rpc attention.lam=inf}
columns:
  - {name: Top-1, suite: clean, metric: top1}
  - {name: 1.10, suite: fgsm, where: eps=4/255, group: Attacked}
"""


@pytest.fixture
def runs():
    for name, values in SCORES.items():
        variant, options = ("rpc", {"lam": "inf"}) if name == "rpc-laminf" else (name, None)
        for seed, value in enumerate(values):
            scores = [clean(value), fgsm(value - 10, levels=1), fgsm(value - 20, levels=4)]
            write_run(f"runs/digits/{name}/seed{seed}", variant, seed, scores, options=options)
    write_run("runs/dirty", "softmax", 0, [clean(40)], data={"fingerprint": "031bda2f", "label_noise": 0.5})
    return Path("runs")


def table(runs, text=TABLE, *options, format="latex"):
    Path("table.yaml").write_text(text)
    return run("report", runs, "--table", "table.yaml", "--format", format, *options)


def rows_of(text):
    return list(csv.DictReader(io.StringIO(text)))


def test_names_stay_as_typed_and_the_interval_is_the_default_spread(runs):
    printed = table(runs, TABLE.replace("spread: std", ""), format="markdown")
    assert "| Model | Top-1 | Attacked: 1.10 |" in printed
    assert "| No | 63.00 ± 7.45 | 43.00 ± 7.45 |" in printed


def test_files_are_named_after_the_table_and_earlier_differences_are_removed(runs):
    Path("main.yaml").write_text(TABLE)
    run("report", runs, "--table", "main.yaml")
    scores = {"table-main.tex", "table-main.md", "table-main.csv", "table-main-plots"}
    differences = {f"table-main-differences.{suffix}" for suffix in ("tex", "png", "pdf")}
    assert {file.name for file in Path("report").iterdir()} == scores | differences
    Path("main.yaml").write_text(TABLE.replace("baseline: No", ""))
    run("report", runs, "--table", "main.yaml")
    assert {file.name for file in Path("report").iterdir()} == scores


@pytest.mark.parametrize(("columns", "kind", "parts"), [(2, "table", 1), (5, "table*", 1), (12, "table*", 2)])
def test_a_wide_table_spans_both_columns_and_is_then_cut_into_parts(runs, columns, kind, parts):
    text = "rows: [{name: RPC, where: attention.lam=4}]\ncolumns:\n"
    printed = table(runs, text + "".join(f"- {{name: Score {number}, suite: clean}}\n" for number in range(columns)))
    assert printed.startswith(rf"\begin{{{kind}}}")
    assert (printed.count(r"\begin{tabular}"), printed.count("62.00")) == (parts, columns)


def test_differences_may_be_paired_by_seed(runs):
    def ours(*options):
        return rows_of(table(runs, TABLE, *options, format="csv"))[0]

    paired, expected = ours("--differences", "paired"), stats.ttest_rel(SCORES["rpc"], SCORES["softmax"])
    assert float(paired["difference_margin_95"]) == pytest.approx(np.ptp(expected.confidence_interval()) / 2)
    assert (paired["significant"], ours()["significant"]) == ("True", "False")
    assert "seeds needed to detect a difference of 0.5" in table(runs, TABLE, "--resolve", "0.5", format="terminal")


def test_a_run_on_other_data_never_stands_in(runs):
    text = """rows: [{name: Softmax, where: attention=softmax}]
other_rows: true
columns: [{name: Clean, suite: clean}, {name: Dirty, suite: clean, where: data.label_noise=0.5}]"""
    found = [
        (row["row"], row["column"], row["seeds"]) for row in rows_of(table(runs, text, format="csv")) if row["mean"]
    ]
    assert found == [
        ("Softmax", "Clean", "3"),
        ("Softmax", "Dirty", "1"),
        ("rpc", "Clean", "3"),
        ("rpc lam=inf", "Clean", "3"),
    ]
    assert "No row has a score in the column 'Clean'" in mistake("report", runs / "dirty", "--table", "table.yaml")


def test_the_differences_leave_out_a_column_that_only_the_baseline_has(runs):
    text = """baseline: Softmax
rows: [{name: Softmax, where: attention=softmax}, {name: RPC, where: attention=rpc attention.lam=4}]
columns: [{name: Dirty, suite: clean, where: data.label_noise=0.5}, {name: Clean, suite: clean}]"""
    scores, differences = table(runs, text, format="markdown").split("Differences from Softmax")
    assert "| Model | Dirty | Clean |" in scores
    assert "| Model | Clean |" in differences
    assert "| RPC | −1.00 ± " in differences


def test_a_row_that_fits_two_experiments_is_refused_and_another_recipe_is_a_warning(runs):
    write_run("runs/deeper", "rpc", 0, [clean(70)], model={"depth": 4})
    Path("table.yaml").write_text(TABLE)
    refusal = mistake("report", runs, "--table", "table.yaml")
    assert refusal.endswith("to its `where`: model.depth=2 (3 seed(s)), model.depth=4 (1 seed(s)).")
    chosen = TABLE.replace("where: attention=rpc}", "where: attention=rpc model.depth=2}")
    assert rows_of(table(runs, chosen, format="csv"))[0]["seeds"] == "3"
    shutil.rmtree("runs/digits/rpc")
    assert "% Warnings: 'No' and 'Ours' also differ in model.depth" in table(runs)
    text = "rows: [{name: RPC, where: attention=rpc seed=range(2)}]\ncolumns: [{name: Clean, suite: clean}]"
    printed = table(runs / "digits/rpc-laminf", text)
    assert "'RPC' shows rpc lam=inf, which its `where` does not say" in printed
    assert "over 2 seeds" in printed


def test_swaps_other_weights_and_sample_limits_must_be_asked_for():
    folder = write_run("runs/rpc", "rpc", 0, [clean(60), clean(50, {"subset": {"samples": 30}})])
    add_records(folder, [clean(61)], hash="ema", kind="ema")
    add_swap(folder, "softmax", [clean(40)])
    text = """rows:
  - {name: RPC, where: attention=rpc}
  - {name: EMA, where: attention=rpc weights=ema}
  - {name: Swap, where: trained=rpc attention=softmax}
columns: [{name: All, suite: clean}, {name: Few, suite: clean, where: samples=30}]"""
    found = {
        (row["row"], row["column"]): row["mean"] or row["notes"] for row in rows_of(table("runs", text, format="csv"))
    }
    assert found == {
        ("RPC", "All"): "60.0",
        ("EMA", "All"): "61.0",
        ("Swap", "All"): "40.0",
        ("RPC", "Few"): "50.0",
        ("EMA", "Few"): "scored only under another protocol",
        ("Swap", "Few"): "scored only under another protocol",
    }


def test_skip_missing_leaves_out_and_names_rows_and_columns(runs):
    text = """skip_missing: true
baseline: QUEST
rows:
  - {name: QUEST, where: attention=quest}
  - {name: Softmax, where: attention=softmax}
  - {name: Paper, quoted: A paper, values: {PGD: 1, Clean: 2}}
columns:
  - {name: PGD, suite: pgd}
  - {name: Dirtier, suite: clean, where: data.label_noise=0.8}
  - {name: Clean, suite: clean}"""
    found = [(row["row"], row["column"], row["mean"]) for row in rows_of(table(runs, text, format="csv"))]
    assert found == [("Softmax", "Clean", "63.0"), ("Paper", "Clean", "2.0")]
    printed = table(runs, text, format="terminal")
    for part in (
        "No run has the suite pgd",
        "No run fits the row 'QUEST'",
        "No row has a score in the column 'Dirtier'",
    ):
        assert part in printed
    assert "Differences from" not in printed


def test_a_toy_run_stands_in_no_shipped_table(runs):
    assert "No run fits the row" in mistake("report", runs, "--table", "cifar")


@pytest.mark.parametrize("name", ["cifar", "from_scratch", "imagenet", "wikitext103", "ade20k"])
def test_a_shipped_table_names_the_recipe_of_its_sweep(name, monkeypatch):
    monkeypatch.setenv("DATA_ROOT", "data")
    words = run("train", f"sweep={name}", "attention=softmax", "seed=0", "--cfg", "job").splitlines()[-1]
    config = TrainConfig.from_dict(compose_one("train", [*shlex.split(words), "data.workers=0"])[0])
    task, trainer = check_options(config)[0], TrainerConfig(config.trainer, seed=0, batch_size=config.batch_size)
    settings = {"task": task.name, "model": task.shape.settings(), "optim": task.optimiser.settings()}
    settings |= trainer.settings(1) | {"augment": task.augmentation and asdict(task.augmentation)}
    settings = canonical(settings)
    spec = TableSpec.from_dict(read_plain_yaml(CONF / f"table/{name}.yaml"))
    where = {key: value for key, value in spec.where.items() if not key.startswith(("data.", "steps", "init_from."))}
    rows, columns = [RowSpec(name="Softmax", where={})], [ColumnSpec(name="Clean", suite="clean")]
    spec = replace(spec, where=where, rows=rows, columns=columns, baseline="")

    write_run("own", "softmax", 0, [clean(60)], **settings)
    assert Report.of(["own"], spec).tables[0].names == ["Softmax"]
    write_run("other", "softmax", 0, [clean(60)], **settings | {"batch_size": 2})
    with pytest.raises(UserError, match=r"The nearest run has batch_size=2\."):
        Report.of(["other"], spec)


def test_a_row_that_lost_seeds_says_so_and_cannot_win(runs):
    write_run("runs/digits/rpc-laminf/seed2", "rpc", 2, options={"lam": "inf"}, state="diverged")
    for seed in range(3):
        write_run(f"runs/digits/rpc/seed{seed}", "rpc", seed, state="failed")
    printed = table(runs, format="markdown")
    assert "1 of 3 seeds diverged" in printed
    assert "Ours: 3 of 3 seeds failed" in printed
    assert "No row beats every other row" in printed
    assert [row["state"] for row in rows_of(run("report", runs, "--format", "seeds"))].count("failed") == 3


def test_labels_show_what_was_set():
    base = read(write_run("run", "softmax", 0, optim={"lr": 0.002}) / "results.json")

    def labels(*changes):
        return row_labels([base | {"settings": base["settings"] | change} for change in ({}, *changes)])

    own = {"attention": {"name": "gated"}, "plugin_source": "a1"}
    assert labels(own) == ["softmax", "gated"]
    assert labels(own, own | {"plugin_source": "b2"})[1:] == ["gated plugin_source=a1", "gated plugin_source=b2"]
    adversarial = asdict(AdversarialConfig(eps=4 / 255))
    assert labels({"adversarial": adversarial}) == ["softmax", "softmax adversarial.eps=4/255"]
    assert all(IMPLIED.get(f"adversarial.{key}") == value for key, value in adversarial.items() if key != "eps")
    small = read_plain_yaml(CONF / "model/deit_tiny.yaml") | {"width": 384, "heads": 6}
    assert labels({"model": small})[1] == "softmax model=deit_small"
    many = [
        {"optim": base["settings"]["optim"] | {"lr": 1, "weight_decay": 1, "min_lr": 1, "eps": eps}} for eps in (1, 2)
    ]
    assert labels(many[0])[1] == "softmax optim.lr=1 optim.weight_decay=1 optim.min_lr=1 …"
    assert len(set(labels(*many))) == 3


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("attention=softmax", "attention=quest", "No run fits the row 'No' (data.label_noise=0 attention=quest)"),
        ("attention.lam=inf", "lam=inf", "did you mean attention.lam"),
        (", where: eps=4/255", "", "Several scores fit the column 'Attacked: 1.10'"),
        ("attention=softmax", "attention=softmax eps=4/255", "move it to the `where` of that suite's column"),
        ("eps=4/255", "eps=4", "mend its `where`, as in eps=1/255"),
        ("suite: fgsm", "suite: pgd", "choose from clean, fgsm"),
        ("metric: top1", "metric: acc", "choose from ece, top1"),
        ("{Top-1: 99.5}", "{Clean: 99.5}", "a value for 'Clean', which is not one column"),
        ("{Top-1: 99.5}", "{Top-1: '99,5'}", "give a number such as 71.49"),
        ('"Teo and Nguyen, Table 1"', "Teo and Nguyen, Table 1", "put quotes round a text that has a comma"),
        ("tab:main", "tab:a}b", "label is 'tab:a}b'; give only letters, digits and : . - _"),
        ("spread: std", "spread: sem", "spread is 'sem'; choose from ci95, std, none"),
        ("spread: std", "decimals: 10", "decimals is 10; give a whole number from 0 to 9"),
        ("spread: std", "wide: 1", "wide is 1; give true or false"),
        ("spread: std", "task: digits", "has no option 'task'"),
        ("50% of λ & more", "[a]", "caption is ['a']; give text, in quotes"),
        ("baseline: No", "baseline: RPC-SymViT", "choose from Ours, No, λ = ∞"),
        ("Ours, where: attention=rpc", "Ours", "The row 'Ours' has no `where`"),
        ("spread: std", "spread: std\nspread: ci95", "`spread` is given twice"),
        ("name: Ours", "name: No", "Two rows are named 'No'"),
        ("columns:", "cols:", "has no option 'cols'"),
        pytest.param(TABLE, "", "The table is empty", id="empty"),
    ],
)
def test_a_bad_table_is_named(runs, old, new, message):
    Path("table.yaml").write_text(TABLE.replace(old, new))
    assert message in mistake("report", runs, "--table", "table.yaml")


@pytest.mark.parametrize("name", group_choices("table"))
def test_a_shipped_table_is_valid_and_has_a_sweep(name):
    assert TableSpec.from_dict(read_plain_yaml(CONF / f"table/{name}.yaml")).label.startswith("tab:")
    assert name in group_choices("sweep") + group_choices("tune")
