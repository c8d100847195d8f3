"""A paper's columns, emphasis and plots, on made-up runs."""

import csv
import io
from pathlib import Path

import pytest
import yaml

from robust_attention import load_results
from robust_attention.report import plots
from robust_attention.report.document import Report
from robust_attention.report.spec import TableSpec
from robust_attention.runs.metrics import ALEXNET_ERRORS
from tests.commands import mistake, run
from tests.report.synthetic import HIDDEN, clean, corruptions, fgsm, record, write_run

MEANS = {"softmax": 60, "rpc": 70, "pro": 65}
ROWS = [{"name": name, "where": f"attention={name}"} for name in MEANS]
CLEAN = {"name": "Clean", "suite": "clean"}


@pytest.fixture(autouse=True)
def runs(_in_own_folder):
    for name, mean in MEANS.items():
        for seed, luck in enumerate([-0.5, 0, 0.5]):
            attacked = fgsm(mean - 30 + luck, warnings=[HIDDEN] * (name == "rpc"))
            write_run(f"runs/{name}/seed{seed}", name, seed, [clean(mean + luck), corruptions(mean - 20), attacked])


def content(*columns, **keys):
    return {"rows": ROWS, "columns": list(columns), "spread": "none", "decimals": 1} | keys


def table(*columns, format="markdown", command=run, **keys):
    Path("table.yaml").write_text(yaml.safe_dump(content(*columns, **keys)))
    return command("report", "runs", "--table", "table.yaml", "--format", format)


def test_costs_corruptions_severities_and_means():
    printed = table(
        {"name": "Params", "cost": "parameters", "decimals": 2},
        {"name": "MACs", "cost": "macs"},
        {"name": "Speed", "cost": "samples_per_second"},
        {"name": "Memory", "cost": "peak_memory", "decimals": 1},
        {"name": "Mean", "mean": ["Fog", "Clean"]},
        {"name": "Fog", "suite": "corruptions", "corruption": "fog", "decimals": 0},
        {"name": "Worst", "suite": "corruptions", "severity": 5},
        {"name": "Both", "suite": "corruptions", "corruption": ["fog", "contrast"], "severity": 1},
        CLEAN,
    )
    assert "| Model | Params | MACs | Speed | Memory (MiB) | Mean | Fog | Worst | Both | Clean |" in printed
    assert "| softmax | 1.07K | 5.0K | 78 | 12.5 | 51.0 | 42 | 35.5 | 44.5 | 60.0 |" in printed
    assert "Speed and memory are of training, on 1 × CPU." in printed


def test_a_group_of_corruptions_and_its_corruption_error():
    cells = {
        f"{name}/{level}": {"samples": 9, "top1": 100 - error / 2}
        for name, error in ALEXNET_ERRORS.items()
        for level in range(1, 6)
    }
    write_run("runs/quest", "quest", 0, [record("imagenet_c", {"top1": 60, "mce": 50}, {}, cells=cells)])
    columns = (
        {"name": metric, "suite": "imagenet_c", "corruption": "noise", "metric": metric} for metric in ("top1", "mce")
    )
    assert "| Q | 54.9 | 50.0 |" in table(*columns, rows=[{"name": "Q", "where": "attention=quest"}])


def test_each_corruption_is_in_the_frame_and_in_the_csv_files():
    frame = load_results("runs/rpc/seed0").set_index("metric")
    assert frame.loc[["top1/fog", "top1/contrast"], ["value", "samples"]].to_numpy().tolist() == [[52, 400], [48, 400]]
    rows = csv.DictReader(io.StringIO(run("report", "runs", "--format", "csv")))
    assert [float(row["mean"]) for row in rows if row["metric"] == "top1/fog"] == [42, 47, 52]
    assert "top1/contrast" in run("report", "runs", "--format", "seeds")


def test_ranks_skip_a_flattered_score_and_significance_keeps_its_own_mark():
    columns = CLEAN, {"name": "ECE", "suite": "clean", "metric": "ece"}, {"name": "FGSM", "suite": "fgsm"}
    printed = table(*columns, {"name": "Mean", "mean": ["Clean", "FGSM"]}, emphasis="rank")
    assert r"| rpc | **70.0 \*** | **5.6 \*** | 40.0 ! | 55.0 ! |" in printed
    assert "| pro | <u>65.0</u> | <u>5.9</u> | **35.0** | **50.0** |" in printed
    assert r"\underline{65.0}" in table(CLEAN, emphasis="rank", format="latex")
    assert "70.0 * (1st)" in table(CLEAN, emphasis="rank", format="terminal")
    assert table(CLEAN, emphasis="rank", decimals=0, rows=[*ROWS, ROWS[1] | {"name": "tie"}]).count("**70**") == 2


def test_differences_in_cells_rules_quoted_spreads_and_mathematics_in_a_bare_tabular():
    rows = [ROWS[0], ROWS[1] | {"group": "50%", "latex": r"RPC, $\lambda=4$"}, ROWS[2] | {"group": "50%", "rule": True}]
    rows.append({"name": "$x$", "quoted": "A paper", "values": {"Clean": "71.49 ± 0.2", "Params": "5.7K"}})
    columns = CLEAN | {"latex": r"Top-1 $\uparrow$"}, {"name": "Params", "cost": "parameters"}
    printed = table(*columns, rows=rows, baseline="softmax", differences="cell", bare=True, format="latex")
    assert [line for line in printed.splitlines() if not line.startswith("%")] == [
        r"\begin{tabular}{lrr}",
        r"\toprule",
        r"Model & {Top-1 $\uparrow$} & Params \\",
        r"\midrule",
        r"softmax & 60.0 \phantom{(+0.0)} & 1.1K \\",
        r"\midrule",
        r"\multicolumn{3}{l}{\emph{50\%}} \\",
        r"{RPC, $\lambda=4$} & \textbf{70.0 (+10.0*)} & 1.1K \\",
        r"\midrule",
        r"pro & 65.0 (+5.0*) & 1.1K \\",
        r"\midrule",
        r"\multicolumn{3}{l}{\emph{Quoted}} \\",
        r"\$x\$\textsuperscript{a} & 71.5 $\pm$ 0.2 & 5.7K \\",
        r"\bottomrule",
        r"\end{tabular}",
    ]
    assert "% Note: A difference with * is significant" in printed
    assert r"\caption{At $\epsilon$}" in table(CLEAN, caption="At ε", caption_latex=r"At $\epsilon$", format="latex")


@pytest.mark.parametrize(
    ("column", "message"),
    [
        ({"cost": "flops"}, "choose from parameters, macs, samples_per_second, peak_memory"),
        ({"cost": "macs", "suite": "clean"}, "needs one of `suite`, `cost` and `mean`"),
        ({"cost": "macs", "severity": 1}, "`severity` would do nothing"),
        (
            {"suite": "corruptions", "corruption": "fogg"},
            "choose from the corruptions fog, contrast and the severities 1, 5",
        ),
        ({"suite": "corruptions", "corruption": "weather"}, "score the rest with eval"),
        ({"suite": "corruptions", "severity": [1, 2]}, "the severities 1, 5"),
        ({"suite": "clean", "corruption": "fog"}, "has no corruptions"),
        ({"mean": ["Clean", "Dirty"]}, "a mean of 'Dirty', which is not one column"),
        ({"mean": ["Clean", "ECE"]}, "would average top-1 and ECE"),
    ],
)
def test_a_column_that_cannot_be_filled_is_named(column, message):
    ece = {"name": "ECE", "suite": "clean", "metric": "ece"}
    assert message in table(CLEAN, ece, {"name": "X"} | column, command=mistake)


@pytest.mark.parametrize("spread", ["ci95", "std"])
def test_plots_have_the_tables_rows_names_and_colours_and_draw_few_seeds(spread):
    rows = [{"name": "Ours", "where": "attention=pro seed=[0,2]"}, {"name": "Theirs", "where": "attention=softmax"}]
    columns = CLEAN, {"name": "FGSM", "suite": "fgsm"}
    (shown,) = Report.of(["runs"], TableSpec.from_dict(content(*columns, rows=rows, spread=spread))).tables
    (view,) = plots.views_of(shown)
    drawn = {plot.gallery: plot.axes for plot in plots.plots_of(view, None)}
    assert "Accuracy against severity" not in drawn
    for axes in drawn.values():
        handles, labels = axes.get_legend_handles_labels()
        colours = [getattr(handle, "lines", [handle])[0].get_color() for handle in handles]
        assert list(zip(labels, colours, strict=True)) == [("Ours", "#1f77b4"), ("Theirs", "#ff7f0e")]
    budget = drawn["Accuracy against budget"]
    dots = next(line for line in budget.lines if line.get_marker() == ".")
    assert list(dots.get_ydata()) == [90, 90, 34.5, 35.5]
    assert len(budget.collections) == (2 if spread == "std" else 0)
    low, high = drawn["Robustness against the clean score"].get_ylim()
    assert 28 < low < high < 37
