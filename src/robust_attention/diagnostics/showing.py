"""A benchmark's stored results as tables and as a picture."""

from collections import defaultdict
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from robust_attention.files import atomic_write
from robust_attention.printing import aligned

Data = dict[str, Any]

_OURS = ("backend=", "train.py", "eval", "rpc", "shipped", "suite=")


def comparison_table(comparison: Data) -> str:
    samples = comparison["samples"]
    rate_title = ["samples/s"] if samples else []
    columns = {"peak (MiB)": ("peak_mib", ",.1f"), "error": ("error", ".1e")}
    if any(row.get("accuracy") is not None for row in comparison["rows"]):
        columns = {"top-1": ("accuracy", ".2f")}
    lines = [["", "median (ms)", "20–80%", *rate_title, *columns]]
    for row in (row for row in comparison["rows"] if row["seconds"]):
        median, low, high = (f"{1000 * row[key]:.4g}" for key in ("median", "p20", "p80"))
        rate = [f"{samples / row['median']:,.1f}"] if samples else []
        rest = ("" if row[key] is None else format(row[key], style) for key, style in columns.values())
        lines.append([row["name"], median, f"{low}–{high}", *rate, *rest])
    absent = defaultdict(list)
    for row in (row for row in comparison["rows"] if row["not_run"]):
        absent[row["not_run"]].append(row["name"])
    notes = (f"Not measured ({reason}): {'; '.join(names)}." for reason, names in absent.items())
    table = [aligned(lines)] if len(lines) > 1 else []
    return "\n".join([comparison["title"], *table, *notes])


def ratio_table(ratios: list[Data]) -> str:
    lines = [["comparison", "ours", "baseline", "baseline / ours", "target", ""]]
    for one in ratios:
        verdict = {True: "met", False: "missed", None: "not its device and size"}[one["met"]]
        ratio = f"{one['ratio']:.2f} in {'time' if one['figure'] == 'median' else 'memory'}"
        lines.append([one["comparison"], one["ours"], one["rival"], ratio, f"{one['least']:.3g}", verdict])
    return aligned(lines)


def resource_table(resources: list[Data]) -> str:
    return aligned([list(resources[0]), *([str(value) for value in one.values()] for one in resources)])


def _bars(axes: Axes, comparison: Data) -> None:
    rows = [row for row in comparison["rows"] if row["seconds"]]
    median, low, high = ([1000 * row[key] for row in rows] for key in ("median", "p20", "p80"))
    spread = [[b - a for a, b in zip(*pair, strict=True)] for pair in ((low, median), (median, high))]
    ours = [row["name"].startswith(_OURS) or "pipeline=" in row["name"] for row in rows]
    bars = axes.barh([row["name"] for row in rows], median, xerr=spread, color=["C0" if one else "0.7" for one in ours])
    memory = (f", {row['peak_mib']:,.0f} MiB" if row["peak_mib"] else "" for row in rows)
    axes.bar_label(bars, [f"{ms:.4g} ms{mib}" for ms, mib in zip(median, memory, strict=True)], padding=3, fontsize=8)
    axes.invert_yaxis()
    axes.set(xlim=(0, 1.5 * max(high)), xlabel="ms; less is better")
    axes.set_title(comparison["title"], fontsize=10)


def _curves(axes: Axes, comparisons: list[Data]) -> None:
    points = defaultdict(list)
    for comparison in comparisons:
        for row in (row for row in comparison["rows"] if row["seconds"]):
            points[row["name"]].append((int(comparison["key"].partition("/")[2]), 1000 * row["median"]))
    for name, own in points.items():
        axes.loglog(*zip(*own, strict=True), "o-", label=name, markersize=3)
    counts = sorted({tokens for own in points.values() for tokens, _ in own})
    axes.set_xticks(counts, [f"{count:,}" for count in counts])
    axes.set_xticks([], minor=True)
    axes.set(xlabel="tokens", ylabel="ms")
    axes.set_title("RPC: forward and backward", fontsize=10)
    axes.legend(fontsize=7, frameon=False)


def draw(results: Data, file: Path, keys: list[str] | None = None) -> bool:
    """Writes a PNG of the comparisons whose keys start with one of `keys`. False if none of them was timed."""
    timed = [one for one in results["comparisons"] if any(row["seconds"] for row in one["rows"])]
    timed = [one for one in timed if keys is None or one["key"].startswith(tuple(keys))]
    scaling = [one for one in timed if one["key"].startswith("scaling/")]
    single = [one for one in timed if one not in scaling]
    if not (panels := len(single) + bool(scaling)):
        return False
    columns = min(panels, 2)
    rows = -(-panels // columns)
    figure = Figure(figsize=(7 * columns, 2.9 * rows + 0.4), layout="constrained")
    figure.suptitle(f"{results['hardware']}, {results['precision']}, torch {results['versions']['torch']}", fontsize=10)
    for place in range(panels):
        axes = figure.add_subplot(rows, columns, place + 1)
        axes.spines[["top", "right"]].set_visible(False)
        axes.tick_params(labelsize=8)
        if place < len(single):
            _bars(axes, single[place])
        else:
            _curves(axes, scaling)
    with atomic_write(file) as stream:
        figure.savefig(stream, format="png", dpi=100)
    return True
