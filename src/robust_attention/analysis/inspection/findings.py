"""Goes through the samples once, with every model under every condition."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

from robust_attention.analysis.inspection.gallery import Changes, answer_of
from robust_attention.analysis.inspection.looking import Viewer
from robust_attention.analysis.inspection.sparse_part import SparsePart
from robust_attention.analysis.layer_statistics import LayerStatistics
from robust_attention.attention import Variant
from robust_attention.attention.rpc import RPC
from robust_attention.data.sampling import fixed_order
from robust_attention.models import Model
from robust_attention.printing import with_progress
from robust_attention.robustness.cells.images import ImageCell
from robust_attention.robustness.subject import model_crop
from robust_attention.robustness.suites.patch_corruption import FILLS, ReplacePatches
from robust_attention.robustness.trials import Cell

log = logging.getLogger(__name__)

CLEAN = "clean"
CORRUPTED_SHARE = 0.2  # of the patches, for the sparse part


@dataclass(frozen=True)
class Inspected:
    name: str
    model: Model
    cells: Mapping[str, Cell]  # by condition; the first is `CLEAN`

    @property
    def variants(self) -> list[Variant]:
        return [module for module in self.model.modules() if isinstance(module, Variant)]


@dataclass(frozen=True)
class Findings:
    models: list[str]  # the first is the baseline
    samples: dict[str, int]  # by condition
    statistics: pd.DataFrame  # as from `layer_statistics`, after `model` and `condition`
    sparse_part: pd.DataFrame  # model, fill, layer, score, value, margin
    changes: dict[tuple[str, str], Changes]  # by condition and model; empty unless the models classify


def inspect(models: Sequence[Inspected], samples: int, seed: int, layer: int, block_output: bool) -> Findings:
    """`layer` is the one whose attention maps the gallery shows."""
    frames, counts = [], {}
    changes: dict[tuple[str, str], Changes] = {}
    for condition in models[0].cells:
        viewers = [Viewer(one.model, one.cells[condition], seed) for one in models]
        statistics = [LayerStatistics(block_output) for _ in models]
        # Another tokenizer cuts a text into another number of windows.
        chosen = _choose(min((sorted(viewer.cell.indices()) for viewer in viewers), key=len), samples, seed)
        counts[condition] = len(chosen)
        for index in with_progress(chosen, condition, len(chosen)):
            answers = []
            for viewer, own in zip(viewers, statistics, strict=True):
                look = viewer.look(index)
                own.add(look.layers)
                answers.append(answer_of(look, viewer.model, layer))
            for one, answer in zip(models[1:], answers[1:], strict=True):
                if answers[0] is not None and answer is not None:
                    changes.setdefault((condition, one.name), Changes()).add(answers[0], answer)
        log.info("Inspected %s on %s sample(s).", condition, f"{len(chosen):,}")
        for one, own in zip(models, statistics, strict=True):
            frames.append(_after(own.frame(), model=one.name, condition=condition))
    sparse = [frame for one in models for frame in _sparse_parts(one, samples, seed)]
    sparse_part = pd.concat(sparse, ignore_index=True) if sparse else pd.DataFrame()
    return Findings([one.name for one in models], counts, pd.concat(frames, ignore_index=True), sparse_part, changes)


def _choose(indices: Sequence[Any], samples: int, seed: int) -> list[Any]:
    return [indices[place] for place in fixed_order(len(indices), "inspection", seed)[:samples].tolist()]


def _after(frame: pd.DataFrame, **columns: str) -> pd.DataFrame:
    return frame.assign(**columns)[[*columns, *frame.columns]]


def _sparse_parts(inspected: Inspected, samples: int, seed: int) -> list[pd.DataFrame]:
    """For each fill. Empty unless it is an image classifier with RPC, and with enough patches to replace some."""
    model: Any = inspected.model
    clean, rpc = inspected.cells[CLEAN], [one for one in inspected.variants if isinstance(one, RPC)]
    if not rpc or not isinstance(clean, ImageCell) or (grid := rpc[0].site.grid) is None:
        return []
    if not round(CORRUPTED_SHARE * grid[0] * grid[1]):
        return []
    images, size, frames = clean.images(), model.preprocessing.image_size, []
    for fill in FILLS if len(images) > 1 else FILLS[:2]:
        replace = ReplacePatches(fill, CORRUPTED_SHARE, size // grid[0], seed, images, model_crop(model))
        viewer, found = Viewer(model, ImageCell(name=fill, images=clean.images, distort=replace), seed), SparsePart()
        chosen = _choose(clean.indices(), samples, seed)
        for index in with_progress(chosen, f"sparse part, {fill}", len(chosen)):
            found.add(viewer.look(index), replace.chosen(grid[0], index)[0])
        frames.append(_after(found.frame(), model=inspected.name, fill=fill))
    return frames
