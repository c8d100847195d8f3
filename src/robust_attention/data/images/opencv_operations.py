"""timm's RandAugment operations on one image, with OpenCV and look-up tables in place of Pillow."""

from collections.abc import Callable, Sequence

import cv2
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from robust_attention.data.images.augmentation import Operation

_LEVELS = np.arange(256, dtype=np.float32)
_SOLARIZE_ADD_BELOW = 128
_SMOOTHING = np.array([[1, 1, 1], [1, 5, 1], [1, 1, 1]], np.float32) / 13
# Pillow's cubic kernel: the weights of four neighbours are [1, f, f², f³] times this, for a fraction f of a pixel.
_CUBIC = np.array([[0, 1, 0, 0], [-1, 0, 1, 0], [2, -2, 1, -1], [-1, 1, -1, 1]], np.float32)
# Pillow truncates where OpenCV rounds.
_TRUNCATE = -0.499


def _look_up(image: np.ndarray, table: np.ndarray) -> np.ndarray:
    """`table` has 256 entries, or 256 × 3 for the three channels."""
    return cv2.LUT(image, table.clip(0, 255).astype(np.uint8).reshape(1, 256, -1))


def _histograms(image: np.ndarray) -> list[np.ndarray]:
    return [cv2.calcHist([image], [channel], None, [256], [0, 256]).ravel().astype(int) for channel in range(3)]


def _auto_contrast(image: np.ndarray, _: float) -> np.ndarray:
    tables = []
    for plane in cv2.split(image):
        low, high, *_places = cv2.minMaxLoc(plane)
        scale = 255 / (high - low) if high > low else None
        tables.append(np.arange(256) * scale - low * scale if scale else _LEVELS)
    return _look_up(image, np.stack(tables, 1))


def _equalize(image: np.ndarray, _: float) -> np.ndarray:
    """Not `cv2.equalizeHist`, which leaves out the darkest level where Pillow leaves out the brightest."""
    tables = []
    for counts in _histograms(image):
        step = counts[counts > 0][:-1].sum() // 255
        tables.append((counts.cumsum() - counts + step // 2) // step if step else _LEVELS)
    return _look_up(image, np.stack(tables, 1))


def _contrast(image: np.ndarray, factor: float) -> np.ndarray:
    mean = int(cv2.mean(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY))[0] + 0.5)
    return _look_up(image, mean + factor * (_LEVELS - mean))


def _color(image: np.ndarray, factor: float) -> np.ndarray:
    grey = cv2.cvtColor(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY), cv2.COLOR_GRAY2RGB)
    return cv2.addWeighted(image, factor, grey, 1 - factor, _TRUNCATE)


def _sharpness(image: np.ndarray, factor: float) -> np.ndarray:
    smooth = cv2.filter2D(image, -1, _SMOOTHING)
    smooth[[0, -1]], smooth[:, [0, -1]] = image[[0, -1]], image[:, [0, -1]]
    return cv2.addWeighted(image, factor, smooth, 1 - factor, _TRUNCATE)


# Each takes uint8 [H, W, 3] and a level.
_POINT_OPERATIONS: dict[str, Callable[[np.ndarray, float], np.ndarray]] = {
    "flip": lambda x, _: cv2.flip(x, 1),
    "auto_contrast": _auto_contrast,
    "equalize": _equalize,
    "invert": lambda x, _: ~x,
    "posterize": lambda x, bits: x & np.uint8(255 << max(8 - int(bits), 0) & 255),
    "solarize": lambda x, threshold: _look_up(x, np.where(threshold > _LEVELS, _LEVELS, 255 - _LEVELS)),
    "solarize_add": lambda x, amount: _look_up(x, np.where(_LEVELS < _SOLARIZE_ADD_BELOW, _LEVELS + amount, _LEVELS)),
    "brightness": lambda x, factor: _look_up(x, factor * _LEVELS),
    "color": _color,
    "contrast": _contrast,
    "sharpness": _sharpness,
}


def _to_bytes(values: np.ndarray) -> np.ndarray:
    return cv2.addWeighted(values, 1, values, 0, _TRUNCATE, dtype=cv2.CV_8U)


def _fill_outside(image: np.ndarray, source: np.ndarray, fill: Sequence[int]) -> np.ndarray:
    """Colours the pixels whose source lies outside the image. OpenCV's own border would blur that edge."""
    size = image.shape[:2]
    flags = cv2.INTER_NEAREST | cv2.WARP_INVERSE_MAP
    inside = cv2.warpAffine(np.ones(size, np.uint8), source, size, flags=flags)
    background = np.tile(np.array(fill, np.uint8), (1, len(image), 1)).repeat(len(image), 0)
    return cv2.copyTo(image, inside, background)


def _rotate(image: np.ndarray, degrees: float, fill: Sequence[int]) -> np.ndarray:
    centre = (len(image) - 1) / 2
    source = cv2.getRotationMatrix2D((centre, centre), -degrees, 1)
    flags = cv2.INTER_CUBIC | cv2.WARP_INVERSE_MAP
    turned = cv2.warpAffine(image.astype(np.float32), source, image.shape[:2], None, flags, cv2.BORDER_REPLICATE)
    return _fill_outside(_to_bytes(turned), source, fill)


def _slide_rows(image: np.ndarray, shear: float, shift: float, fill: Sequence[int]) -> np.ndarray:
    """A shear or a shift along the rows. It needs 4 pixels for each result, where a general warp reads 16."""
    side = len(image)
    offsets = (shear * (np.arange(side) + 0.5) + shift).clip(-side, side)
    whole = np.floor(offsets).astype(int)
    weights = np.vander(offsets - whole, 4, increasing=True).astype(np.float32) @ _CUBIC
    margin = int(np.abs(whole).max()) + 2
    padded, starts = cv2.copyMakeBorder(image, 0, 0, margin, margin, cv2.BORDER_REPLICATE), margin + whole - 1
    if shear:
        rows = sliding_window_view(padded.reshape(side, -1), 3 * (side + 3), 1)[np.arange(side), 3 * starts]
        neighbours = sliding_window_view(rows.astype(np.float32), 3 * side, 1)[:, ::3]
        slid = _to_bytes(np.einsum("rn,rnx->rx", weights, neighbours)).reshape(image.shape)
    else:  # All rows have the same weights.
        window = padded[:, starts[0] : starts[0] + side + 3]
        slid = cv2.filter2D(window, -1, weights[:1], anchor=(0, 0), delta=_TRUNCATE)[:, :side]
    return _fill_outside(slid, np.array([[1, shear, shear / 2 + shift], [0, 1, 0]]), fill)


def _slide_columns(image: np.ndarray, shear: float, shift: float, fill: Sequence[int]) -> np.ndarray:
    return cv2.transpose(_slide_rows(cv2.transpose(image), shear, shift, fill))


# These also take the colour of what they leave uncovered.
_WARPS: dict[str, Callable[[np.ndarray, float, Sequence[int]], np.ndarray]] = {
    "rotate": _rotate,
    "shear_x": lambda x, shear, fill: _slide_rows(x, shear, 0, fill),
    "shear_y": lambda x, shear, fill: _slide_columns(x, shear, 0, fill),
    "translate_x_rel": lambda x, share, fill: _slide_rows(x, 0, share * len(x), fill),
    "translate_y_rel": lambda x, share, fill: _slide_columns(x, 0, share * len(x), fill),
}


def apply_operations(image: np.ndarray, operations: Sequence[Operation], fill: Sequence[int]) -> np.ndarray:
    """From and to a square uint8 [S, S, 3]. `fill` is the colour of what a warp leaves uncovered."""
    cv2.setNumThreads(0)  # Each loader worker has one core.
    for name, level in operations:
        image = _WARPS[name](image, level, fill) if name in _WARPS else _POINT_OPERATIONS[name](image, level)
    return image
