"""Draws the plots of a table's rows, each about as wide as one column of a paper. A row keeps its colour in all."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, NullLocator

from robust_attention.errors import UserError
from robust_attention.hashing import digest
from robust_attention.options import as_list
from robust_attention.report.columns import Column
from robust_attention.report.corruptions import by_corruption, choose_cells
from robust_attention.report.defaults import IMPLIED
from robust_attention.report.drawing import FEW_SEEDS, PAGE_INCHES, Style, draw_seeds, small_axes, style, wrapped
from robust_attention.report.experiments import Experiment, Score, TaskResults
from robust_attention.report.labels import column_titles, differing_keys, is_hash
from robust_attention.report.statistics import deviation, mean_of
from robust_attention.report.table import Table
from robust_attention.runs.records import Record
from robust_attention.runs.settings import flatten, spell
from robust_attention.runs.titles import spell_budget

_MOST_MARKERS = 12
_CORRUPTION_SUITES = ("corruptions", "imagenet_c", "cifar_c")


@dataclass(frozen=True, eq=False)
class PlottedRow:
    place: int  # in the table
    name: str
    experiment: Experiment
    seeds: frozenset[Any]  # those that the table shows

    @property
    def style(self) -> Style:
        return style(self.place)

    def records(self, score: Score) -> dict[Any, Record]:
        return {seed: record for seed, record in self.experiment.records(score).items() if seed in self.seeds}

    def values(self, column: Column) -> list[float]:
        return list(column.seeds[self.place].values.values())


class View(NamedTuple):
    """The columns in which each row has one experiment. A table of clean and of dirty training has two views."""

    name: str  # empty if it is the only one
    rows: list[PlottedRow]
    columns: list[Column]
    scores: list[Score]
    spread: str


Point = tuple[PlottedRow, float, float]  # one seed's y at some x


class Plot(NamedTuple):
    gallery: str
    title: str
    axes: Axes


class HeatMap(NamedTuple):
    """A score for each row and corruption, or class, averaged over severities and seeds."""

    title: str
    values: dict[PlottedRow, dict[str, float]]

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys(name for values in self.values.values() for name in values))


def views_of(table: Table) -> list[View]:
    groups: dict[tuple[Experiment | None, ...], list[Column]] = defaultdict(list)
    if table.spec.is_plain:  # It has its one view even if `--metrics` has left it no column.
        groups[tuple(table.task.experiments)] = []
    for column in table.score_columns:
        groups[tuple(seeds.experiment for seeds in column.seeds)].append(column)
    views = []
    for experiments, columns in groups.items():
        scores = _scores_to_plot(table, columns)
        rows = []
        for place, (name, experiment) in enumerate(zip(table.names, experiments, strict=True)):
            if experiment is not None:
                seeds = {seed for column in columns for seed in column.seeds[place].records}
                if table.spec.is_plain:  # It also plots the scores that `--metrics` leaves out of the table.
                    seeds = {run.results["seed"] for run in experiment.runs}
                rows.append(PlottedRow(place, name, experiment, frozenset(seeds)))
        name = "" if len(groups) == 1 else columns[0].spec.group or columns[0].title
        views.append(View(name, rows, columns, scores, table.spec.spread))
    return views


def _scores_to_plot(table: Table, columns: Sequence[Column]) -> list[Score]:
    """Those of a table file's columns, with their attacks at other budgets. The plain report plots all."""
    shown = {_family(column.score) for column in columns}
    scores = {score.key: score for task in table.selection.tasks for score in task.scores}.values()
    return [score for score in scores if table.spec.is_plain or _family(score) in shown]


def _family(score: Score) -> str:
    """Equal for the scores whose protocols differ in an attack's budget alone."""
    return digest([score.suite, _without_budget(score.example)["protocol"]])


def _without_budget(record: Record) -> Record:
    protocol = record["protocol"]
    budget = ("eps", "radius", "patches", "threat") if "threat" in protocol else ()
    return record | {"protocol": {key: value for key, value in protocol.items() if key not in budget}}


def plots_of(view: View, against: str | None) -> Iterator[Plot]:
    """Draws them one at a time. Call it within `plot_style`."""
    yield from _severity_plots(view)
    yield from _budget_plots(view)
    yield from _sweep_plots(view, against)
    yield from _trade_offs(view)
    yield from _training_plots(view)


def _severity_plots(view: View) -> Iterator[Plot]:
    def plot(score: Score, title: str, x_label: str, only: Sequence[str] = ()) -> Plot:
        points: list[Point] = []
        for row in view.rows:
            for record in row.records(score).values():
                levels, metric = defaultdict(list), record["main_metric"]
                for cell in choose_cells(record, only, []):
                    levels[cell.severity].append(record["cells"][cell.name][metric])
                if "clean" in record["cells"]:
                    levels.setdefault(0, [record["cells"]["clean"][metric]])
                points += [(row, level, fmean(values)) for level, values in levels.items()]
        return Plot("Accuracy against severity", title, _draw_curves(view, points, x_label, f"{_metric(score)} (%)"))

    for column in view.columns:
        if column.score.suite in _CORRUPTION_SUITES and column.spec.corruption is not None:
            yield plot(column.score, column.title, "severity", as_list(column.spec.corruption))
    for score in view.scores:
        if score.suite in _CORRUPTION_SUITES:
            yield plot(score, score.title, "severity")
        for fill in score.example["protocol"].get("fills", ()):
            yield plot(score, f"{score.title}: {fill}", "share of patches replaced", [fill])


def _metric(score: Score) -> str:
    return score.metrics[score.example["main_metric"]].title


def _budget_plots(view: View) -> Iterator[Plot]:
    families = defaultdict(list)
    for score in view.scores:
        if "threat" in score.example["protocol"]:
            families[_family(score)].append(score)
    titles = column_titles([_without_budget(scores[-1].example) for scores in families.values()], False)
    for scores, title in zip(families.values(), titles, strict=True):
        norm = scores[0].example["protocol"]["threat"]["norm"]
        label, unit = {"Linf": ("L∞ budget (× 1/255)", 255), "patches": ("patches", 1)}.get(norm, (f"{norm} radius", 1))
        points: list[Point] = []
        for row in view.rows:
            clean = {}
            for score in scores:
                for seed, record in row.records(score).items():
                    if budget := record["protocol"]["threat"]["budget"]:
                        points.append((row, unit * budget, record["metrics"][record["main_metric"]]))
                    clean[seed] = record["cells"]["clean"][record["main_metric"]]
            points += [(row, 0, value) for value in clean.values()]
        yield Plot("Accuracy against budget", title, _draw_curves(view, points, label, f"{_metric(scores[0])} (%)"))


def _training_plots(view: View) -> Iterator[Plot]:
    points: dict[str, list[Point]] = defaultdict(list)
    drawn: list[object] = []
    for row in view.rows:
        # A run's EMA and best weights, and its swaps, come from the same training.
        experiment = row.experiment
        if experiment.is_swap or (experiment.weights and experiment.settings in drawn):
            continue
        drawn.append(experiment.settings)
        for run in (run for run in experiment.one_run_per_seed() if run.results["seed"] in row.seeds):
            for logged in run.results.get("training", {}).get("history", ()):
                for name in logged.keys() - {"step", "epoch", "val/top5"}:
                    points[name].append((row, logged["epoch"], float(logged[name])))
    for name in sorted(points, key=lambda name: (name.count("/"), name)):
        yield Plot("Training curves", name, _draw_curves(view, points[name], "epoch", name.rpartition("/")[2]))


def _margin(values: Sequence[float], spread: str) -> float:
    if spread == "ci95" and len(values) >= FEW_SEEDS:
        return mean_of(values).margin or 0
    return (deviation(values) or 0) if spread == "std" else 0


def _draw_curves(view: View, points: Iterable[Point], x_label: str, y_label: str) -> Axes:
    """Each row's mean over seeds, in the table's spread."""
    curves: dict[PlottedRow, dict[float, list[float]]] = defaultdict(lambda: defaultdict(list))
    for row, at, value in points:
        curves[row][at].append(value)
    axes = small_axes()
    for row, values in curves.items():
        x, (colour, marker) = sorted(values), row.style
        y, margin = np.array([(fmean(values[at]), _margin(values[at], view.spread)) for at in x]).T
        every = len(x) // _MOST_MARKERS + 1
        axes.plot(x, y, color=colour, marker=marker, markersize=4, markevery=every, label=row.name)
        if margin.any():
            axes.fill_between(x, y - margin, y + margin, color=colour, alpha=0.15, linewidth=0)
        if seeds := [(at, one) for at in x[::every] if 1 < len(values[at]) < FEW_SEEDS for one in values[at]]:
            draw_seeds(axes, [at for at, _ in seeds], [one for _, one in seeds], colour)
    if any(word in y_label for word in ("top", "%", "miou", "accuracy")):
        low, high = axes.get_ylim()
        axes.set_ylim(max(low, -1), min(high, 101))
    axes.set(xlabel=x_label, ylabel=y_label)
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
    return axes


def _draw_point(axes: Axes, row: PlottedRow, xs: Sequence[float], ys: Sequence[float], spread: str) -> None:
    """`xs` and `ys` have a value for each seed."""
    colour, marker = row.style
    bars: dict[str, Any] = {"xerr": _margin(xs, spread), "yerr": _margin(ys, spread), "elinewidth": 0.6}
    axes.errorbar(fmean(xs), fmean(ys), fmt=marker, color=colour, markersize=4, label=row.name, **bars)
    if 1 < len(ys) < FEW_SEEDS:
        draw_seeds(axes, xs, ys, colour)


def require_swept(tasks: Sequence[TaskResults], setting: str) -> None:
    swept = sorted({key for task in tasks for key in _sweeps(task.experiments)})
    if setting not in swept:
        fix = f"choose from {', '.join(swept)}" if swept else f"sweep it, as in -m {setting}=a,b"
        raise UserError(f"No two rows differ in {setting} alone; {fix}.")


def _sweeps(experiments: Sequence[Experiment]) -> dict[str, list[list[Experiment]]]:
    """For each setting that was swept, the groups of experiments that differ in it alone."""
    stored = {key for one in experiments for key in flatten(one.settings)} | IMPLIED.keys()
    sweeps = defaultdict(list)
    for key in differing_keys([one.facts for one in experiments]):
        is_option = key.startswith("attention.")
        if not (key in stored or is_option) or is_hash(key) or key.startswith("swap."):
            continue
        # A setting brings hashes and counts of its own with it, and a swap's options have two names.
        own = (key, key.replace("attention.", "swap.", 1), "data.classes")
        groups = defaultdict(list)
        for one in experiments:
            if key in one.facts or is_option:
                rest = {name: value for name, value in one.facts.items() if name not in own and not is_hash(name)}
                groups[repr(sorted(rest.items()))].append(one)
        for group in groups.values():
            if len({spell(one.facts.get(key)) for one in group}) == len(group) > 1:
                sweeps[key].append(group)
    return sweeps


def _sweep_plots(view: View, against: str | None) -> Iterator[Plot]:
    """Each score against that setting, or else against each number that was swept."""
    rows = {row.experiment: row for row in view.rows}
    for key, groups in _sweeps(list(rows)).items():
        is_numeric = all(_is_number(one.facts.get(key, 0)) for one in rows)
        if key != against and (against is not None or not is_numeric):
            continue
        for column in view.columns:
            lines = [[rows[one] for one in group if rows[one].values(column)] for group in groups]
            if lines := [line for line in lines if len(line) > 1]:
                yield Plot(f"Scores against {key}", column.title, _draw_sweep(lines, key, column, view.spread))


def _is_number(value: Any) -> bool:
    return value == "inf" or (isinstance(value, int | float) and not isinstance(value, bool))


def _draw_sweep(lines: Sequence[Sequence[PlottedRow]], setting: str, column: Column, spread: str) -> Axes:
    """A line joins the rows that differ in that setting alone. Beside ∞ or a name, the values are evenly spaced."""
    axes, own = small_axes(), {row: row.experiment.facts.get(setting) for line in lines for row in line}
    values: list[Any] = list({spell(value): value for value in own.values()}.values())
    are_numbers = all(map(_is_number, values))
    values.sort(key=float if are_numbers else spell)
    is_to_scale = are_numbers and "inf" not in values
    places = values if is_to_scale else list(range(len(values)))
    for line in lines:
        points = sorted((places[values.index(own[row])], row.place, row.values(column), row) for row in line)
        axes.plot([x for x, *_ in points], [fmean(ys) for _, _, ys, _ in points], color="0.7", linewidth=1)
        for x, _, ys, row in points:
            _draw_point(axes, row, [x] * len(ys), ys, spread)
    if is_to_scale and values[0] > 0 and values[-1] / values[0] >= 16:
        axes.set_xscale("log")
        axes.xaxis.set_minor_locator(NullLocator())
    name = spell_budget if setting == "adversarial.eps" else spell
    axes.set_xticks(places, ["∞" if value == "inf" else name(value) for value in values])
    axes.set(xlabel=setting, ylabel=wrapped(column.title))
    return axes


def _trade_offs(view: View) -> Iterator[Plot]:
    """Each score of robustness against the clean one, and against the cost of a forward pass."""
    clean = [column for column in view.columns if column.score.suite == "clean"]
    x_axes: dict[str, tuple[str, dict[PlottedRow, dict[Any, float]]]] = {}
    if clean:
        fullest = max(clean, key=lambda column: sum(bool(seeds.values) for seeds in column.seeds))
        by_row = {row: fullest.seeds[row.place].values for row in view.rows}
        x_axes["Robustness against the clean score"] = fullest.title, by_row
    scored = [row for row in view.rows if row.seeds]
    costs = {row: dict.fromkeys(row.seeds, (row.experiment.cost()["macs"] or 0) / 1e6) for row in scored}
    x_axes["Robustness against cost"] = "forward MACs (millions)", costs
    for gallery, (x_label, xs) in x_axes.items():
        for column in (column for column in view.columns if column.score.suite != "clean"):
            ys = {row: column.seeds[row.place].values for row in xs}
            shared = {row: seeds for row in xs if (seeds := [seed for seed in ys[row] if seed in xs[row]])}
            if len(shared) < 2:
                continue
            axes = small_axes()
            for row, seeds in shared.items():
                _draw_point(axes, row, [xs[row][one] for one in seeds], [ys[row][one] for one in seeds], view.spread)
            axes.set(xlabel=x_label, ylabel=wrapped(column.title))
            axes.xaxis.set_major_locator(MaxNLocator(5))
            yield Plot(gallery, column.title, axes)


def corruption_maps(view: View) -> Iterator[HeatMap]:
    def entries(record: Record) -> Iterator[tuple[str, float]]:
        for name, part in by_corruption(record).items():
            yield name.partition("/")[2], part["metrics"][record["main_metric"]]

    for score in view.scores:
        if score.suite in _CORRUPTION_SUITES:
            title = f"{score.title}: {_metric(score)} for each corruption, over severities and seeds"
            yield HeatMap(title, _means(view, score, entries))


def class_maps(view: View) -> Iterator[HeatMap]:
    for score in view.scores:
        if "class_iou" in score.example:
            title = f"{score.title}: IoU for each class, over the seeds in which it counts"
            yield HeatMap(title, _means(view, score, lambda one: one["class_iou"].items()))


def _means(
    view: View, score: Score, entries: Callable[[Record], Iterable[tuple[str, float | None]]]
) -> dict[PlottedRow, dict[str, float]]:
    means = {}
    for row in view.rows:
        found = defaultdict(list)
        for name, value in (entry for record in row.records(score).values() for entry in entries(record)):
            if value is not None:
                found[name].append(value)
        if found:
            means[row] = {name: fmean(values) for name, values in found.items()}
    return means


def draw_heat_map(heat_map: HeatMap) -> Figure:
    names, rows = heat_map.names, list(heat_map.values)
    figure = Figure(figsize=(PAGE_INCHES, 1.6 + 0.2 * len(rows)), layout="constrained")
    axes = figure.subplots()
    values = [[heat_map.values[row].get(name, math.nan) for name in names] for row in rows]
    figure.colorbar(axes.pcolormesh(values), label="%")
    axes.set_xticks(np.arange(len(names)) + 0.5, names, rotation=60, ha="right", rotation_mode="anchor", size=7)
    axes.set_yticks(np.arange(len(rows)) + 0.5, [row.name for row in rows], size=7)
    axes.invert_yaxis()
    return figure
