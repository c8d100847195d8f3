"""mmsegmentation's reading and augmentation of ADE20K. Its images are BGR; those that leave this file are RGB."""

from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np
from mmcv.transforms import LoadImageFromFile, RandomResize
from mmengine.fileio import BaseStorageBackend, register_backend
from mmseg.datasets import ADE20KDataset, PhotoMetricDistortion, RandomCrop
from mmseg.datasets.transforms import RandomFlip

CLASSES = tuple(name.strip() for name in ADE20KDataset.METAINFO["classes"])
PALETTE = np.array(ADE20KDataset.METAINFO["palette"], dtype=np.uint8)

_FROM_MEMORY = {"backend": "robust_attention_memory"}

# The loader's workers already use every core.
cv2.setNumThreads(0)


class _Loaded(str):
    """A "path" that carries its content, so that the loaders also read the rows of a parquet file."""

    content: bytes


@register_backend(_FROM_MEMORY["backend"], force=True)
class _MemoryBackend(BaseStorageBackend):
    def get(self, filepath: _Loaded) -> bytes:
        return filepath.content

    def get_text(self, filepath: _Loaded) -> str:
        return filepath.content.decode()


def _as_path(content: bytes) -> _Loaded:
    path = _Loaded("memory")
    path.content = content
    return path


def load_image(content: bytes) -> np.ndarray | None:
    """uint8 [H, W, 3], or None if the file is damaged."""
    loaded = LoadImageFromFile(backend_args=_FROM_MEMORY)
    try:
        return _swap_channels(loaded({"img_path": _as_path(content)})["img"])
    except (AssertionError, cv2.error):
        return None


def augment(
    image: np.ndarray,
    labels: np.ndarray,
    *,
    size: int,
    longest_side: int,
    scale: Sequence[float],
    largest_class_share: float,
    flip: float,
    photometric: bool,
) -> tuple[np.ndarray, np.ndarray]:
    """A crop of at most `size` a side. Every draw is from NumPy's global generator, which the caller seeds."""
    steps = [
        RandomResize((longest_side, size), (scale[0], scale[1]), "mmseg.Resize", keep_ratio=True),
        RandomCrop(size, largest_class_share),
        RandomFlip(float(flip)),
    ]
    if photometric:
        steps.append(PhotoMetricDistortion())
    sample: dict[str, Any] = {"img": _swap_channels(image), "gt_seg_map": labels, "seg_fields": ["gt_seg_map"]}
    for step in steps:
        sample = step(sample)
    return _swap_channels(sample["img"]), sample["gt_seg_map"]


def _swap_channels(image: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(image[..., ::-1])
