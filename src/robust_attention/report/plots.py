"""Draws a report's plots, each about as wide as one column of a paper."""

import base64
import io
import math
import textwrap
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from statistics import fmean
from typing import Any, NamedTuple

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.figure import Figure, SubFigure
from matplotlib.ticker import MaxNLocator, NullLocator

from robust_attention.errors import UserError
from robust_attention.hashing import digest
from robust_attention.report.defaults import IMPLIED
from robust_attention.report.experiments import Experiment, Score, TaskResults
from robust_attention.report.labels import column_titles, differing_keys, is_hash
from robust_attention.report.statistics import Estimate, mean_of
from robust_attention.report.table import Table
from robust_attention.runs.records import Record
from robust_attention.runs.settings import flatten, spell
from robust_attention.runs.titles import spell_budget

CREATOR = "robust-attention report"

_COLUMN_INCHES, _PAGE_INCHES = 3.15, 6.45  # of a two-column article
_MARKERS = {"o": "●", "s": "■", "^": "▲", "D": "◆", "v": "▼", "P": "✚", "X": "✖"}
_MOST_MARKERS = 12
_LEGEND_CHARACTERS = 56  # in one line of a plot's width
_PANELS_IN_A_ROW = 5
_CORRUPTION_SUITES = ("corruptions", "imagenet_c", "cifar_c")
# Users' text is never mathematics; a fixed salt makes equal pages equal files.
_PLOT_SETTINGS: Any = {"text.parse_math": False, "font.size": 9, "svg.hashsalt": "report", "svg.fonttype": "none"}
_PLOT_SETTINGS["pdf.fonttype"] = 42  # Conferences refuse the default, Type 3.

Point = tuple[Experiment, float, float]  # one seed's y at some x


class Style(NamedTuple):
    colour: str
    marker: str

    @property
    def symbol(self) -> str:
        return _MARKERS[self.marker]


class Plot(NamedTuple):
    gallery: str
    title: str
    axes: Axes
    by_row: bool = True  # whether its lines have the rows' styles; otherwise it needs a legend of its own


class HeatMap(NamedTuple):
    """A score for each experiment and corruption, or class, averaged over severities and seeds."""

    title: str
    values: dict[Experiment, dict[str, float]]

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys(name for values in self.values.values() for name in values))


def plots_of(table: Table, against: str | None) -> Iterator[Plot]:
    """Draws those of a generated table and its task, one at a time. Call it within `plot_style`."""
    yield from _severity_plots(table.task)
    yield from _budget_plots(table.task)
    yield from _sweep_plots(table, against)
    yield from _trade_offs(table)
    yield from _training_plots(table.task)


def _severity_plots(task: TaskResults) -> Iterator[Plot]:
    def plot(score: Score, title: str, x_label: str, only: str | None = None) -> Plot:
        points: list[Point] = []
        for experiment in task.experiments:
            for record in experiment.records(score).values():
                levels = defaultdict(list)
                for kind, level, value in _cells_by_level(record):
                    if only in (None, kind):
                        levels[level].append(value)
                if "clean" in record["cells"]:
                    levels.setdefault(0, [record["cells"]["clean"][record["main_metric"]]])
                points += [(experiment, level, fmean(values)) for level, values in levels.items()]
        return Plot("Accuracy against severity", title, _draw_curves(task, points, x_label, f"{_metric(score)} (%)"))

    for score in task.scores:
        if score.suite in _CORRUPTION_SUITES:
            yield plot(score, score.title, "severity")
        for fill in score.example["protocol"].get("fills", ()):
            yield plot(score, f"{score.title}: {fill}", "share of patches replaced", fill)


def _cells_by_level(record: Record) -> Iterator[tuple[str, float, float]]:
    """The kind, level and main metric of each cell named `<kind>/<level>`."""
    for name, cell in record["cells"].items():
        if not cell.get("reference"):
            kind, _, level = name.partition("/")
            yield kind, float(level), cell[record["main_metric"]]


def _metric(score: Score) -> str:
    return score.metrics[score.example["main_metric"]].title


def _budget_plots(task: TaskResults) -> Iterator[Plot]:
    """One plot for the scores whose protocols differ in the budget alone."""
    families, shared = defaultdict(list), {}
    for score in task.scores:
        protocol = score.example["protocol"]
        if "threat" in protocol:
            rest = {key: value for key, value in protocol.items() if key not in ("eps", "radius", "patches", "threat")}
            family = digest([score.suite, rest])
            families[family].append(score)
            shared[family] = score.example | {"protocol": rest}
    for scores, title in zip(families.values(), column_titles(list(shared.values()), False), strict=True):
        norm = scores[0].example["protocol"]["threat"]["norm"]
        label, unit = {"Linf": ("L∞ budget (× 1/255)", 255), "patches": ("patches", 1)}.get(norm, (f"{norm} radius", 1))
        points: list[Point] = []
        for experiment in task.experiments:
            clean = {}
            for score in scores:
                for seed, record in experiment.records(score).items():
                    if budget := record["protocol"]["threat"]["budget"]:
                        points.append((experiment, unit * budget, record["metrics"][record["main_metric"]]))
                    clean[seed] = record["cells"]["clean"][record["main_metric"]]
            points += [(experiment, 0, value) for value in clean.values()]
        yield Plot("Accuracy against budget", title, _draw_curves(task, points, label, f"{_metric(scores[0])} (%)"))


def _training_plots(task: TaskResults) -> Iterator[Plot]:
    points: dict[str, list[Point]] = defaultdict(list)
    drawn: list[object] = []
    for experiment in task.experiments:
        # A run's EMA and best weights, and its swaps, come from the same training.
        if experiment.is_swap or (experiment.weights and experiment.settings in drawn):
            continue
        drawn.append(experiment.settings)
        for run in experiment.one_run_per_seed():
            for logged in run.results.get("training", {}).get("history", ()):
                for name in logged.keys() - {"step", "epoch", "val/top5"}:
                    points[name].append((experiment, logged["epoch"], float(logged[name])))
    for name in sorted(points, key=lambda name: (name.count("/"), name)):
        yield Plot("Training curves", name, _draw_curves(task, points[name], "epoch", name.rpartition("/")[2]))


def _draw_curves(task: TaskResults, points: Iterable[Point], x_label: str, y_label: str) -> Axes:
    """Each experiment's mean over seeds, in its 95% band."""
    curves: dict[Experiment, dict[float, list[float]]] = defaultdict(lambda: defaultdict(list))
    for experiment, at, value in points:
        curves[experiment][at].append(value)
    axes, styles = small_axes(), row_styles(task)
    for experiment, values in curves.items():
        x = sorted(values)
        estimates = [mean_of(values[at]) for at in x]
        y = np.array([estimate.value for estimate in estimates])
        margin = np.array([estimate.margin or 0 for estimate in estimates])
        colour, marker = styles[experiment]
        every = len(x) // _MOST_MARKERS + 1
        axes.plot(x, y, color=colour, marker=marker, markersize=4, markevery=every, label=experiment.label)
        axes.fill_between(x, y - margin, y + margin, color=colour, alpha=0.15, linewidth=0)
    if any(word in y_label for word in ("top", "%", "miou", "accuracy")):
        low, high = axes.get_ylim()
        axes.set_ylim(max(low, -1), min(high, 101))
    axes.set(xlabel=x_label, ylabel=y_label)
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
    return axes


def require_swept(tasks: Sequence[TaskResults], setting: str) -> None:
    swept = sorted({key for task in tasks for key in _sweeps(task)})
    if setting not in swept:
        fix = f"choose from {', '.join(swept)}" if swept else f"sweep it, as in -m {setting}=a,b"
        raise UserError(f"No two rows differ in {setting} alone; {fix}.")


def _sweeps(task: TaskResults) -> dict[str, list[list[Experiment]]]:
    """For each setting that was swept, the groups of experiments that differ in it alone."""
    stored = {key for one in task.experiments for key in flatten(one.settings)} | IMPLIED.keys()
    sweeps = defaultdict(list)
    for key in differing_keys([one.facts for one in task.experiments]):
        is_option = key.startswith("attention.")
        if not (key in stored or is_option) or is_hash(key) or key.startswith("swap."):
            continue
        # A setting brings hashes and counts of its own with it, and a swap's options have two names.
        own = (key, key.replace("attention.", "swap.", 1), "data.classes")
        groups = defaultdict(list)
        for one in task.experiments:
            if key in one.facts or is_option:
                rest = {name: value for name, value in one.facts.items() if name not in own and not is_hash(name)}
                groups[repr(sorted(rest.items()))].append(one)
        for group in groups.values():
            if len({spell(one.facts.get(key)) for one in group}) == len(group) > 1:
                sweeps[key].append(group)
    return sweeps


def _sweep_plots(table: Table, against: str | None) -> Iterator[Plot]:
    """Each score against that setting, or else against each number that was swept."""
    experiments = table.task.experiments
    entries = dict(zip(experiments, table.entries, strict=True))
    for key, groups in _sweeps(table.task).items():
        is_numeric = all(_is_number(one.facts.get(key, 0)) for one in experiments)
        if key != against and (against is not None or not is_numeric):
            continue
        for place, column in enumerate(table.columns):
            lines = {}
            for group in groups:
                points = [(one.facts.get(key), entry.mean) for one in group if (entry := entries[one][place])]
                if len(points) > 1:
                    lines[_shared_label(group)] = points
            if lines:
                yield Plot(f"Scores against {key}", column.title, _draw_sweep(lines, key, column.title), by_row=False)


def _is_number(value: Any) -> bool:
    return value == "inf" or (isinstance(value, int | float) and not isinstance(value, bool))


def _shared_label(group: Sequence[Experiment]) -> str:
    return " ".join(word for word in group[0].label.split() if all(word in one.label.split() for one in group))


def _draw_sweep(lines: Mapping[str, Sequence[tuple[Any, Estimate]]], setting: str, y_label: str) -> Axes:
    """Numbers stand at their places. Beside ∞ or a name, the values are evenly spaced."""
    axes = small_axes()
    values = list({spell(value): value for points in lines.values() for value, _ in points}.values())
    are_numbers = all(map(_is_number, values))
    values.sort(key=float if are_numbers else spell)
    is_to_scale = are_numbers and "inf" not in values
    places = values if is_to_scale else list(range(len(values)))
    for index, (label, points) in enumerate(lines.items()):
        x, estimates = zip(*sorted((places[values.index(value)], one) for value, one in points), strict=True)
        _error_bars(axes, x, estimates, style(index), label, linestyle="-" if are_numbers else "none")
    if is_to_scale and values[0] > 0 and values[-1] / values[0] >= 16:
        axes.set_xscale("log")
        axes.xaxis.set_minor_locator(NullLocator())
    name = spell_budget if setting == "adversarial.eps" else spell
    axes.set_xticks(places, ["∞" if value == "inf" else name(value) for value in values])
    axes.set(xlabel=setting, ylabel=_wrapped(y_label))
    return axes


def _trade_offs(table: Table) -> Iterator[Plot]:
    """Each score of robustness against the clean one, and against the cost of a forward pass."""
    experiments, styles = table.task.experiments, row_styles(table.task)
    means = [[entry and entry.mean for entry in entries] for entries in zip(*table.entries, strict=True)]
    clean = [place for place, column in enumerate(table.columns) if column.score.suite == "clean"]
    x_axes: dict[str, tuple[str, Sequence[Estimate | None]]] = {}
    if clean:
        fullest = max(clean, key=lambda place: sum(map(bool, means[place])))
        x_axes["Robustness against the clean score"] = table.columns[fullest].title, means[fullest]
    costs = [Estimate((one.cost()["macs"] or 0) / 1e6, None) for one in experiments]
    x_axes["Robustness against cost"] = "forward MACs (millions)", costs
    for gallery, (x_label, xs) in x_axes.items():
        for place, column in enumerate(table.columns):
            points = [(one, x, y) for one, x, y in zip(experiments, xs, means[place], strict=True) if x and y]
            if place in clean or len(points) < 2:
                continue
            axes = small_axes()
            for one, x, y in points:
                _error_bars(axes, [x.value], [y], styles[one], one.label, xerr=x.margin, linestyle="none")
            axes.set(xlabel=x_label, ylabel=_wrapped(column.title))
            axes.xaxis.set_major_locator(MaxNLocator(5))
            yield Plot(gallery, column.title, axes)


def _error_bars(axes: Axes, x: Sequence[float], y: Sequence[Estimate], look: Style, label: str, **more: Any) -> None:
    margins = [one.margin or 0 for one in y]
    more |= {"color": look.colour, "marker": look.marker, "markersize": 4, "elinewidth": 0.6, "label": label}
    axes.errorbar(x, [one.value for one in y], yerr=margins, **more)


def corruption_maps(task: TaskResults) -> Iterator[HeatMap]:
    for score in task.scores:
        if score.suite in _CORRUPTION_SUITES:
            title = f"{score.title}: {_metric(score)} for each corruption, over severities and seeds"
            yield HeatMap(title, _means(task, score, lambda one: ((kind, x) for kind, _, x in _cells_by_level(one))))


def class_maps(task: TaskResults) -> Iterator[HeatMap]:
    for score in task.scores:
        if "class_iou" in score.example:
            title = f"{score.title}: IoU for each class, over the seeds in which it counts"
            yield HeatMap(title, _means(task, score, lambda one: one["class_iou"].items()))


def _means(
    task: TaskResults, score: Score, entries: Callable[[Record], Iterable[tuple[str, float | None]]]
) -> dict[Experiment, dict[str, float]]:
    means = {}
    for experiment in task.experiments:
        found = defaultdict(list)
        for name, value in (entry for record in experiment.records(score).values() for entry in entries(record)):
            if value is not None:
                found[name].append(value)
        if found:
            means[experiment] = {name: fmean(values) for name, values in found.items()}
    return means


def draw_heat_map(heat_map: HeatMap) -> Figure:
    names, rows = heat_map.names, list(heat_map.values)
    figure = Figure(figsize=(_PAGE_INCHES, 1.6 + 0.2 * len(rows)), layout="constrained")
    axes = figure.subplots()
    values = [[heat_map.values[row].get(name, math.nan) for name in names] for row in rows]
    figure.colorbar(axes.pcolormesh(values), label="%")
    axes.set_xticks(np.arange(len(names)) + 0.5, names, rotation=60, ha="right", rotation_mode="anchor", size=7)
    axes.set_yticks(np.arange(len(rows)) + 0.5, [row.label for row in rows], size=7)
    axes.invert_yaxis()
    return figure


def difference_files(tables: Sequence[Table]) -> dict[str, bytes]:
    """One picture of every row's difference from the baseline, by its format. Empty if there is nothing to compare."""
    strips = []
    for table in tables:
        compared = table.compared_places
        if table.spec.baseline and (count := len(compared)):
            each = math.ceil(count / math.ceil(count / _PANELS_IN_A_ROW))
            strips += [(table, compared[start : start + each]) for start in range(0, count, each)]
    if not strips:
        return {}
    labels = [_wrapped(name) for table in tables for name in table.names]
    longest = max(len(line) for label in labels for line in label.splitlines())
    most_lines = 1 + max(label.count("\n") for label in labels)
    heights = [1 + (0.04 + 0.15 * most_lines) * len(table.names) for table, _ in strips]
    width = 0.4 + 0.07 * longest + 1.4 * max(len(places) for _, places in strips)
    with plot_style():
        figure = Figure(figsize=(min(max(width, _COLUMN_INCHES), _PAGE_INCHES), sum(heights)), layout="constrained")
        parts = figure.subfigures(len(strips), 1, height_ratios=heights, squeeze=False)[:, 0]
        for part, (table, places) in zip(parts, strips, strict=True):
            _draw_differences(part, table, places)
        return {format: as_file(figure, format) for format in ("png", "pdf")}


def _draw_differences(figure: SubFigure, table: Table, places: Sequence[int]) -> None:
    """A panel for each of those columns."""
    rows = [row for row in range(len(table.names)) if row != table.baseline]
    short = [row for row, entries in enumerate(table.entries) if any(one and one.seeds.lost for one in entries)]
    title = f"difference from {table.spec.baseline}, with 95% intervals; orange: significant"
    if any(entry.over_samples for entry in table.all_entries):
        title += "; hollow: an interval over the test set alone"
    if short:
        title += "; § lost seeds, as did the baseline" if table.baseline in short else "; § lost seeds"
    figure.supxlabel(f"{table.spec.task}: {title}" if table.spec.is_plain else title, size=8, wrap=True)
    panels = figure.subplots(1, len(places), sharey=True, squeeze=False)[0]
    for axes, place in zip(panels, places, strict=True):
        axes.axvline(0, color="0.5", linewidth=1)
        for y, row in enumerate(rows):
            if (entry := table.entries[row][place]) and (found := entry.difference):
                colour = "C1" if entry.significant else "C0"
                inside = "white" if entry.over_samples else colour
                axes.errorbar(found.value, y, xerr=found.margin, fmt="o", ms=4, color=colour, mfc=inside)
        axes.set_title(textwrap.fill(table.columns[place].title, 16), size=8)
        axes.tick_params(labelsize=7.5)
        axes.spines[["top", "right"]].set_visible(False)
        axes.xaxis.set_major_locator(MaxNLocator(3, steps=[1, 2, 5, 10]))
    labels = [_wrapped(table.names[row]) + (" §" if row in short else "") for row in rows]
    panels[0].set_yticks(range(len(rows)), labels)
    panels[0].set_ylim(len(rows) - 0.5, -0.5)


def plot_style() -> AbstractContextManager[None]:
    return mpl.rc_context(_PLOT_SETTINGS)


def row_styles(task: TaskResults) -> dict[Experiment, Style]:
    return {experiment: style(index) for index, experiment in enumerate(task.experiments)}


def style(index: int) -> Style:
    return Style(to_hex(mpl.colormaps["tab10"](index % 10)), list(_MARKERS)[index % len(_MARKERS)])


def small_axes() -> Axes:
    axes = Figure(figsize=(3.6, 2.6), layout="constrained").subplots()
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    return axes


def with_legend(axes: Axes) -> Figure:
    """The legend goes below, and the figure grows to hold it."""
    figure: Any = axes.figure
    figure.set_size_inches(_COLUMN_INCHES, 2.4)
    handles, labels = axes.get_legend_handles_labels()
    if labels:
        labels = [textwrap.fill(label, _LEGEND_CHARACTERS - 8) for label in labels]
        columns = max(1, _LEGEND_CHARACTERS // (max(map(len, labels)) + 8))
        lines = math.ceil(sum(label.count("\n") + 1 for label in labels) / columns)
        figure.set_figheight(figure.get_figheight() + 0.155 * lines)
        figure.legend(handles, labels, loc="outside lower center", ncols=columns, frameon=False, fontsize=7)
    return figure


def _wrapped(text: str) -> str:
    return textwrap.fill(text, 30)


def as_file(figure: Any, format: str) -> bytes:
    """A PDF or a PNG. Equal plots make equal files."""
    metadata = {"Creator": CREATOR, "CreationDate": None} if format == "pdf" else None
    figure.savefig(content := io.BytesIO(), format=format, dpi=100, metadata=metadata)
    return content.getvalue()


def data_url(figure: Any) -> str:
    figure.savefig(picture := io.BytesIO(), format="svg", metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(picture.getvalue()).decode()
