"""The samples that a model gets right where a baseline does not, and the reverse."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from timm.data import ImageNetInfo

from robust_attention.analysis.inspection.looking import Look, on_the_grid
from robust_attention.data.images.classes import imagenet_classes
from robust_attention.robustness.cells.images import ImageCell
from robust_attention.robustness.cells.sentences import SentenceCell

SHOWN = 4  # of each kind, for each model and condition


class Answer(NamedTuple):
    """What one classifier made of one sample."""

    number: int
    label: str
    prediction: str
    is_right: bool
    sample: Any  # uint8 [H, W, 3], or the tokens of a text
    attention: np.ndarray | None  # averaged over the heads: on the grid of patches, or for each token


def answer_of(look: Look, model: Any, layer_number: int) -> Answer | None:
    """None unless the model classifies images or sentences."""
    cell = look.cell
    if not isinstance(cell, ImageCell | SentenceCell) or getattr(cell, "keep_confidence", False):
        return None
    layer, attention = look.layers[layer_number], None
    if (weights := layer.weights()) is not None:
        site, rows = layer.variant.site, weights[0].mean(0)  # type: ignore[union-attr]
        # The row of the token that the prediction is read from. A ViT without a class token pools all of them.
        attention = rows.mean(0) if site.grid and not site.prefix_tokens else rows[-1 if site.causal else 0]
    if isinstance(cell, ImageCell):
        images = cell.images()
        classes, label = images.classes, int(images.labels[look.index])
        sample: Any = (255 * look.inputs[0][0]).round().clamp(0, 255).byte().permute(1, 2, 0).numpy()
        attention = None if attention is None else on_the_grid(layer, attention)
    else:
        classes, label = tuple(cell.classes), cell.rows[look.index]
        sample = model.tokenizer.pieces(model.tokenizer.encode([cell.data.texts[look.index]], cell.max_tokens)[0].ids)
    prediction = int(look.values["prediction"])
    return Answer(
        look.index,
        classes[label],
        classes[prediction] if prediction >= 0 else "not finite",
        prediction == label,
        sample,
        None if attention is None else attention.numpy().copy(),
    )


def readable(name: str) -> str:
    """An ImageNet class's first name, for its WordNet id."""
    return ImageNetInfo().label_name_to_description(name).partition(",")[0] if name in imagenet_classes() else name


@dataclass
class Changes:
    """Counts them all, and keeps the first few as pairs of the baseline's answer and the model's."""

    counts: dict[str, int] = field(default_factory=lambda: {"fixed": 0, "broke": 0})
    shown: dict[str, list[tuple[Answer, Answer]]] = field(default_factory=lambda: {"fixed": [], "broke": []})

    def add(self, baseline: Answer, own: Answer) -> None:
        if baseline.is_right == own.is_right:
            return
        kind = "fixed" if own.is_right else "broke"
        self.counts[kind] += 1
        if len(self.shown[kind]) < SHOWN:
            self.shown[kind].append((baseline, own))
