"""What the cells of classifiers and segmenters share: distortions, attacks, and knowing their files."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from robust_attention.data.images.cropping import Crop
from robust_attention.data.images.dataset import LabelledImages
from robust_attention.data.reading import read_all
from robust_attention.data.sampling import hash_samples
from robust_attention.data.segmentation.dataset import SegmentationDataset
from robust_attention.hashing import digest
from robust_attention.robustness.scoring import distorted_sample
from robust_attention.robustness.trials import Cell, EvalContext, Subset, Trial
from robust_attention.runs.identity import data_digest
from robust_attention.runs.settings import canonical

# From a model, images in [0, 1], labels and the images' indices to attacked images and, if gradients were
# taken, which images had none.
Attack = Callable[[nn.Module, Tensor, Tensor, list[int]], tuple[Tensor, Tensor | None]]


@dataclass(frozen=True, kw_only=True)
class PixelCell(Cell):
    """Each sample is uint8 pixels, the target, the index, the checksum, and whatever else its `step` takes.

    `options` must tell its distortion and attack from any other.
    """

    unit = "images"

    subset: Subset | None = None
    options: Mapping[str, Any] = field(default_factory=dict)
    # As `distort`, for a batch and its indices. It runs on the scoring device, and must leave its input as it is.
    distort_batch: Callable[[Tensor, list[int]], Tensor] | None = None
    attack: Attack | None = None
    crop: Crop | None = None  # in place of the model's own

    def data(self) -> LabelledImages | SegmentationDataset:
        raise NotImplementedError

    def checksums(self) -> Callable[[int], int]:
        """From a sample's index to its part of the outcome's `data`."""
        raise NotImplementedError

    def samples_identity(self, model: Any) -> Any:
        """Plain data that is equal for cells whose `samples` and `indices` are."""
        raise NotImplementedError

    def indices(self) -> list[int]:
        count = len(self.data())
        return list(range(count)) if self.subset is None else self.subset.indices(count).tolist()

    def to_device(self, batch: Any, device: torch.device) -> Any:
        pixels, targets, *details = batch
        return pixels.to(device, non_blocking=True), targets.to(device, non_blocking=True), *details

    def inputs(self, batch: Any) -> Any:
        pixels, targets, indices, *details = batch
        if self.distort_batch is not None:
            pixels = self.distort_batch(pixels, indices.tolist())
        return pixels.float() / 255, targets, indices, *details

    def attacked(self, model: Any, images: Tensor, targets: Tensor, indices: Tensor) -> tuple[Tensor, Tensor | None]:
        """The images after the attack, if there is one; and which of them had no gradient, if that was checked."""
        if self.attack is None:
            return images, None
        # Only the model's forward passes are to run under autocast, which `wrap` sees to.
        with torch.enable_grad(), torch.autocast(images.device.type, enabled=False):
            return self.attack(model, images, targets, indices.tolist())

    def attacked_inputs(self, model: Any, inputs: Any, context: EvalContext) -> tuple[Cell, Any]:
        images, targets, indices, *details = inputs
        return replace(self, attack=None), (
            self.attacked(model, images, targets, indices)[0],
            targets,
            indices,
            *details,
        )

    def sharing_keys(self, model: Any, trial: Trial) -> tuple[str, str] | None:
        if self.attack is not None:
            return None
        samples = [self.samples_identity(model), trial.suite]
        inputs: list[Any] | None = None if self.distort is None and self.distort_batch is None else [self.options]
        if "plugin" in trial.protocol:
            # A plug-in's options may leave out something that it takes from the model, so its pixels are compared too.
            dataset = self.samples(model)
            pixels = hash_samples(distorted_sample(dataset[index], self.distort)[0] for index in self.indices()[:2])
            inputs = [self.options, trial.protocol, self.name, pixels]
            if self.crop is not None:
                samples.append(inputs)
        return digest(canonical(samples)), digest(canonical(inputs))

    def data_stamp(self) -> Any:
        return [self.data().take(np.array(self.indices())).stamp(), self.subset]

    def read_data_hash(self) -> str:
        task = "Reading %s images once, to reuse the scores that are stored for them."
        return data_hash(read_all(self.checksums(), self.indices(), task))

    def population(self) -> str:
        return data_digest(self.data().hashes())


def data_hash(checksums: Iterable[Any]) -> str:
    """Of the images with those checksums, in any order."""
    return f"{sum(map(int, checksums)) % 2**64:016x}"
