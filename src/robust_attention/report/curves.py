"""The numbers behind a comparison's plots."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from statistics import fmean

from robust_attention.hashing import digest
from robust_attention.report.experiments import Comparison, Row, Score
from robust_attention.report.labels import column_titles
from robust_attention.runs.records import Record

_CORRUPTION_SUITES = ("corruptions", "imagenet_c", "cifar_c")


@dataclass(frozen=True)
class Curves:
    """For each row and each x, one value for each seed."""

    title: str
    x_label: str
    y_label: str
    points: dict[Row, dict[float, list[float]]] = field(default_factory=lambda: defaultdict(lambda: defaultdict(list)))


@dataclass(frozen=True)
class HeatMap:
    """A score for each row and corruption, or class, averaged over severities and seeds."""

    title: str
    values: dict[Row, dict[str, float]]

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys(name for values in self.values.values() for name in values))


def _metric_title(score: Score) -> str:
    return score.metrics[score.example["main_metric"]].title


def _label(score: Score) -> str:
    return f"{_metric_title(score)} (%)"


def _grid(record: Record) -> Iterator[tuple[str, float, float]]:
    """The kind, level and main metric of each cell named `<kind>/<level>`."""
    for name, cell in record["cells"].items():
        if not cell.get("reference"):
            kind, _, level = name.partition("/")
            yield kind, float(level), cell[record["main_metric"]]


def _by_level(comparison: Comparison, score: Score, plot: Curves, only: str | None = None) -> Curves:
    for row in comparison.rows:
        for record in row.records(score.key):
            levels = defaultdict(list)
            for kind, level, value in _grid(record):
                if only in (None, kind):
                    levels[level].append(value)
            if "clean" in record["cells"]:
                levels.setdefault(0, [record["cells"]["clean"][record["main_metric"]]])
            for level, values in levels.items():
                plot.points[row][level].append(fmean(values))
    return plot


def severity_curves(comparison: Comparison) -> Iterator[Curves]:
    for score in comparison.scores:
        if score.key[0] in _CORRUPTION_SUITES:
            yield _by_level(comparison, score, Curves(score.title, "severity", _label(score)))
        for fill in score.example["protocol"].get("fills", ()):
            plot = Curves(f"{score.title}: {fill}", "share of patches replaced", _label(score))
            yield _by_level(comparison, score, plot, fill)


def budget_curves(comparison: Comparison) -> Iterator[Curves]:
    """One plot for the scores whose protocols differ in the budget alone."""
    families, shared = defaultdict(list), {}
    for score in comparison.scores:
        protocol = score.example["protocol"]
        if "threat" in protocol:
            rest = {key: value for key, value in protocol.items() if key not in ("eps", "radius", "patches", "threat")}
            family = digest([score.key[0], rest])
            families[family].append(score)
            shared[family] = score.example | {"protocol": rest}
    for scores, title in zip(families.values(), column_titles(list(shared.values()), False), strict=True):
        norm = scores[0].example["protocol"]["threat"]["norm"]
        label, unit = {"Linf": ("L∞ budget (× 1/255)", 255), "patches": ("patches", 1)}.get(norm, (f"{norm} radius", 1))
        plot = Curves(title, label, _label(scores[0]))
        for row in comparison.rows:
            clean = {}
            for score in scores:
                for seed, record in row.scores.get(score.key, {}).items():
                    plot.points[row][unit * record["protocol"]["threat"]["budget"]].append(
                        record["metrics"][record["main_metric"]]
                    )
                    clean[seed] = record["cells"]["clean"][record["main_metric"]]
            if clean:
                plot.points[row][0] = list(clean.values())
        yield plot


def training_curves(comparison: Comparison) -> Iterator[Curves]:
    plots: dict[str, Curves] = {}
    drawn: list[object] = []
    for row in comparison.rows:
        # A run's EMA and best weights, and its swaps, come from the same training.
        if row.is_swap or (row.weights and row.settings in drawn):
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
            title = f"{score.title}: {_metric_title(score)} for each corruption, over severities and seeds"
            yield HeatMap(title, _means(comparison, score, lambda one: ((kind, x) for kind, _, x in _grid(one))))


def class_maps(comparison: Comparison) -> Iterator[HeatMap]:
    for score in comparison.scores:
        if "class_iou" in score.example:
            title = f"{score.title}: IoU for each class, over the seeds in which it counts"
            yield HeatMap(title, _means(comparison, score, lambda one: one["class_iou"].items()))


def _means(
    comparison: Comparison, score: Score, entries: Callable[[Record], Iterable[tuple[str, float | None]]]
) -> dict[Row, dict[str, float]]:
    means = {}
    for row in comparison.rows:
        found = defaultdict(list)
        for name, value in (entry for record in row.records(score.key) for entry in entries(record)):
            if value is not None:
                found[name].append(value)
        if found:
            means[row] = {name: fmean(values) for name, values in found.items()}
    return means
