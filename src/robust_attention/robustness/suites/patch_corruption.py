"""Sparse, gross outliers, which is what robust PCA is meant to remove: some patches are replaced whole."""

from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np
import torch
from torch import Tensor

from robust_attention.data.images.cropping import Crop
from robust_attention.data.images.dataset import LabelledImages
from robust_attention.errors import UserError
from robust_attention.hashing import derive_seed
from robust_attention.options import Count, OneOrMore, Share, as_list
from robust_attention.robustness.subject import Subject
from robust_attention.robustness.suites.base import register_suite
from robust_attention.robustness.suites.image_suite import ImageSuite
from robust_attention.robustness.trials import Trial
from robust_attention.runs.identity import data_digest

Fill = Literal["noise", "zeros", "other_image"]
FILLS = get_args(Fill)
_USUAL_PATCH_SIZE = 16


@dataclass(frozen=True)
class ReplacePatches:
    """An image loses the same patches under every fill, and a larger share adds to a smaller one's."""

    fill: str
    share: float
    patch_size: int
    seed: int
    donors: LabelledImages
    crop: Crop

    def chosen(self, side: int, index: int) -> tuple[np.ndarray, np.random.RandomState]:
        """Which of an image's `side` × `side` patches are replaced, and the generator that goes on to fill them."""
        random = np.random.RandomState(derive_seed("patches", self.seed, index))
        return random.permutation(side * side).reshape(side, side) < round(self.share * side * side), random

    def __call__(self, pixels: Tensor, index: int) -> Tensor:
        chosen, random = self.chosen(pixels.shape[-1] // self.patch_size, index)
        mask = torch.from_numpy(chosen.repeat(self.patch_size, 0).repeat(self.patch_size, 1))
        if self.fill == "noise":
            filling = torch.from_numpy(random.randint(0, 256, tuple(pixels.shape), dtype=np.uint8))
        elif self.fill == "other_image":
            filling = self.crop(self.donors.decode((index + random.randint(1, len(self.donors))) % len(self.donors)))
        else:
            filling = torch.zeros_like(pixels)
        return torch.where(mask, filling, pixels)


@register_suite("patch_corruption")
@dataclass(frozen=True, kw_only=True)
class PatchCorruption(ImageSuite):
    shares: OneOrMore[Share]
    fills: OneOrMore[Fill]
    patch_size: Count | None

    def trials(self, subject: Subject) -> list[Trial]:
        fills, shares = sorted(self.each("fills"), key=FILLS.index), sorted(self.each("shares"))
        images, size = subject.validation.images, tiling_patch_size(subject, self.patch_size, self.key("patch_size"))
        if "other_image" in fills and len(images) < 2:
            raise UserError(f"The fill other_image needs two images or more; leave it out of {self.key('fills')}.")
        made = {"patch_size": size, "seed": self.seed, "image_size": subject.image_size}
        # Under a limit, the patches also come from images that are not scored.
        donors = {"donors": data_digest(images.hashes())} if "other_image" in fills and self.subset(len(images)) else {}
        cells = [
            self.validation_cell(
                subject,
                f"{fill}/{share:g}",
                options=made | {"fill": fill, "share": share} | (donors if fill == "other_image" else {}),
                distort=ReplacePatches(fill, share, size, self.seed, images, subject.crop),
            )
            for fill in fills
            for share in shares
        ]
        cells.append(self.validation_cell(subject, "clean", reference=True))
        patches = (subject.image_size // size) ** 2
        counts = ", ".join(str(round(share * patches)) for share in shares)
        note = f"The shares replace {counts} of {patches} patches."
        return [self.validation_trial(subject, {"fills": fills, "shares": shares, **made}, cells, [note])]


def tiling_patch_size(subject: Subject, given: int | None, key: str) -> int:
    """The given size, or else the model's. `key` is the option that gives it."""
    embedding = getattr(subject.model.network, "patch_embed", None)
    size = given or as_list(getattr(embedding, "patch_size", _USUAL_PATCH_SIZE))[0]
    if subject.image_size % size:
        raise UserError(f"Patches of {size} px do not tile images of {subject.image_size} px; set {key} to a divisor.")
    return size
