"""Draws a few scored images beside their predicted and true masks."""

from collections.abc import Sequence

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

_WIDTH, _TALLEST = 224, 320
_LEGEND_WIDTH, _LINE, _GAP = 140, 15, 4
_TITLES = ("image", "prediction", "truth")


def draw_row(
    image: Tensor, predicted: Tensor, targets: Tensor, classes: Sequence[str], palette: np.ndarray
) -> Image.Image:
    """From RGB [3, H, W] in [0, 1] and two maps of classes. Unlabelled pixels are black."""
    height, width = targets.shape
    factor = min(_WIDTH / width, _TALLEST / height)
    size = max(1, round(width * factor)), max(1, round(height * factor))
    colours = np.vstack([np.resize(palette, (len(classes), 3)), np.zeros((1, 3), np.uint8)])
    maps = [labels.masked_fill(labels < 0, len(classes)).cpu().numpy() for labels in (predicted, targets)]
    photo = (255 * image.clamp(0, 1)).round().to(torch.uint8).permute(1, 2, 0).cpu().numpy()
    panels = [Image.fromarray(photo).resize(size, Image.Resampling.LANCZOS)]
    panels += [Image.fromarray(colours[labels]).resize(size, Image.Resampling.NEAREST) for labels in maps]

    row = Image.new("RGB", (3 * (_WIDTH + _GAP) + _LEGEND_WIDTH, size[1] + _GAP), "white")
    for column, panel in enumerate(panels):
        row.paste(panel, (column * (_WIDTH + _GAP), 0))
    areas = np.bincount(np.concatenate(maps, axis=None), minlength=len(classes))[: len(classes)]
    largest = [label for label in np.argsort(-areas, kind="stable")[: size[1] // _LINE] if areas[label]]
    pen, left = ImageDraw.Draw(row), 3 * (_WIDTH + _GAP)
    for line, label in enumerate(largest):
        pen.rectangle((left, line * _LINE + 2, left + 10, line * _LINE + 12), tuple(colours[label]), "black")
        pen.text((left + 15, line * _LINE), classes[label], "black", ImageFont.load_default(11))
    return row


def stack_rows(rows: Sequence[Image.Image], title: str) -> Image.Image:
    top = 2 * _LINE + _GAP
    sheet = Image.new("RGB", (rows[0].width, top + sum(row.height for row in rows)), "white")
    pen = ImageDraw.Draw(sheet)
    pen.text((0, 0), title, "black", ImageFont.load_default(12))
    for column, heading in enumerate(_TITLES):
        pen.text((column * (_WIDTH + _GAP), _LINE), heading, "dimgray", ImageFont.load_default(12))
    for row in rows:
        sheet.paste(row, (0, top))
        top += row.height
    return sheet
