"""From training files to a batch of augmented bytes on the device. The pipelines differ in who does what.

fast      workers decode, crop and apply RandAugment, with libjpeg-turbo, PyTorch and OpenCV
timm      the same with Pillow, bit for bit as timm does
hybrid    workers decode and crop; the device applies RandAugment
gpu       workers only read; the device decodes and crops too
resident  workers only draw random numbers; the device holds all images, crops them and applies RandAugment
"""

import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import groupby
from typing import NamedTuple, Self

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import interpolate
from torch.utils.data import Dataset
from torchvision.transforms.v2.functional import InterpolationMode, crop, pil_to_tensor, resize

from robust_attention.data.images import PIPELINES
from robust_attention.data.images.augmentation import Augmentation, AugmentSampler, Box, Operation, fill_colour
from robust_attention.data.images.batch_operations import BatchedOps
from robust_attention.data.images.dataset import BrokenImage, LabelledImages
from robust_attention.data.images.decoding import is_plain_jpeg
from robust_attention.data.images.resident import ResidentImages
from robust_attention.errors import UserError, first_line
from robust_attention.hardware import require_opencv
from robust_attention.options import require_choice
from robust_attention.seeding import seed_all

log = logging.getLogger(__name__)


_JPEG_END = b"\xff\xd9"
_JPEG_REDUCTIONS = (8, 4, 2, 1)
_MOST_SHRINKING = 16  # CUDA's resize runs out of shared memory at larger factors.


class _EncodedImage(NamedTuple):
    index: int  # type: ignore[assignment]
    content: bytes
    box: Box


class _Resident(NamedTuple):
    index: int  # type: ignore[assignment]
    box: Box


class _Sample(NamedTuple):
    image: Tensor | _EncodedImage | _Resident  # a tensor is uint8 [S, S, 3]
    operations: list[Operation]  # those that are left to the device
    erased: Box
    label: int
    replaced: str | None = None  # the name of the broken image that it stands in for


class AugmentedBatch(NamedTuple):
    pixels: Tensor  # uint8 [B, 3, S, S]
    labels: Tensor
    erased: Tensor  # [B, 4]: the boxes that are still to be filled with noise


@dataclass(frozen=True)
class LoadedBatch:
    """What a worker hands over, in a few tensors, for each one costs a file of shared memory."""

    pixels: Tensor  # uint8 [n, S, S, 3], of the rows that are not `encoded`
    labels: Tensor
    erased: Tensor
    batched_ops: BatchedOps
    encoded: dict[int, tuple[int, Box]] = field(default_factory=dict)  # a row's image and crop
    lengths: dict[int, int] = field(default_factory=dict)  # of each image's part of `files`
    files: Tensor | None = None
    replaced: tuple[str, ...] = ()
    resident: Tensor | None = None  # [B, 5]: each row's image and crop, in place of all pixels

    def pin_memory(self) -> Self:
        groups, rows, arguments = self.batched_ops
        pinned = {name: getattr(self, name).pin_memory() for name in ("pixels", "labels", "erased")}
        if self.resident is not None:
            pinned["resident"] = self.resident.pin_memory()
        return replace(self, **pinned, batched_ops=BatchedOps(groups, rows.pin_memory(), arguments.pin_memory()))


class _File:
    """One image's file. Its repeats share one read and one decode."""

    def __init__(self, images: LabelledImages, index: int) -> None:
        self._images, self.index = images, index
        self._arrays: dict[int, np.ndarray] = {}

    @cached_property
    def content(self) -> bytes:
        return self._images.read(self.index)

    @cached_property
    def header(self) -> Image.Image:
        return self._images.header(self.index, self.content)

    @cached_property
    def image(self) -> Image.Image:
        return self._images.decode(self.index, self.content)

    def array(self, reduction: int = 1) -> np.ndarray:
        if reduction not in self._arrays:
            self._arrays[reduction] = self._images.decode_to_array(self.index, self.content, self.header, reduction)
        return self._arrays[reduction]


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
        self._draws, self._with_pillow = AugmentSampler(augmentation, size), augmentation.transform_to_bytes(size, mean)
        self._fill = fill_colour(mean)
        self._needs_opencv = augmentation.rand_augment is not None or augmentation.color_jitter > 0
        self._resident = ResidentImages(images, size)
        if name == "resident" and replace_broken:
            raise UserError("data.pipeline=resident replaces no broken image; add data.pipeline=fast.")

    def check(self) -> None:
        if self.name == "resident":
            self._resident.load()
        if self.name == "fast" and self._needs_opencv:
            require_opencv("data.pipeline=fast")

    def __getitems__(self, draws: Sequence[tuple[int, int]]) -> list[_Sample]:
        samples = {}
        by_image = sorted(range(len(draws)), key=lambda row: draws[row][0])
        for index, rows in groupby(by_image, key=lambda row: draws[row][0]):
            file = _File(self._images, index)
            for row in rows:
                samples[row] = self._sample_or_substitute(file, draws[row][1])
        return [samples[row] for row in range(len(draws))]

    def _sample_or_substitute(self, file: _File, seed: int) -> _Sample:
        try:
            return self._sample(file, seed)
        except BrokenImage as error:
            if not self._replace_broken:
                raise self._with_advice(error, file.index) from error
            other = _File(self._images, self._substitute(file.index))
            return self._sample(other, seed)._replace(replaced=self._images.name(file.index))

    def _sample(self, file: _File, seed: int) -> _Sample:
        seed_all(seed)
        image: Tensor | _EncodedImage | _Resident
        if self.name == "resident":
            header = self._resident.header
            image, operations = _Resident(file.index, self._draws.crop(header)), self._draws.operations()
        elif self.name == "timm":
            header = file.image
            image, operations = self._with_pillow(header).permute(1, 2, 0), []
        else:
            header = file.header
            box, operations = self._draws.crop(header), self._draws.operations()
            if self.name == "fast":
                image, operations = self._augmented(self._cropped(file, box, 1), operations), []
            elif self.name == "gpu" and self._device_can_decode(file, box):
                if self._replace_broken:  # On the device, it would be too late to replace it.
                    file.array(_JPEG_REDUCTIONS[0])
                image = _EncodedImage(file.index, file.content, box)
            else:
                image = self._cropped(file, box, self._reduction(box) if header.format == "JPEG" else 1)
        return _Sample(image, operations, self._draws.erased(), int(self._images.labels[file.index]))

    def _cropped(self, file: _File, box: Box, reduction: int) -> Tensor:
        top, left, height, width = (round(side / reduction) for side in box)
        part = torch.from_numpy(np.ascontiguousarray(file.array(reduction)[top : top + height, left : left + width]))
        # PyTorch's vectorised resize is for uint8 with the channels last.
        resized = interpolate(part[None].permute(0, 3, 1, 2), [self._size] * 2, mode="bicubic", antialias=True)
        return resized[0].permute(1, 2, 0).contiguous()

    def _augmented(self, pixels: Tensor, operations: list[Operation]) -> Tensor:
        if not self._needs_opencv:  # A flip is then the only operation.
            return pixels.flip(1) if operations else pixels
        from robust_attention.data.images.opencv_operations import apply_operations

        return torch.from_numpy(apply_operations(pixels.numpy(), operations, self._fill))

    def _device_can_decode(self, file: _File, box: Box) -> bool:
        """A GPU may not notice a file that is cut short, so those are left to the workers too."""
        is_whole = is_plain_jpeg(file.header) and file.content.endswith(_JPEG_END)
        return is_whole and max(box[2:]) <= _MOST_SHRINKING * self._size

    def _substitute(self, index: int) -> int:
        """The next whole image of the same class. It depends on the data alone, so a run still resumes exactly."""
        labels = self._images.labels
        same_class = np.flatnonzero(labels == labels[index])
        for other in np.roll(same_class, -1 - np.searchsorted(same_class, index)).tolist():
            with suppress(BrokenImage):
                self._images.decode(other, reduction=_JPEG_REDUCTIONS[0])
                return other
        raise UserError(f"Every image in the class of {self._images.name(index)} is broken; replace them.")

    def _with_advice(self, error: BrokenImage, index: int) -> BrokenImage:
        advised = BrokenImage(
            f"{error} Or add data.replace_broken=true, and the run resumes with another image of that class. "
            "Removing the file changes the data's fingerprint, and so starts a new run."
        )
        advised.sample = index
        return advised

    def collate(self, samples: Sequence[_Sample]) -> LoadedBatch:
        ready = [sample.image for sample in samples if isinstance(sample.image, Tensor)]
        encoded = {row: sample.image for row, sample in enumerate(samples) if isinstance(sample.image, _EncodedImage)}
        contents = {image.index: image.content for image in encoded.values()}
        resident = [[one.image.index, *one.image.box] for one in samples if isinstance(one.image, _Resident)]
        return LoadedBatch(
            torch.utils.data.default_collate(ready) if ready else torch.empty(0, 0, 0, 3, dtype=torch.uint8),
            torch.tensor([sample.label for sample in samples]),
            torch.tensor([sample.erased for sample in samples]),
            BatchedOps.of([sample.operations for sample in samples]),
            {row: (image.index, image.box) for row, image in encoded.items()},
            {index: len(content) for index, content in contents.items()},
            torch.frombuffer(bytearray().join(contents.values()), dtype=torch.uint8) if contents else None,
            tuple(sample.replaced for sample in samples if sample.replaced),
            torch.tensor(resident) if resident else None,
        )

    def finish(self, batch: LoadedBatch, device: torch.device) -> AugmentedBatch:
        """The device's part. It draws nothing."""
        pixels, labels, erased = (x.to(device, non_blocking=True) for x in (batch.pixels, batch.labels, batch.erased))
        pixels = pixels.permute(0, 3, 1, 2)
        if batch.resident is not None:
            pixels = self._resident.crops(batch.resident.to(device, non_blocking=True))
        if batch.encoded:
            decoded, ready = self._decode(batch, device), iter(pixels)
            crops = {row: self._resized(crop(decoded[index], *box)) for row, (index, box) in batch.encoded.items()}
            pixels = torch.stack([crops[row] if row in crops else next(ready) for row in range(len(labels))])
        fill = torch.tensor(self._fill, dtype=torch.uint8).view(3, 1, 1).to(device, non_blocking=True)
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
            decoded = list(map(self._decode_with_pillow, batch.lengths))
            log.warning("Pillow decodes the batches that torchvision refuses (%s).", first_line(error))
        return {index: image.to(device) for index, image in zip(batch.lengths, decoded, strict=True)}

    def _decode_with_pillow(self, index: int) -> Tensor:
        try:
            return pil_to_tensor(self._images.decode(index))
        except BrokenImage as error:
            raise self._with_advice(error, index) from error
