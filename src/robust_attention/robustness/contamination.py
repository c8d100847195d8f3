"""Dirty training data: a fixed share of corrupted images, and of wrong labels."""

import io
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from robust_attention.data.images.dataset import LabelledImages
from robust_attention.data.images.sources import ImageSource
from robust_attention.data.sampling import fixed_order
from robust_attention.errors import UserError
from robust_attention.hardware import require_opencv
from robust_attention.hashing import derive_seed, digest
from robust_attention.options import CountOrZero, Options, Share, require_choice
from robust_attention.robustness.corruptions.generators import Corrupt, CorruptBatch, runs_in_torch
from robust_attention.robustness.suites.grid import EXTRA, STANDARD, Severity

_TYPES = ("patches", *STANDARD, *EXTRA)
_GRID = 8  # patches along each side of an image, whatever its size and the model's patches
_PATCH_SHARES = (0.05, 0.1, 0.2, 0.3, 0.5)  # by severity; those of suite=patch_corruption


@dataclass(frozen=True, kw_only=True)
class Contamination(Options):
    """The `data.*` options for dirty training data. `conf/data/imagenet.yaml` explains them."""

    key_prefix = "data"

    contamination: Share | None = None
    contamination_type: str | None = None
    contamination_severity: Severity | None = None
    label_noise: Share | None = None
    seed: CountOrZero | None = None

    def __post_init__(self) -> None:
        if self.contamination in _TYPES:
            raise UserError(
                "data.contamination is a share of the images; "
                f"write data.contamination=0.2 data.contamination_type={self.contamination}."
            )
        super().__post_init__()
        for name in ("contamination_type", "contamination_severity"):
            if getattr(self, name) is not None and self.contamination is None:
                raise UserError(f"data.{name} is set, but no image is corrupted; add data.contamination=0.2.")
        if self.contamination_type is not None:
            require_choice("data.contamination_type", self.contamination_type, _TYPES)
        if self.seed is not None and self.contamination is None and self.label_noise is None:
            raise UserError("data.seed is for data.contamination and data.label_noise; set one, or use seed.")

    @classmethod
    def option_names(cls) -> tuple[str, ...]:
        return tuple(field.name for field in fields(cls))

    def settings(self) -> dict[str, Any]:
        """Options at their defaults are left out, so a share of 0 is the run on clean data."""
        settings: dict[str, Any] = {}
        if self.contamination:
            settings["contamination"] = self.contamination
            if self._type != "patches":
                settings["contamination_type"] = self._type
            if self._severity != 3:
                settings["contamination_severity"] = self._severity
        if self.label_noise:
            settings["label_noise"] = self.label_noise
        if settings and self.seed:
            settings["seed"] = self.seed
        return settings

    def apply(self, images: LabelledImages) -> LabelledImages:
        """A larger share adds to a smaller one's samples. Images and labels are chosen independently."""
        if self.contamination:
            if self._type != "patches" and not runs_in_torch(self._type, self._severity):
                require_opencv(f"data.contamination_type={self._type}")
            is_dirty = self._choose("contamination", len(images))
            source = _DirtySource(images, is_dirty, self._type, self._severity, self.seed or 0)
            images = replace(images, source=source, positions=np.arange(len(images)))
        if self.label_noise:
            classes = len(images.classes)
            shifts = np.random.RandomState(derive_seed("wrong labels", self.seed or 0)).randint(1, classes, len(images))
            wrong = (images.labels + shifts) % classes
            images = replace(images, labels=np.where(self._choose("label_noise", len(images)), wrong, images.labels))
        return images

    def describe(self, count: int) -> list[str]:
        parts = []
        if self.contamination:
            parts.append(f"{self._count('contamination', count):,} with {self._type} at severity {self._severity}")
        if self.label_noise:
            parts.append(f"{self._count('label_noise', count):,} with a wrong label")
        return parts

    @property
    def _type(self) -> str:
        return self.contamination_type or "patches"

    @property
    def _severity(self) -> int:
        return self.contamination_severity or 3

    def _count(self, option: str, count: int) -> int:
        share = getattr(self, option)
        if not round(share * count):
            raise UserError(f"data.{option}={share} is less than one of the {count:,} training images; raise it.")
        return round(share * count)

    def _choose(self, option: str, count: int) -> np.ndarray:
        chosen = np.zeros(count, dtype=bool)
        chosen[fixed_order(count, option, self.seed or 0)[: self._count(option, count)]] = True
        return chosen


@dataclass(frozen=True, eq=False)
class _DirtySource(ImageSource):
    """Serves the chosen images as if their files were corrupted, so every pipeline and every epoch gets the same."""

    clean: LabelledImages
    is_dirty: np.ndarray
    corruption: str
    severity: int
    seed: int

    def read(self, position: int) -> bytes:
        if not self.is_dirty[position]:
            return self.clean.read(position)
        pixels = torch.from_numpy(np.array(self.clean.decode(position))).permute(2, 0, 1)
        file = io.BytesIO()
        Image.fromarray(self._corrupt(pixels, position).permute(1, 2, 0).numpy()).save(file, "PPM")
        return file.getvalue()

    def _corrupt(self, pixels: Tensor, index: int) -> Tensor:
        if self.corruption == "patches":
            return _with_noise_patches(pixels, _PATCH_SHARES[self.severity - 1], derive_seed("dirt", self.seed, index))
        seed = derive_seed("dirt", self.seed)  # Not that of suite=corruptions, whose draws would then be learnt.
        if runs_in_torch(self.corruption, self.severity):
            return CorruptBatch(self.corruption, self.severity, seed)(pixels[None], [index])[0]
        state = np.random.get_state()  # The library seeds NumPy, from which the augmentation is about to draw.
        try:
            return Corrupt(self.corruption, self.severity, seed)(pixels, index)
        finally:
            np.random.set_state(state)

    def name(self, position: int) -> str:
        return self.clean.name(position)

    @property
    def version(self) -> str:
        return digest([self.clean.stamp(), int(self.is_dirty.sum()), self.corruption, self.severity, self.seed])


def _with_noise_patches(pixels: Tensor, share: float, seed: int) -> Tensor:
    random = np.random.RandomState(seed)
    chosen = random.permutation(_GRID**2).reshape(_GRID, _GRID) < round(share * _GRID**2)
    rows, columns = (np.arange(side) * _GRID // side for side in pixels.shape[1:])
    noise = random.randint(0, 256, tuple(pixels.shape), dtype=np.uint8)
    return torch.from_numpy(np.where(chosen[np.ix_(rows, columns)], noise, pixels.numpy()))
