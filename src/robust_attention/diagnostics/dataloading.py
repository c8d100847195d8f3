"""The input pipelines, from files to normalised and mixed batches on the device."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from timm.data import FastCollateMixup, create_loader
from torch import Tensor
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder

from robust_attention.data.images import STREAMING_PIPELINES
from robust_attention.data.images.augmentation import Augmentation
from robust_attention.data.images.batch_operations import erase
from robust_attention.data.images.pipelines import Pipeline
from robust_attention.data.images.splits import ImageData
from robust_attention.data.loading import make_loader
from robust_attention.diagnostics import synthetic
from robust_attention.diagnostics.setting import Setting
from robust_attention.diagnostics.steps import CLASSES
from robust_attention.diagnostics.timing import Benchmark, Implementation, agreed, compare, looped
from robust_attention.models import Preprocessing
from robust_attention.seeding import seed_all

Batches = Callable[[], Iterator[Sequence[Tensor]]]

_RECIPE = Augmentation()
_MEAN, _STD = Preprocessing.mean, Preprocessing.std


def published_batches(setting: Setting) -> Iterator[Sequence[Tensor]]:
    """Float32 from Pillow in the workers, as DeiT's script has it."""
    shape, batch = setting.size.images
    images = ImageFolder(synthetic.photographs(setting) / "train", _RECIPE.transform(shape.image_size, _MEAN, _STD))
    for tensors in DataLoader(images, batch, True, num_workers=setting.trainer.workers, pin_memory=setting.on_gpu):
        pixels, labels = (x.to(setting.device, non_blocking=True) for x in tensors)
        yield _RECIPE.mix(pixels, labels, CLASSES)


def timm_batches(setting: Setting) -> Iterator[Sequence[Tensor]]:
    """timm's fastest: uint8 and mixup in the workers, and a prefetcher that normalises and erases."""
    shape, batch = setting.size.images
    workers, mixup = setting.trainer.workers, FastCollateMixup(_RECIPE.mixup, _RECIPE.cutmix, num_classes=CLASSES)
    yield from create_loader(
        ImageFolder(synthetic.photographs(setting) / "train"),
        (3, shape.image_size, shape.image_size),
        batch,
        is_training=True,
        auto_augment=_RECIPE.rand_augment,
        interpolation="bicubic",
        re_prob=_RECIPE.erasing,
        re_mode="pixel",
        collate_fn=mixup,
        num_workers=workers,
        persistent_workers=False,
        pin_memory=setting.on_gpu,
        device=setting.device,
    )


def _pipeline(name: str, root: Path, setting: Setting) -> tuple[Pipeline, Any]:
    images, _ = ImageData(root=str(root)).for_training()
    return Pipeline(name, images, _RECIPE, setting.size.images[0].image_size, _MEAN), images


def _loader(pipeline: Pipeline, images: Any, setting: Setting) -> DataLoader[Any]:
    draws = list(zip(torch.randperm(len(images)).tolist(), range(len(images)), strict=True))
    batch, workers = setting.size.images[1], setting.trainer.workers
    return make_loader(pipeline, draws, batch, workers, setting.device, collate=pipeline.collate)


def own_batches(name: str, root: Path, setting: Setting) -> Iterator[Sequence[Tensor]]:
    (pipeline, images), device = _pipeline(name, root, setting), setting.device
    mean, std = (torch.tensor(values, device=device).view(3, 1, 1) for values in (_MEAN, _STD))
    for loaded in _loader(pipeline, images, setting):
        pixels, labels, erased = pipeline.finish(loaded, device)
        yield _RECIPE.mix(erase((pixels / 255 - mean) / std, erased), labels, CLASSES)


def _own(name: str, root: Path, setting: Setting) -> Implementation:
    (pipeline, images), expected = _pipeline(name, root, setting), []
    draws = [(index, index) for index in range(min(len(images), 16))]
    for index, seed in draws:
        seed_all(seed)
        expected.append(_RECIPE.transform_to_bytes(setting.size.images[0].image_size, _MEAN)(images.decode(index)))
    found = pipeline.finish(pipeline.collate(pipeline.__getitems__(draws)), setting.device).pixels.cpu()
    # The median image, since solarising turns a difference of one level into a large one.
    typical = int((found.float() - torch.stack(expected)).flatten(1).norm(dim=1).median(0).indices)
    error = agreed(name, [found[typical]], [expected[typical]], 0.15)
    return looped(partial(own_batches, name, root, setting), len, setting, error)


def own_choices(setting: Setting) -> dict[str, tuple[str, Path]]:
    """Each pipeline on each kind of data."""
    roots = {"JPEGs": synthetic.photographs(setting), "prepared": synthetic.prepared(setting)}
    return {f"{kind}, pipeline={name}": (name, root) for kind, root in roots.items() for name in STREAMING_PIPELINES}


def pipelines(setting: Setting) -> Iterator[Benchmark]:
    implementations = {
        "JPEGs, published style": partial(looped, partial(published_batches, setting), len, setting),
        "JPEGs, timm's fastest": partial(looped, partial(timm_batches, setting), len, setting),
        **{title: partial(_own, *choice, setting) for title, choice in own_choices(setting).items()},
    }
    title = f"The input pipeline alone, with {setting.trainer.workers} worker(s)"
    yield Benchmark("pipeline/whole", title, setting.size.images[1], compare(implementations, setting))

    # What a fast enough device would be left waiting for.
    shares = {
        title: partial(looped, partial(_loader, *_pipeline(*choice, setting), setting), id, setting)
        for title, choice in own_choices(setting).items()
    }
    yield Benchmark("pipeline/workers", "The workers' part of it", setting.size.images[1], compare(shares, setting))
