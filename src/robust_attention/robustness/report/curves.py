"""The numbers behind a comparison's plots."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from statistics import fmean

from robust_attention.hashing import digest
from robust_attention.robustness.records import Record
from robust_attention.robustness.report.comparison import Comparison, Row, Score
from robust_attention.robustness.report.labels import column_titles

_ACCURACY = "top-1 (%)"
_CORRUPTION_SUITES = ("corruptions", "imagenet_c")


@dataclass(frozen=True)
class Curves:
    """For each row and each x, one value for each seed."""

    title: str
    x_label: str
    y_label: str
    points: dict[Row, dict[float, list[float]]] = field(default_factory=lambda: defaultdict(lambda: defaultdict(list)))


@dataclass(frozen=True)
class HeatMap:
    """Top-1 for each row and corruption, averaged over severities and seeds."""

    title: str
    values: dict[Row, dict[str, float]]


def _grid(record: Record) -> Iterator[tuple[str, float, float]]:
    """The kind, level and top-1 of each cell named `<kind>/<level>`."""
    for name, cell in record["cells"].items():
        if not cell.get("reference"):
            kind, _, level = name.partition("/")
            yield kind, float(level), cell["top1"]


def _by_level(comparison: Comparison, score: Score, plot: Curves, only: str | None = None) -> Curves:
    for row in comparison.rows:
        for record in row.records(score.key):
            levels = defaultdict(list)
            for kind, level, top1 in _grid(record):
                if only in (None, kind):
                    levels[level].append(top1)
            if "clean" in record["cells"]:
                levels.setdefault(0, [record["cells"]["clean"]["top1"]])
            for level, values in levels.items():
                plot.points[row][level].append(fmean(values))
    return plot


def severity_curves(comparison: Comparison) -> Iterator[Curves]:
    for score in comparison.scores:
        if score.key[0] in _CORRUPTION_SUITES:
            yield _by_level(comparison, score, Curves(score.title, "severity", _ACCURACY))
        for fill in score.example["protocol"].get("fills", ()):
            plot = Curves(f"{score.title}: {fill}", "share of patches replaced", _ACCURACY)
            yield _by_level(comparison, score, plot, fill)


def budget_curves(comparison: Comparison) -> Iterator[Curves]:
    """One plot for the scores whose protocols differ in the budget alone."""
    families, shared = defaultdict(list), {}
    for score in comparison.scores:
        protocol = score.example["protocol"]
        if "threat" in protocol:
            rest = {key: value for key, value in protocol.items() if key not in ("eps", "radius", "threat")}
            family = digest([score.key[0], rest])
            families[family].append(score)
            shared[family] = score.key[0], rest
    for scores, title in zip(families.values(), column_titles(list(shared.values()), False), strict=True):
        norm = scores[0].example["protocol"]["threat"]["norm"]
        label, unit = ("L∞ budget (× 1/255)", 255) if norm == "Linf" else (f"{norm} radius", 1)
        plot = Curves(title, label, _ACCURACY)
        for row in comparison.rows:
            clean = {}
            for score in scores:
                for seed, record in row.scores.get(score.key, {}).items():
                    plot.points[row][unit * record["protocol"]["threat"]["budget"]].append(record["metrics"]["top1"])
                    clean[seed] = record["cells"]["clean"]["top1"]
            if clean:
                plot.points[row][0] = list(clean.values())
        yield plot


def training_curves(comparison: Comparison) -> Iterator[Curves]:
    plots: dict[str, Curves] = {}
    drawn = []
    for row in comparison.rows:
        if row.settings in drawn:  # Its EMA and best weights come from the same training.
            continue
        drawn.append(row.settings)
        for run in row.one_run_per_seed():
            for point in run.results.get("training", {}).get("history", ()):
                for name in point.keys() - {"step", "epoch", "val/top5"}:
                    plot = plots.setdefault(name, Curves(name, "epoch", name.rpartition("/")[2]))
                    plot.points[row][point["epoch"]].append(float(point[name]))
    yield from (plots[name] for name in sorted(plots, key=lambda name: (name.count("/"), name)))


def heat_maps(comparison: Comparison) -> Iterator[HeatMap]:
    for score in comparison.scores:
        if score.key[0] in _CORRUPTION_SUITES:
            values: dict[Row, dict[str, float]] = {}
            for row in comparison.rows:
                found = defaultdict(list)
                for kind, _, top1 in (cell for record in row.records(score.key) for cell in _grid(record)):
                    found[kind].append(top1)
                if found:
                    values[row] = {kind: fmean(scores) for kind, scores in found.items()}
            yield HeatMap(score.title, values)
