"""A Hugging Face image model's preprocessing and classes, in our terms."""

from typing import Any

import numpy as np
import torch
from PIL import Image
from timm.data import ImageNetInfo

from robust_attention.data.images.cropping import evaluation_crop
from robust_attention.errors import UserError
from robust_attention.models.classifier import Preprocessing
from robust_attention.models.hf.loading import reading
from robust_attention.runs.weight_source import WeightSource

_MOST_GREY_LEVELS = 1.0  # of the mean difference from the model's own processor
_IMAGENET_CLASSES = 1000
_IMAGENETS = ("imagenet-1k", "imagenet-21k-goog", "imagenet-22k", "imagenet-22k-ms", "imagenet-12k")  # timm's names


def read_preprocessing(source: WeightSource) -> Preprocessing:
    """It is checked against the model's own processor, on a wide and a tall image."""
    with reading(source, "image processor") as transformers:
        processor = transformers.AutoImageProcessor.from_pretrained(source.location, trust_remote_code=False)
        noise = Image.fromarray(np.random.default_rng(0).integers(256, size=(24, 24, 3), dtype=np.uint8))
        images = [noise.resize(size, Image.Resampling.BICUBIC) for size in ((512, 384), (384, 512))]
        expected = [processor(image, return_tensors="pt")["pixel_values"][0] for image in images]
    view = _preprocessing_of(processor, expected[0].shape[-1])
    crop = evaluation_crop(view.image_size, view.crop_fraction, view.interpolation, view.crop_mode)
    mean, std = (torch.tensor(levels)[:, None, None] for levels in (view.mean, view.std))
    for image, theirs in zip(images, expected, strict=True):
        ours = crop(image)
        if ours.shape != theirs.shape or (ours - 255 * (theirs * std + mean)).abs().mean() > _MOST_GREY_LEVELS:
            raise UserError(
                f"The image processor of {source} does more than resize, crop a square and normalise; "
                "wrap the model in a module of your own, and give that to robust_attention.evaluate."
            )
    return view


def _preprocessing_of(processor: Any, side: int) -> Preprocessing:
    shorter, height = processor.size.get("shortest_edge"), processor.size.get("height")
    resized, mode = shorter or height or side, "center" if shorter else "squash"
    if shorter and getattr(processor, "crop_pct", None):  # ConvNeXt's and ResNet's
        resized, mode = (int(side / processor.crop_pct), "center") if side < 384 else (side, "squash")
    interpolation = Image.Resampling(int(processor.resample)).name.lower()
    levels = (processor.image_mean, processor.image_std) if processor.do_normalize else (0.0, 1.0)
    mean, std = (tuple(np.broadcast_to(level, 3).tolist()) for level in levels)
    return Preprocessing(side, side / resized, interpolation, f"hf_{mode}", mean, std)


def image_classes(labels: list[str]) -> list[str]:
    """WordNet ids if the labels are those of ImageNet-1K or a larger ImageNet in words, and else the labels.

    An output in front of ImageNet's 1,000 or behind them, such as MobileNet's "background", keeps its label.
    """
    for subset in _IMAGENETS if len(labels) >= _IMAGENET_CLASSES else ():
        info = ImageNetInfo(subset)
        count = info.num_classes()
        for start in (0, len(labels) - count) if len(labels) >= count else ():
            pairs = zip(labels[start:], info.label_descriptions(), strict=False)
            if sum(_first_name(ours) == _first_name(theirs) for ours, theirs in pairs) > 0.9 * count:
                ids = info.label_names()
                others = [*labels[:start], *labels[start + count :]]
                if len(set(others)) < len(others):  # Unused outputs often share one label.
                    others = [f"{name} {place}" for place, name in enumerate(others)]
                return [*others[:start], *ids, *others[start:]]
    return labels


def _first_name(label: str) -> str:
    return label.split(",")[0].replace("_", " ").strip().lower()
