import csv
import io
import shlex
import shutil
import subprocess
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

from robust_attention.config.composing import compose_one
from robust_attention.config.files import read_table_yaml
from robust_attention.files import write_json
from robust_attention.jobs.config import TrainConfig
from robust_attention.jobs.train import check_options
from robust_attention.report.defaults import IMPLIED
from robust_attention.report.experiments import Row
from robust_attention.report.labels import row_labels
from robust_attention.report.load import ScoredRun
from robust_attention.report.selection import Selection
from robust_attention.report.spec import TableSpec
from robust_attention.report.statistics import sample_difference_of
from robust_attention.runs.settings import canonical
from robust_attention.training.config import AdversarialConfig
from robust_attention.training.trainer import TrainerConfig
from robust_attention.version import CONF, group_choices
from tests.commands import TINY, mistake, read, records, run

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


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    root = tmp_path_factory.mktemp("sweep")
    short = *TINY, "suite=fgsm", "suites.fgsm.eps=[1/255,4/255]", "suites.fgsm.samples=8", "trainer.max_steps=1"
    short += ("trainer.limit_val_batches=1",)
    run("train", "-m", *short, "attention=softmax,rpc", "attention.lam=4,inf", "seed=0,1,2", runs_root=root)
    run("train", *short, "attention=softmax", "data.label_noise=0.5", runs_root=root / "dirty")
    for name, values in SCORES.items():
        for seed, value in enumerate(values):
            (file,) = root.glob(f"digits/{name}-vit*/seed{seed}/records/clean-*.json")
            write_json(file, read(file) | {"metrics": read(file)["metrics"] | {"top1": value}})
    return root


def table(runs, text=TABLE, *options, format="latex"):
    Path("table.yaml").write_text(text)
    return run("report", runs, "--table", "table.yaml", "--format", format, *options)


def rows_of(text):
    return list(csv.DictReader(io.StringIO(text)))


def test_a_table_has_the_chosen_rows_and_columns(runs):
    text = table(runs)
    lines = [line.split(" & ")[:2] for line in text.splitlines() if " & " in line]
    assert lines[1:6] == [
        ["Model", "Top-1"],
        ["Ours", r"62.00 $\pm$ 2.95"],
        ["No", r"63.00 $\pm$ 3.00"],
        [r"$\lambda$ = $\infty$", r"\textbf{90.10 $\pm$ 0.10}"],
        [r"RPC-SymViT\textsuperscript{a}~\cite{teo24}", "99.50"],
    ]
    assert lines[8][1].startswith(r"$-$1.00 $\pm$")
    for part in (r"\caption{50\% of $\lambda$ \& more}", r"\label{tab:main}", "(a) Teo and Nguyen, Table 1.", "& 1.10"):
        assert part in text
    assert "documentclass" not in text
    assert r"63.00 $\pm$ 7.45" in table(runs, TABLE.replace("spread: std", ""))
    assert "| RPC-SymViT (quoted, a) | 99.50 | – |" in table(runs, format="markdown")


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
    shutil.copytree(runs / "digits", "runs")
    other = shutil.copytree(next(runs.glob("digits/rpc-vit*/seed0")), Path("runs/usual"))
    results = read(other / "results.json")
    results["settings"]["model"]["width"] = 64  # The task's default, which the sweep has changed.
    write_json(other / "results.json", results)
    Path("table.yaml").write_text(TABLE)
    refusal = mistake("report", "runs", "--table", "table.yaml")
    assert refusal.endswith("to its `where`: model.width=16 (3 seed(s)), model.width=64 (1 seed(s)).")
    chosen = TABLE.replace("where: attention=rpc}", "where: attention=rpc model.width=16}")
    assert rows_of(table("runs", chosen, format="csv"))[0]["seeds"] == "3"
    for folder in Path("runs").glob("rpc-vit*"):
        shutil.rmtree(folder)
    assert "% Warnings: 'No' and 'Ours' also differ in model.width" in table("runs")
    text = "rows: [{name: RPC, where: attention=rpc seed=range(2)}]\ncolumns: [{name: Clean, suite: clean}]"
    printed = table(next(runs.glob("digits/rpc-laminf*")), text)
    assert "'RPC' shows rpc lam=inf, which its `where` does not say" in printed
    assert "over 2 seeds" in printed


def test_a_toy_run_stands_in_no_shipped_table(runs):
    shipped = (CONF / "table/cifar.yaml").read_text()
    assert "No run fits the row" in mistake("report", runs, "--table", "cifar")
    printed = table(runs / "digits", shipped.replace("where: steps=9700\nexact: true\n", ""), format="terminal")
    assert "RPC, λ = ∞  90.10" in printed
    assert "No run fits the row 'QUEST'" in printed
    assert "No run has the suite cifar_c" in printed


@pytest.mark.parametrize("name", ["cifar", "from_scratch", "imagenet", "wikitext103", "ade20k"])
def test_a_shipped_table_names_the_recipe_of_its_sweep(name, monkeypatch):
    monkeypatch.setenv("DATA_ROOT", "data")
    words = run("train", f"sweep={name}", "attention=softmax", "seed=0", "--cfg", "job").splitlines()[-1]
    config = TrainConfig.from_dict(compose_one("train", [*shlex.split(words), "data.workers=0"])[0])
    task, trainer = check_options(config)[0], TrainerConfig(config.trainer, seed=0, batch_size=config.batch_size)
    settings = {"task": task.name, "model": task.shape.settings(), "optim": task.optimiser.settings()}
    settings |= trainer.settings(1) | {"augment": task.augmentation and asdict(task.augmentation)}
    row = Row(canonical(settings), "", runs=[ScoredRun("", Path(), {"task": task.name, "seed": 0}, [])])
    spec = TableSpec.from_dict(read_table_yaml(CONF / f"table/{name}.yaml"))
    where = {key: value for key, value in spec.where.items() if not key.startswith(("data.", "steps", "init_from."))}
    selection = Selection(replace(spec, columns=[]), [])
    assert selection._misfits(row, where) == []
    assert selection._misfits(replace(row, settings=row.settings | {"batch_size": 2}), where) == ["batch_size"]


def lose(folder, state="diverged"):
    write_json(folder / "status.json", read(folder / "status.json") | {"state": state, "error": "The loss is NaN."})


@pytest.mark.parametrize("format", ["latex", "markdown", "terminal"])
def test_a_row_that_lost_seeds_says_so_and_cannot_win(runs, format):
    shutil.copytree(runs / "digits", "runs")
    lose(next(Path("runs").glob("rpc-laminf*/seed2")))
    for folder in Path("runs").glob("rpc-vit*/seed*"):
        lose(folder, "failed")
    printed = "\n".join(line for line in table("runs", format=format).splitlines() if not line.startswith("%"))
    assert "1 of 3 seeds diverged" in printed
    assert "Ours: 3 of 3 seeds failed" in printed
    assert "No row beats every other row" in printed
    assert "1 of 3 seeds diverged" in run("report", "runs", "--format", format)
    found = rows_of(table("runs", format="csv"))
    assert [(row["seeds_diverged"], row["winner"]) for row in found if row["row"] == "λ = ∞"] == [("1", "False")] * 2
    assert [row["state"] for row in rows_of(run("report", "runs", "--format", "seeds"))].count("failed") == 3


def test_an_empty_cell_is_explained(runs):
    shutil.copytree(runs / "digits", "runs")
    for file in Path("runs").glob("rpc-vit*/seed*/records/fgsm*"):
        if read(file)["protocol"]["eps"] > 0.01:
            file.unlink()
    assert "– Ours in Attacked: 1.10: scored only under another protocol." in table("runs", format="markdown")


def test_single_models_are_compared_on_their_samples(trained_run):
    shutil.copytree(trained_run, "run")
    run("eval", checkpoint="run", attention="softmax")
    (swap,) = Path("run/swaps").iterdir()
    right = [np.array(list(records(one, "clean")[0]["per_sample"]["clean"]["correct"]), int) for one in (swap, "run")]
    row = rows_of(run("report", "run", "--format", "csv"))[1]
    assert (row["model"], row["interval_over"]) == ("rpc → softmax", "samples")
    assert row["significant"] in ("True", "False")
    assert float(row["difference_margin_95"]) == pytest.approx(sample_difference_of(right[0] - right[1]).margin)
    assert "covers the choice of the test set, and not the training" in run("report", "run", "--format", "terminal")
    text = "rows: [{name: a, where: trained=rpc attention=softmax}]\ncolumns: [{name: b, suite: clean}]"
    assert rows_of(table("run", text, format="csv"))[0]["mean"] == row["mean"]


def test_one_seed_is_compared_with_another(runs):
    rows = rows_of(run("report", runs / "digits", "--rows", "seeds", "--format", "csv", "--baseline", "softmax seed=1"))
    row = next(row for row in rows if (row["model"], row["suite"]) == ("softmax seed=2", "fgsm"))
    assert (row["baseline"], row["interval_over"], row["significant"]) == ("softmax seed=1", "samples", "")


def test_the_seeds_file_has_a_row_for_each_seed(runs):
    rows = rows_of(run("report", runs, "--format", "seeds"))
    assert len(rows) == 10
    own = [(row["seed"], float(row["clean: top1"])) for row in rows if row["attention.lam"] == "inf"]
    assert own == list(zip("012", SCORES["rpc-laminf"], strict=True))


def test_two_seeds_far_apart_show_their_range(runs):
    folders = [shutil.copytree(next(runs.glob(f"digits/softmax*/seed{seed}")), f"two/{seed}") for seed in (0, 1)]
    (file,) = Path(folders[0]).glob("records/clean-*")
    write_json(file, read(file) | {"metrics": {"top1": 46}})
    assert "54.50 (46.00 to 63.00)" in run("report", "two", "--format", "terminal")


def test_labels_show_what_was_set(runs):
    base = read(next(runs.glob("digits/softmax*/seed0/results.json")))

    def labels(*changes):
        return row_labels([base | {"settings": base["settings"] | change} for change in ({}, *changes)])

    own = {"attention": {"name": "gated"}, "plugin_source": "a1"}
    assert labels(own) == ["softmax", "gated"]
    assert labels(own, own | {"plugin_source": "b2"})[1:] == ["gated plugin_source=a1", "gated plugin_source=b2"]
    adversarial = asdict(AdversarialConfig(eps=4 / 255))
    assert labels({"adversarial": adversarial}) == ["softmax", "softmax adversarial.eps=4/255"]
    assert all(IMPLIED.get(f"adversarial.{key}") == value for key, value in adversarial.items() if key != "eps")
    small = read_table_yaml(CONF / "model/deit_tiny.yaml") | {"width": 384, "heads": 6}
    assert labels({"model": small})[1] == "softmax model=deit_small"
    many = [
        {"optim": base["settings"]["optim"] | {"lr": 1, "weight_decay": 1, "min_lr": 1, "eps": eps}} for eps in (1, 2)
    ]
    assert labels(many[0])[1] == "softmax optim.lr=1 optim.weight_decay=1 optim.min_lr=1 …"
    assert len(set(labels(*many))) == 3


@pytest.mark.slow
def test_plots_are_pdf_files_that_fit_a_paper(runs):
    Path("report/report-plots").mkdir(parents=True)
    Path("report/report-plots/mine.pdf").write_text("mine")
    run("report", runs / "digits", "--against", "attention.lam")
    plots = {file.stem: file.read_bytes() for file in Path("report/report-plots").iterdir()}
    for name in ("scores-against-attention-lam-clean", "against-the-clean-score-fgsm", "against-cost-fgsm", "budget"):
        assert any(name in stem and content.startswith(b"%PDF") for stem, content in plots.items())
    assert not any(b"/Type3" in content for content in plots.values())
    assert plots["mine"] == b"mine"
    assert "choose from attention.lam" in mistake("report", runs / "digits", "--against", "lam")
    if not shutil.which("pdflatex"):
        pytest.skip("compiling needs pdflatex")
    Path("table.tex").write_text(table(runs))
    plot = r"\includegraphics{report/report-plots/digits-scores-against-attention-lam-clean-top-1}"
    preamble = r"\documentclass[twocolumn]{article}\usepackage{booktabs,graphicx}"
    Path("paper.tex").write_text(rf"{preamble}\begin{{document}}\noindent{plot}\input{{table}}\end{{document}}")
    done = subprocess.run(["pdflatex", "-halt-on-error", "paper.tex"], capture_output=True, input=b"")
    assert done.returncode == 0
    assert b"Overfull" not in done.stdout


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("attention=softmax", "attention=quest", "No run fits the row 'No' (data.label_noise=0 attention=quest)"),
        ("attention.lam=inf", "lam=inf", "did you mean attention.lam"),
        (", where: eps=4/255", "", "Several scores fit the column 'Attacked: 1.10'"),
        ("attention=softmax", "attention=softmax eps=4/255", "move it to the `where` of that suite's column"),
        ("eps=4/255", "eps=4", "as in eps=1/255"),
        ("suite: fgsm", "suite: pgd", "choose from clean, fgsm"),
        ("metric: top1", "metric: acc", "choose from ece, top1, top5"),
        ("{Top-1: 99.5}", "{Clean: 99.5}", "a value for 'Clean', which is not one column"),
        ("{Top-1: 99.5}", "{Top-1: '99,5'}", "give a number such as 71.49"),
        ('"Teo and Nguyen, Table 1"', "Teo and Nguyen, Table 1", "put quotes round a text that has a comma"),
        ("tab:main", "tab:a}b", "use letters, digits"),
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
    assert TableSpec.from_dict(read_table_yaml(CONF / f"table/{name}.yaml")).label.startswith("tab:")
    assert name in group_choices("sweep")
