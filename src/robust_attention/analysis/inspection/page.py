"""An inspection as files: one HTML page that needs no other, each figure as a PDF, and the numbers as CSV."""

import textwrap
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from robust_attention.analysis.inspection.findings import CORRUPTED_SHARE, Findings
from robust_attention.analysis.inspection.gallery import Answer, readable
from robust_attention.analysis.layer_statistics import TITLES
from robust_attention.report import drawing
from robust_attention.report.page import pdf_name, render
from robust_attention.report.writers import csv_text


def as_files(findings: Findings, remarks: Sequence[str], block_output: bool) -> dict[str, bytes]:
    """By their paths within the result's folder."""
    pdfs: dict[str, bytes] = {}

    def keep(figure: Figure, *title: str) -> str:
        pdfs[pdf_name(pdfs, *title)] = drawing.as_file(figure, "pdf")
        return drawing.data_url(figure)

    curves: dict[str, dict[str, str]] = {condition: {} for condition in findings.samples}
    galleries = []
    with drawing.plot_style():
        for (condition, name), rows in findings.statistics.groupby(["condition", "statistic"], sort=False):
            if rows.value.notna().any():
                figure = drawing.with_legend(_by_depth(rows, findings.models, TITLES[name]))
                curves[condition][TITLES[name]] = keep(figure, condition, name)
        sparse = {
            model: keep(drawing.with_legend(_sparse_part(rows)), "sparse part", model)
            for model, rows in (findings.sparse_part.groupby("model", sort=False) if len(findings.sparse_part) else ())
        }
        for (condition, model), changes in findings.changes.items():
            for kind, pairs in changes.shown.items():
                names, are_images = (findings.models[0], model), pairs and isinstance(pairs[0][0].sample, np.ndarray)
                picture = keep(_images(pairs, names), kind, model, condition) if are_images else None
                count = changes.counts[kind]
                galleries.append((f"{model} {kind} {count:,} under {condition}", names, pairs, picture))
    html = render(
        __package__,
        findings=findings,
        remarks=[*remarks, *_absent(findings.statistics)],
        tokens_of="each block's output" if block_output else "the attention's output after its projection",
        curves=curves,
        sparse=sparse,
        sparse_rows=sparse_rows(findings),
        corrupted_share=CORRUPTED_SHARE,
        change_rows=change_rows(findings),
        galleries=galleries,
        tint=_tint,
    )
    tables = {"statistics": findings.statistics, "sparse_part": findings.sparse_part, "changes": _changes(findings)}
    return {
        "inspection.html": html.encode(),
        **{f"{name}.csv": _as_csv(frame) for name, frame in tables.items() if len(frame)},
        **{f"figures/{name}": content for name, content in pdfs.items()},
    }


def _as_csv(frame: pd.DataFrame) -> bytes:
    return csv_text(frame.astype(object).where(frame.notna(), None).to_dict("records")).encode()


def _absent(statistics: pd.DataFrame) -> Iterator[str]:
    for (model, reason), rows in statistics.dropna(subset="absent").groupby(["model", "absent"], sort=False):
        names, layers = (
            ", ".join(map(TITLES.__getitem__, rows.statistic.unique())),
            ", ".join(map(str, rows.layer.unique())),
        )
        yield f"{model} has no {names} in layer(s) {layers}, since {reason}."


def _by_depth(rows: pd.DataFrame, models: Sequence[str], title: str) -> Axes:
    axes = drawing.small_axes()
    for place, model in enumerate(models):
        own, (colour, marker) = rows[rows.model == model], drawing.style(place)
        if own.value.notna().any():
            axes.plot(own.layer, own.value, color=colour, marker=marker, markersize=4, label=model)
            axes.fill_between(own.layer, own.value - own.margin, own.value + own.margin, color=colour, alpha=0.15, lw=0)
    axes.set(xlabel="layer", ylabel=title)
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
    return axes


def _sparse_part(rows: pd.DataFrame) -> Axes:
    """Each fill in each RPC layer."""
    axes = drawing.small_axes()
    axes.axhline(0.5, color="0.5", linewidth=1)
    for place, (score, label) in enumerate({"|S|": "|S|", "|K|": "|K|, the control"}.items()):
        own, (colour, marker) = rows[rows.score == score], drawing.style(place)
        axes.errorbar(
            np.arange(len(own)) + 0.16 * place - 0.08,
            own.value,
            own.margin.fillna(0),
            fmt=marker,
            color=colour,
            ms=4,
            label=label,
        )
    fills = list(rows.fill.unique())
    layers = len(own) // len(fills)
    axes.set_xticks([place * layers + (layers - 1) / 2 for place in range(len(fills))], fills)
    axes.set(ylabel="AUROC for corrupted patches", xlim=(-0.5, len(own) - 0.5), ylim=(-0.02, 1.02))
    axes.set_xlabel("fill" if layers == 1 else "fill, and within it each RPC layer")
    return axes


def sparse_rows(findings: Findings) -> list[list[str]]:
    if not len(findings.sparse_part):
        return []
    rows = [["model", "fill", "layer", "AUROC of |S|", "AUROC of |K|", "entries shrunk"]]
    for (model, fill, layer), found in findings.sparse_part.groupby(["model", "fill", "layer"], sort=False):
        sparse, keys, share = found.itertuples()
        areas = (
            f"{one.value:.3f}" + ("" if np.isnan(one.margin) else f" ± {one.margin:.3f}") for one in (sparse, keys)
        )
        rows.append([model, fill, str(layer), *areas, f"{share.value:.2%}"])
    return rows


def _changes(findings: Findings) -> pd.DataFrame:
    return pd.DataFrame(
        {"model": model, "baseline": findings.models[0], "condition": condition, "samples": findings.samples[condition]}
        | changes.counts
        for (condition, model), changes in findings.changes.items()
    )


def change_rows(findings: Findings) -> list[list[str]]:
    frame = _changes(findings)
    return [list(frame.columns), *frame.astype(str).to_numpy().tolist()] if len(frame) else []


def _images(pairs: Sequence[tuple[Answer, Answer]], names: Sequence[str]) -> Figure:
    """A row for each sample. Each model has its own picture, since an attack makes one for each."""
    figure = Figure(figsize=(5.6, 0.1 + 1.75 * len(pairs)), layout="constrained")
    for pair, row in zip(pairs, figure.subplots(len(pairs), 4, squeeze=False), strict=True):
        for name, answer, (left, right) in zip(names, pair, row.reshape(2, 2), strict=True):
            left.imshow(answer.sample, interpolation="nearest")
            said = f"{textwrap.shorten(name, 24, placeholder='…')}:\n{readable(answer.prediction)[:24]}"
            left.set_title(said, size=7.5, color="green" if answer.is_right else "firebrick")
            if answer.attention is None:
                right.text(0.5, 0.5, "no attention map", ha="center", size=7.5)
            else:
                right.imshow(answer.attention, interpolation="nearest")
            for axes in (left, right):
                axes.set(xticks=[], yticks=[], frame_on=False)
        row[0].set_ylabel(f"{pair[0].number}: {readable(pair[0].label)[:20]}", size=7.5)
    return figure


def _tint(answer: Answer) -> Iterator[tuple[str, Any]]:
    """Each token, with its weight as a share of the largest."""
    weights = np.zeros(len(answer.sample)) if answer.attention is None else np.abs(np.nan_to_num(answer.attention))
    return zip(answer.sample, (weights / (weights.max() or 1)).round(2).tolist(), strict=True)
