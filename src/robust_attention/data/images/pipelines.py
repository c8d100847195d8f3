"""From training files to a batch of augmented bytes on the device. The pipelines differ in who does what.

timm      workers decode, crop and apply RandAugment, with Pillow
hybrid    workers decode and crop; the device applies RandAugment
gpu       workers only read; the device decodes and crops too
"""

import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import NamedTuple, Self

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset
from torchvision.transforms.v2.functional import InterpolationMode, crop, pil_to_tensor, resize

from robust_attention.core.validation import require_choice
from robust_attention.data.images.batch_operations import BatchedOps
from robust_attention.data.images.dataset import BrokenImage, LabelledImages
from robust_attention.data.images.draws import AugmentSampler, Box, Operation, fill_colour
from robust_attention.data.images.transforms import Augmentation
from robust_attention.data.sampling import seed_cpu
from robust_attention.errors import UserError, first_line

log = logging.getLogger(__name__)

PIPELINES = ("timm", "hybrid", "gpu")

_JPEG_END = b"\xff\xd9"
_JPEG_REDUCTIONS = (8, 4, 2, 1)
_MOST_SHRINKING = 16  # CUDA's resize runs out of shared memory at larger factors.


class _Encoded(NamedTuple):
    index: int  # type: ignore[assignment]
    content: bytes
    box: Box


class _Sample(NamedTuple):
    image: Tensor | _Encoded
    operations: list[Operation]
    erased: Box
    label: int
    sideways: bool = False  # a viewer would turn it
    replaced: str | None = None  # the name of the broken image that it stands in for


class AugmentedBatch(NamedTuple):
    pixels: Tensor  # uint8 [B, 3, S, S]
    labels: Tensor
    erased: Tensor  # [B, 4]: the boxes that are still to be filled with noise


@dataclass(frozen=True)
class LoadedBatch:
    """What a worker hands over, in a few tensors, for each one costs a file of shared memory."""

    pixels: Tensor  # of the rows that are not `encoded`
    labels: Tensor
    erased: Tensor
    batched_ops: BatchedOps
    encoded: dict[int, tuple[int, Box]] = field(default_factory=dict)  # a row's image and crop
    lengths: dict[int, int] = field(default_factory=dict)  # of each image's part of `files`
    files: Tensor | None = None
    sideways: bool = False
    replaced: tuple[str, ...] = ()

    def pin_memory(self) -> Self:
        groups, rows, arguments = self.batched_ops
        pinned = {name: getattr(self, name).pin_memory() for name in ("pixels", "labels", "erased")}
        return replace(self, **pinned, batched_ops=BatchedOps(groups, rows.pin_memory(), arguments.pin_memory()))


class Pipeline(Dataset[_Sample]):
    """Indexed by `RankSampler`'s (index, seed). One seed draws the same augmentation in every pipeline."""

    def __init__(
        self,
        name: str,
        images: LabelledImages,
        augmentation: Augmentation,
        size: int,
        mean: Sequence[float],
        replace_broken: bool = False,
    ) -> None:
        self._replace_broken = replace_broken
        self.name, self._images, self._size = require_choice("data.pipeline", name, PIPELINES), images, size
        self._dice, self._with_pillow = AugmentSampler(augmentation, size), augmentation.transform_to_bytes(size, mean)
        self._fill = torch.tensor(fill_colour(mean), dtype=torch.uint8).view(3, 1, 1)

    def __getitems__(self, draws: Sequence[tuple[int, int]]) -> list[_Sample]:
        # The repeats of an image that reach this batch are neighbours, and share one read and one decode.
        read = lru_cache(1)(self._images.read)

        @lru_cache(1)
        def decode(index: int, reduction: int = 1) -> Image.Image:
            return self._images.decode(index, read(index), reduction)

        def sample(index: int, seed: int) -> _Sample:
            seed_cpu(seed)
            image: Tensor | _Encoded
            if self.name == "timm":
                header = decode(index)
                image, operations = self._with_pillow(header), []
            else:
                header = self._images.header(index, read(index))
                box, operations = self._dice.crop(header), self._dice.operations()
                if (
                    self.name == "gpu"
                    and max(box[2:]) <= _MOST_SHRINKING * self._size
                    and _is_plain_jpeg(header, read(index))
                ):
                    if self._replace_broken:  # On the device, it would be too late to replace it.
                        decode(index, _JPEG_REDUCTIONS[0])
                    image = _Encoded(index, read(index), box)
                else:
                    reduction = self._reduction(box) if header.format == "JPEG" else 1
                    top, left, height, width = (round(side / reduction) for side in box)
                    whole = decode(index, reduction)
                    corners = left, top, min(left + width, whole.width), min(top + height, whole.height)
                    image = self._resized(pil_to_tensor(whole.crop(corners)))
            label, sideways = int(self._images.labels[index]), self._images.is_left_sideways(header)
            return _Sample(image, operations, self._dice.erased(), label, sideways)

        samples = []
        for index, seed in draws:
            try:
                samples.append(sample(index, seed))
            except BrokenImage as error:
                if not self._replace_broken:
                    raise self._with_advice(error) from error
                samples.append(sample(self._substitute(index), seed)._replace(replaced=self._images.name(index)))
        return samples

    def _substitute(self, index: int) -> int:
        """The next whole image of the same class. It depends on the data alone, so a run still resumes exactly."""
        labels = self._images.labels
        same_class = np.flatnonzero(labels == labels[index])
        for other in np.roll(same_class, -1 - np.searchsorted(same_class, index)).tolist():
            with suppress(BrokenImage):
                self._images.decode(other, reduction=_JPEG_REDUCTIONS[0])
                return other
        raise UserError(f"Every image in the class of {self._images.name(index)} is broken; replace them.")

    def _with_advice(self, error: BrokenImage) -> UserError:
        return UserError(
            f"{error} Or add data.replace_broken=true, and the run resumes with another image of that class. "
            "Removing the file changes the data's fingerprint, and so starts a new run."
        )

    def collate(self, samples: Sequence[_Sample]) -> LoadedBatch:
        ready = [sample.image for sample in samples if isinstance(sample.image, Tensor)]
        encoded = {row: sample.image for row, sample in enumerate(samples) if isinstance(sample.image, _Encoded)}
        contents = {image.index: image.content for image in encoded.values()}
        return LoadedBatch(
            torch.utils.data.default_collate(ready) if ready else torch.empty(0, dtype=torch.uint8),
            torch.tensor([sample.label for sample in samples]),
            torch.tensor([sample.erased for sample in samples]),
            BatchedOps.of([sample.operations for sample in samples]),
            {row: (image.index, image.box) for row, image in encoded.items()},
            {index: len(content) for index, content in contents.items()},
            torch.frombuffer(bytearray().join(contents.values()), dtype=torch.uint8) if contents else None,
            any(sample.sideways for sample in samples),
            tuple(sample.replaced for sample in samples if sample.replaced),
        )

    def finish(self, batch: LoadedBatch, device: torch.device) -> AugmentedBatch:
        """The device's part. It draws nothing."""
        pixels, labels, erased = (x.to(device, non_blocking=True) for x in (batch.pixels, batch.labels, batch.erased))
        if batch.encoded:
            decoded, ready = self._decode(batch, device), iter(pixels)
            crops = {row: self._resized(crop(decoded[index], *box)) for row, (index, box) in batch.encoded.items()}
            pixels = torch.stack([crops[row] if row in crops else next(ready) for row in range(len(labels))])
        fill = self._fill.to(device, non_blocking=True)
        return AugmentedBatch(batch.batched_ops.run(pixels.contiguous(), fill), labels, erased)

    def _reduction(self, box: Box) -> int:
        """A JPEG decodes sooner at a half, a quarter or an eighth of its size, which serves a large crop."""
        return next((factor for factor in _JPEG_REDUCTIONS if min(box[2:]) >= factor * self._size), 1)

    def _resized(self, pixels: Tensor) -> Tensor:
        return resize(pixels, [self._size, self._size], InterpolationMode.BICUBIC, antialias=True)

    def _decode(self, batch: LoadedBatch, device: torch.device) -> dict[int, Tensor]:
        from torchvision.io import ImageReadMode, decode_jpeg  # Deprecated there; the other pipelines must outlive it.

        assert batch.files is not None
        files = list(batch.files.split(list(batch.lengths.values())))
        if device.type == "cuda":
            # The decoder writes from a stream of its own, into memory that queued kernels may still read.
            torch.cuda.current_stream(device).synchronize()
        try:
            decoded = decode_jpeg(files, ImageReadMode.RGB, device if device.type == "cuda" else "cpu")
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            # Pillow names a broken file. If there is none, an error would stop every resume at this step.
            decoded = [pil_to_tensor(self._images.decode(index)) for index in batch.lengths]
            log.warning("Pillow decodes the batches that torchvision refuses (%s).", first_line(error))
        return {index: image.to(device) for index, image in zip(batch.lengths, decoded, strict=True)}


def _is_plain_jpeg(header: Image.Image, content: bytes) -> bool:
    """The rest is left to Pillow: ImageNet has CMYK and PNG files, and a GPU may not notice a file cut short."""
    return header.format == "JPEG" and header.mode in ("RGB", "L") and content.endswith(_JPEG_END)
