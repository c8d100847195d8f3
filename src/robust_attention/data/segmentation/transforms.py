"""Scenes as a segmenter is given them: augmented crops for training, and whole images for scoring."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Annotated

import torch
from annotated_types import Len
from torch import Tensor
from torch.nn.functional import pad
from torch.utils.data import Dataset

from robust_attention.data.segmentation.dataset import IGNORED, SegmentationDataset, as_targets, mmseg
from robust_attention.errors import UserError
from robust_attention.options import Options, Positive, PositiveShare, Share
from robust_attention.seeding import seed_all


@dataclass(frozen=True, kw_only=True)
class SegmentationAugmentation(Options):
    """The `augment.*` options; the defaults are Segmenter's."""

    key_prefix = "augment"

    scale: Annotated[Sequence[Positive], Len(2, 2), "[least,most] above 0, such as [0.5,2]"] = (0.5, 2.0)
    largest_class_share: PositiveShare = 0.75
    flip: Share = 0.5
    photometric: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.scale[0] > self.scale[1]:
            raise UserError(f"augment.scale is {self.scale}; give [least,most], such as [0.5,2].")


@dataclass(frozen=True)
class AugmentedCrops(Dataset[tuple[Tensor, Tensor]]):
    """Normalised crops and their targets. Indexed by `RankSampler`'s (index, seed)."""

    scenes: SegmentationDataset
    augmentation: SegmentationAugmentation
    size: int
    longest_side: int
    mean: Sequence[float]
    std: Sequence[float]

    def __getitem__(self, draw: tuple[int, int]) -> tuple[Tensor, Tensor]:
        index, seed = draw
        seed_all(seed)
        image, labels = mmseg().augment(
            *self.scenes.decode(index), size=self.size, longest_side=self.longest_side, **asdict(self.augmentation)
        )
        pixels = (torch.from_numpy(image) / 255 - torch.tensor(self.mean)) / torch.tensor(self.std)
        rest = (0, self.size - labels.shape[1], 0, self.size - labels.shape[0])
        return pad(pixels.permute(2, 0, 1), rest), pad(torch.from_numpy(as_targets(labels)), rest, value=IGNORED)


@dataclass(frozen=True)
class WholeImages(Dataset[tuple[Tensor, Tensor, int, int]]):
    """uint8 [3, H, W] at the image's own size, its targets, its index, and a hash of its files."""

    scenes: SegmentationDataset

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor, int, int]:
        content = self.scenes.read(index)
        image, labels = self.scenes.decode(index, content)
        pixels = torch.from_numpy(image).permute(2, 0, 1)
        return pixels, torch.from_numpy(as_targets(labels)), index, self.scenes.checksum(content)
