"""An analysis as one HTML page that needs no other file, and no script."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from matplotlib.ticker import MaxNLocator

from robust_attention.analysis import tables
from robust_attention.analysis.verdicts import JUDGED, SMALLEST_GAP
from robust_attention.report.drawing import data_url, plot_style, small_axes
from robust_attention.report.page import render

Data = Mapping[str, Any]

_COLOURS = dict(
    zip(
        tables.CONTROL_TITLES,
        ("#1f77b4", "#555555", "#ff7f0e", "#2ca02c", "#98df8a", "#d62728", "#e9a3a3"),
        strict=True,
    )
)
_SPECTRA = {
    "raw": "raw",
    "normalised": "g-normalised",
    "raw_standardised": "raw, standardised keys",
    "normalised_standardised": "g-normalised, standardised keys",
}
_BY_HEAD = ("subspace_overlap", "column_match", "linear_cka", "kernel_cka")


def as_html(analysis: Data) -> str:
    layers = analysis["layers"]
    mechanisms = dict.fromkeys(name for layer in layers for name in layer["mechanisms"])
    with plot_style():
        galleries = {
            "Scores by depth": {title: _by_depth(layers, "scores", score) for score, title in JUDGED.items()},
            "The projection loss by depth": {
                title: _by_depth(layers, "scores", term) for term, title in tables.LOSS_TERMS.items()
            },
            "Collapse and shrinkage by depth": {
                name.replace("_", " "): _by_depth(layers, "mechanisms", name) for name in mechanisms
            },
            "The centred Gram matrix's spectrum, with a line for each layer": {
                title: _spectrum(layers, kind) for kind, title in _SPECTRA.items()
            },
        }
        shrinkage = analysis["shrinkage"] and dict(_shrinkage(analysis["shrinkage"]))
    return render(
        __package__,
        analysis=analysis,
        tables=tables,
        colours=_COLOURS,
        galleries=galleries,
        shrinkage=shrinkage,
        head_maps={JUDGED[score]: list(_head_map(layers, score)) for score in _BY_HEAD},
        smallest_gap=SMALLEST_GAP,
    )


def _by_depth(layers: Sequence[Data], part: str, name: str) -> str:
    axes, having = small_axes(), [layer for layer in layers if name in layer[part]]
    depth = [layer["number"] for layer in having]
    for control in (control for control in _COLOURS if control in having[0][part][name]):
        mean, margin = (
            np.array([one[part][name][control][key] for one in having], float) for key in ("mean", "margin")
        )
        axes.errorbar(
            depth, mean, margin, color=_COLOURS[control], fmt="o-", ms=3, lw=1.2, zorder=3 + (control == "learned")
        )
    axes.set_xlabel("layer")
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
    return data_url(axes.figure)


def _spectrum(layers: Sequence[Data], kind: str) -> str:
    axes = small_axes()
    for model in ("untrained", "learned"):
        for place, layer in enumerate(layers):
            mean = np.array(layer["log10_spectrum"][kind][model]["mean"], float).mean(0)
            axes.plot(
                range(1, len(mean) + 1),
                mean,
                color=_COLOURS[model],
                lw=1,
                alpha=0.25 + 0.75 * (place + 1) / len(layers),
            )
    axes.set(xlabel="rank (deeper layers are darker)", ylabel="mean log₁₀ eigenvalue")
    return data_url(axes.figure)


def _head_map(layers: Sequence[Data], score: str) -> Iterator[tuple[int, list[dict[str, Any]]]]:
    """Each head's learned score beside its own chance, shaded by its place between that and the planted case."""
    for layer in layers:
        found, cells = layer["by_head"][score], []
        for head in range(layer["heads"]):
            learned, chance, planted = (found[one]["mean"][head] for one in ("learned", "gaussian", "planted"))
            known = None not in (learned, chance, planted) and planted > chance
            cells.append(
                {
                    "text": f"{learned:.2f} / {chance:.2f}" if known else "failed",
                    "percent": float(np.clip(100 * (learned - chance) / (planted - chance), 0, 100)) if known else None,
                    "failed": found["learned"]["failed"][head],
                }
            )
        yield layer["number"], cells


def _shrinkage(view: Data) -> Iterator[tuple[str, str]]:
    most = max(np.max(view[name]["removed"]) for name in ("clean", "corrupted"))
    for name in ("clean", "corrupted"):
        figure = Figure(figsize=(5.6, 2.6), layout="constrained")
        left, right = figure.subplots(1, 2)
        left.imshow(view[name]["pixels"])
        shown = right.imshow(view[name]["removed"], vmin=0, vmax=most or 1, cmap="viridis")
        if name == "corrupted":
            for row, column in np.argwhere(view["replaced"]):
                right.add_patch(Rectangle((column - 0.5, row - 0.5), 1, 1, fill=False, edgecolor="red"))
        figure.colorbar(shown, label="mean |S|", shrink=0.85)
        left.set_axis_off()
        right.set_axis_off()
        yield f"{name}: shrinkage acts on {view[name]['share']:.2%} of the entries", data_url(figure)
