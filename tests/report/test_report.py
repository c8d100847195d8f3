import csv
import io
import shutil
import subprocess
from html.parser import HTMLParser
from pathlib import Path

import pytest
import torch
from scipy import stats

from robust_attention.files import write_json
from robust_attention.report.statistics import difference_of, mean_of
from tests.commands import TINY, mistake, read, run

AWKWARD = "=1+1 <b>a&b_c #%$^~{}[x]|é漢"


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    root = tmp_path_factory.mktemp("sweep")
    words = "suite=[corruptions,patch_corruption,fgsm]", "suites.fgsm.eps=[1/255,4/255]", "trainer.max_steps=2"
    words += "suites.corruptions.corruptions=[fog,contrast]", "suites.corruptions.severities=[1,5]"
    words += "suites.corruptions.samples=8", "suites.patch_corruption.samples=8", "suites.fgsm.samples=8"
    run("train", "-m", *TINY, *words, "attention=symmetric,rpc", "seed=0,1,2", runs_root=root)
    return root


@pytest.fixture
def runs(sweep):
    return shutil.copytree(sweep, Path("runs"))


def folder(variant, seed):
    return next(Path("runs/digits").glob(f"{variant}-vit*/seed{seed}"))


def set_clean(variant, values):
    for seed, value in enumerate(values):
        (file,) = folder(variant, seed).glob("records/clean-*.json")
        write_json(file, read(file) | {"metrics": {"top1": value}})


def table(*words, suite="clean"):
    rows = csv.DictReader(io.StringIO(run("report", "runs", *words, "--format", "csv")))
    return {(row["model"], row["score"]): row for row in rows if (row["suite"], row["metric"]) == (suite, "top1")}


def test_intervals_equal_scipys():
    a, b = [64.1, 66.0, 65.2, 63.0], [61.0, 61.4, 60.9]
    for estimate, result in (
        (mean_of(a), stats.ttest_1samp(a, 0)),
        (difference_of(a, b), stats.ttest_ind(a, b, equal_var=False)),
    ):
        assert (estimate.value - estimate.margin, estimate.value + estimate.margin) == pytest.approx(
            result.confidence_interval()
        )


@pytest.mark.parametrize(
    ("rpc", "winners"),
    [([70, 71, 72], ["rpc"]), ([50, 51, 52], ["symmetric"]), ([55, 65, 75], [])],
)
def test_a_winner_needs_an_interval_that_supports_it(runs, rpc, winners):
    set_clean("symmetric", [60, 61, 62])
    set_clean("rpc", rpc)
    rows = table()
    assert [model for (model, _), row in rows.items() if row["winner"] == "True"] == winners
    assert float(rows["rpc", "clean"]["difference"]) == pytest.approx(rpc[1] - 61)
    assert float(rows["symmetric", "clean"]["margin_95"]) == pytest.approx(2.484, abs=1e-3)
    assert float(table("--baseline", "rpc")["symmetric", "clean"]["difference"]) == pytest.approx(61 - rpc[1])


def test_one_seed_is_said_and_wins_nothing(runs):
    set_clean("rpc", [99])
    printed = run("report", folder("rpc", 0), folder("symmetric", 0), "--format", "terminal")
    assert "99.00 (1 seed)" in printed
    assert "With one seed there is no interval" in printed
    assert "*" not in printed


def test_rows_differ_by_what_affects_training(runs):
    run("train", *TINY, "trainer.max_steps=2", "data.workers=1", "max_device_batch=8", seed=3, run_dir="runs/elsewhere")
    run("train", *TINY, "trainer.max_steps=2", "attention.lam=inf", "optim.lr=0.01")
    shutil.copytree(folder("rpc", 0), "runs/copy")
    assert {model: row["seeds"] for (model, _), row in table().items()} == {
        "symmetric": "3",
        "rpc": "4",
        "rpc lam=inf optim.lr=0.01": "1",
    }


def test_protocols_never_share_a_column(runs):
    run("eval", "suites.clean.samples=30", checkpoint=folder("rpc", 0))
    run("eval", "suites.fgsm.protocol=normalised", "suites.fgsm.eps=4/255", suite="fgsm", checkpoint=folder("rpc", 0))
    assert {key: row["samples"] for key, row in table().items() if key[0] == "rpc"} == {
        ("rpc", "clean"): "359",
        ("rpc", "clean subset.samples=30 subset.seed=0"): "30",
    }
    assert {score for _, score in table(suite="fgsm")} == {"fgsm 1/255", "fgsm 4/255", "fgsm 4/255 (normalised space)"}


def test_what_cannot_be_compared_is_named(runs):
    file = folder("rpc", 0) / "checkpoints/last.ckpt"
    stored = torch.load(file, weights_only=True)
    stored["state_dict"]["head.bias"] += 1
    torch.save(stored, file)
    (folder("symmetric", 1) / "results.json").write_text("{")
    run("train", *TINY, "trainer.max_time=00:00:00:00", run_dir="runs/stopped")
    mistake("train", *TINY, "optim.lr=1e30", "optim.warmup_epochs=0", "trainer.max_steps=5", run_dir="runs/broken")

    for style in ("terminal", "markdown", "csv", "html"):
        printed = run("report", "runs", "--format", style)
        for text in ("seed0: scores of superseded weights", "stopped: unfinished", "broken: failed", "is damaged"):
            assert text in printed
    assert [row["seeds"] for row in table().values()] == ["2", "2"]


def test_weights_chosen_on_the_scored_split_are_marked(runs):
    run("eval", checkpoint="runs/digits/rpc*/*/checkpoints/best.ckpt")
    marked = {model: row["chosen_on_scored_split"] for (model, _), row in table().items()}
    assert marked == {"symmetric": "False", "rpc": "False", "rpc (best weights)": "True"}
    assert "† These weights were chosen on the scored split" in run("report", "runs", "--format", "markdown")


def test_results_without_their_checkpoints_still_report_with_their_cost(runs):
    for checkpoints in list(runs.glob("*/*/*/checkpoints")):
        shutil.rmtree(checkpoints)
    rpc, symmetric = table()["rpc", "clean"], table()["symmetric", "clean"]
    assert rpc["parameters"] == symmetric["parameters"]
    assert int(rpc["macs"]) - int(symmetric["macs"]) == 3 * 2 * 17 * 17 * 16
    assert min(float(rpc[key]) for key in ("samples_per_second", "training_hours")) > 0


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


@pytest.fixture
def awkward_report(sweep):
    shutil.copytree(next(sweep.glob("digits/rpc*/seed0")), AWKWARD)
    shutil.copytree(next(sweep.glob("digits/sym*/seed0")), "plain")
    assert "Cells: 0 scored" in run("eval", checkpoint=AWKWARD)
    run("report", AWKWARD, "plain")
    return Path("report")


def test_names_stay_text_and_the_page_stands_alone(awkward_report):
    page = Page((awkward_report / "report.html").read_text())
    assert AWKWARD in page.text
    assert not page.tags & {"b", "script", "link"}
    assert all(source.startswith("data:image/svg+xml") for source in page.pictures.values())
    wanted = "severity: corruptions (generated)", "patch_corruption: noise", "budget: fgsm", "curves: train/loss"
    assert all(any(text in title for title in page.pictures) for text in wanted)
    assert "contrast" in page.text

    rows = csv.DictReader(io.StringIO((awkward_report / "report.csv").read_text()))
    assert {row["runs"] for row in rows} == {"'" + AWKWARD, "plain"}
    assert r"=1+1 &lt;b&gt;a&amp;b\_c" in (awkward_report / "report.md").read_text()
    assert r"=1+1 \textless{}b\textgreater{}a\&b\_c \#\%\$" in (awkward_report / "report.tex").read_text()


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_the_latex_compiles(awkward_report):
    done = subprocess.run(
        ["pdflatex", "-halt-on-error", "report.tex"], cwd=awkward_report, capture_output=True, input=b""
    )
    assert done.returncode == 0, done.stdout[-2000:]


def test_mistakes_are_named(runs):
    assert "no run in absent" in mistake("report", "runs", "absent")
    assert "the rows are symmetric; rpc" in mistake("report", "runs", "--baseline", "softmax")
    assert "choose from ece, top1, top5" in mistake("report", "runs", "--metrics", "miou")
