"""The plain report and `load_results`, on made-up runs."""

import csv
import io
import shutil
import subprocess
import zipfile
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest

from robust_attention import load_results
from robust_attention.report.statistics import sample_difference_of
from robust_attention.runs.folder import add_summary
from tests.commands import mistake, read, run
from tests.report.synthetic import (
    add_records,
    add_swap,
    answers,
    clean,
    corruptions,
    fgsm,
    record,
    write,
    write_run,
    write_study,
)

AWKWARD = "=1+1 <b>a&b_c #%$^~{}[x]|é漢"


def write_seeds(variant, values, folder=None, **settings):
    for seed, value in enumerate(values):
        write_run(f"runs/{folder or variant}/seed{seed}", variant, seed, [clean(value)], **settings)


def lines(*words, suite="clean"):
    """The top-1 lines of the CSV file, by model and score."""
    rows = csv.DictReader(io.StringIO(run("report", "runs", *words, "--format", "csv")))
    return {(row["model"], row["score"]): row for row in rows if (row["suite"], row["metric"]) == (suite, "top1")}


@pytest.mark.parametrize(
    ("rpc", "winners"),
    [([70, 71, 72], ["rpc"]), ([50, 51, 52], ["symmetric"]), ([55, 65, 75], []), ([99], [])],
)
def test_a_winner_needs_an_interval_that_supports_it(rpc, winners):
    write_seeds("symmetric", [60, 61, 62])
    write_seeds("rpc", rpc)
    rows = lines()
    assert [model for (model, _), row in rows.items() if row["winner"] == "True"] == winners
    assert float(rows["rpc", "clean"]["difference"]) == pytest.approx(np.mean(rpc) - 61)
    assert float(rows["symmetric", "clean"]["margin_95"]) == pytest.approx(2.484, abs=1e-3)


@pytest.mark.parametrize(
    ("words", "baseline"),
    [
        ([], "symmetric"),
        (["--baseline", "rpc"], "rpc"),
        (["--baseline", "attention=rpc lam=9"], "rpc lam=9"),
        (["--baseline", "runs/softmax"], "softmax"),
        (["--baseline", "softmax seed=1", "--rows", "seeds"], "softmax seed=1"),
    ],
)
def test_the_baseline_is_chosen_by_label_words_or_folder(words, baseline):
    for variant in ("rpc", "softmax", "symmetric"):
        write_seeds(variant, [60, 61])
    write_seeds("rpc", [70], "lam9", options={"lam": 9})
    assert {row["baseline"] for row in lines(*words).values()} == {baseline}


def test_a_row_is_the_distinct_seeds_of_equal_settings():
    write_seeds("rpc", [60, 61])
    write_run("runs/elsewhere", "rpc", 2, [clean(62)])
    shutil.copytree("runs/rpc/seed0", "runs/copy")
    add_records(write_run("runs/second-try", "rpc", 1), [clean(99)], hash="other")
    add_records(Path("runs/rpc/seed0"), [clean(63)], hash="ema", kind="ema")
    write_seeds("rpc", [50], "other", options={"lam": "inf"}, optim={"lr": 0.01})
    assert {model: (row["seeds"], row["mean"]) for (model, _), row in lines().items()} == {
        "rpc": ("3", "61.0"),
        "rpc (EMA weights)": ("1", "63.0"),
        "rpc lam=inf optim.lr=0.01": ("1", "50.0"),
    }


def test_protocols_never_share_a_column():
    limited = clean(50, {"subset": {"samples": 30}}, samples=30)
    write_run("runs/rpc", "rpc", 0, [clean(60), limited, fgsm(30, levels=1), fgsm(20, levels=4)])
    assert {score: row["samples"] for (_, score), row in lines().items()} == {
        "clean": "200",
        "clean subset.samples=30": "30",
    }
    assert [score for _, score in lines(suite="fgsm")] == ["fgsm 1/255", "fgsm 4/255"]


def test_only_the_worst_case_over_the_most_attacks_is_shown():
    attacks = ["fgsm", "pgd"], ["fgsm", "pgd", "square"]
    scores = [record("worst_case", {"top1": 5}, {"data": "a", "attacks": one, "parts": one}) for one in attacks]
    write_run("runs/rpc", "rpc", 0, scores)
    assert list(lines(suite="worst_case")) == [("rpc", "worst_case (fgsm, pgd, square)")]


def test_metrics_chooses_the_columns_and_keeps_every_row():
    printed = run("report", write_study("runs"), "--metrics", "ece", "--format", "markdown")
    assert "| model | clean: ECE ↓ |\n" in printed
    assert "| model |\n| --- |\n| softmax |\n| rpc |\n" in printed  # The other task has no such metric.


def test_what_cannot_be_compared_is_named():
    write_seeds("rpc", [60, 61, 62, 63, 64])
    checkpoint = Path("runs/rpc/seed0/checkpoints/last.ckpt")
    checkpoint.parent.mkdir()
    with zipfile.ZipFile(checkpoint, "w") as archive:
        archive.writestr("last/data.pkl", "")
    with checkpoint.open("r+b") as stream:
        add_summary(stream, {"hashes": {"raw": "of later weights"}})
    Path("runs/rpc/seed1/results.json").write_text("{")
    write(Path("runs/rpc/seed2/status.json"), read("runs/rpc/seed2/status.json") | {"step": 5})
    write_run("runs/broken", "softmax", 0, state="failed")

    for format in ("terminal", "markdown", "csv", "html"):
        printed = run("report", "runs", "--format", format)
        for text in ("seed0: scores of superseded weights", "seed2: unfinished", "broken: failed", "is damaged"):
            assert text in printed
    assert [row["mean"] for row in lines().values()] == ["63.5"]


def test_single_models_are_compared_on_their_samples_and_only_a_swap_is_tested():
    trained, swapped = "1" * 40 + "0" * 10, "1" * 20 + "0" * 30
    add_swap(write_run("runs/softmax", "softmax", 0, [answers(trained)]), "pro", [answers(swapped)])
    write_run("runs/rpc", "rpc", 0, [answers(swapped)])
    rows = lines()
    swap, other = rows["softmax → pro", "clean"], rows["rpc", "clean"]
    expected = sample_difference_of(np.array(list(swapped), int) - np.array(list(trained), int))
    assert float(swap["difference_margin_95"]) == pytest.approx(expected.margin)
    assert (swap["interval_over"], swap["significant"]) == ("samples", "True")
    assert (other["interval_over"], other["significant"]) == ("samples", "")
    assert f"−40.00 ± {expected.margin:.2f} * ‡" in run("report", "runs", "--format", "terminal")


def test_load_results_has_the_scores_of_the_report():
    frame = load_results(write_study("runs"))
    top1 = frame.query("suite == 'clean' and metric == 'top1' and weights == 'last'")
    assert top1.groupby("attention.name").size().to_dict() == {"rpc": 5, "softmax": 3}
    assert top1[top1["attention.name"] == "softmax"]["value"].mean() == float(lines()["softmax", "clean"]["mean"])


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.text, self.pictures, self.tags = "", {}, set()
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        if tag == "img":
            self.pictures[dict(attributes)["alt"]] = dict(attributes)["src"]

    def handle_data(self, data):
        self.text += data


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    """The folder of a report on a sweep of λ, in which a run has an awkward name."""
    root = tmp_path_factory.mktemp("written")
    write_run(root / "runs" / AWKWARD, "rpc", 0, [clean(60), corruptions(40), fgsm(30)])
    write_run(root / "runs/plain", "rpc", 0, [clean(62), fgsm(35)], options={"lam": 9})
    (root / "report/report-plots").mkdir(parents=True)
    (root / "report/report-plots/mine.pdf").write_text("mine")
    (root / "report/report-plots/earlier.pdf").write_text("robust-attention report")
    run("report", root / "runs", "--against", "attention.lam", "--out", root / "report")
    return root / "report"


def test_names_stay_text_and_the_page_stands_alone(written):
    page = Page((written / "report.html").read_text())
    assert AWKWARD in page.text
    assert not page.tags & {"b", "script", "link"}
    assert {source.partition(";")[0] for source in page.pictures.values()} == {"data:image/svg+xml"}

    rows = csv.DictReader(io.StringIO((written / "report.csv").read_text()))
    assert {row["runs"] for row in rows} == {"'" + AWKWARD, "plain"}
    assert r"=1+1 &lt;b&gt;a&amp;b\_c" in (written / "report.md").read_text()
    assert r"=1+1 \textless{}b\textgreater{}a\&b\_c \#\%\$" in (written / "report.tex").read_text()


def test_each_plot_is_a_pdf_and_only_earlier_plots_are_removed(written):
    plots = {file.stem.removeprefix("digits-"): file.read_bytes() for file in (written / "report-plots").iterdir()}
    assert plots.pop("mine") == b"mine"
    assert sorted(plots) == [
        "accuracy-against-budget-fgsm",
        "accuracy-against-severity-corruptions-generated",
        "differences",
        "heat-map-corruptions-generated",
        "robustness-against-cost-fgsm-4-255-partial-top-1",
        "robustness-against-the-clean-score-fgsm-4-255-partial-top-1",
        "scores-against-attention-lam-clean-top-1",
        "scores-against-attention-lam-fgsm-4-255-partial-top-1",
        "training-curves-train-layer0-shrinkage-share",
        "training-curves-train-loss",
    ]
    assert all(content.startswith(b"%PDF") and b"/Type3" not in content for content in plots.values())


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_the_latex_compiles_and_a_table_and_a_plot_fit_a_paper(written):
    table = Path(__file__).parent / "golden/table.yaml"
    Path("table.tex").write_text(run("report", write_study("runs"), "--table", table, "--format", "latex"))
    shutil.copy(written / "report-plots/digits-scores-against-attention-lam-clean-top-1.pdf", "plot.pdf")
    shutil.copy(written / "report.tex", "report.tex")
    preamble = r"\documentclass[twocolumn]{article}\usepackage{booktabs,graphicx}"
    body = r"\noindent\includegraphics{plot}\input{table}"
    Path("paper.tex").write_text(rf"{preamble}\begin{{document}}{body}\end{{document}}")
    for name in ("report.tex", "paper.tex"):
        done = subprocess.run(["pdflatex", "-halt-on-error", name], capture_output=True, input=b"")
        assert done.returncode == 0, done.stdout[-2000:]
    assert b"Overfull" not in done.stdout


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["absent"], "no run in absent"),
        (["--baseline", "quest"], "the rows are softmax; rpc; "),
        (["--baseline", "attention=rpc"], "fits several rows (rpc; rpc lam=inf)"),
        (["--metrics", "miou"], "choose from ece, perplexity, top1"),
        (["--resolve", "0"], "--resolve is 0; give a number in (0, inf)"),
        (["--against", "lam", "--format", "html"], "choose from attention.lam"),
        (["--against", "lam", "--format", "csv"], "--format csv has none"),
        (["--table", "cifar", "--rows", "seeds"], "--rows is not for --table"),
    ],
)
def test_a_mistake_is_named(words, message):
    assert message in mistake("report", write_study("runs"), *words)
