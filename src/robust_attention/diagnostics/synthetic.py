"""Data sets for the benchmarks: a few JPEGs, each linked under many names."""

import os
from functools import cache
from itertools import cycle
from pathlib import Path

import numpy as np
from PIL import Image

from robust_attention.data.images.prepared import pack
from robust_attention.data.images.splits import ImageData
from robust_attention.data.listing import list_images
from robust_attention.diagnostics.setting import Setting
from robust_attention.distributed.env import usable_cores

CLASSES = ("a", "b")

_MADE_UP = 32
_PHOTO_SIZE = (500, 375)  # ImageNet's commonest
_SCENE_SIZE = (683, 512)  # ADE20K's commonest
_CORRUPTED_SIZE = (224, 224)


def _made_up(seed: int) -> Image.Image:
    """Noise with a photograph's spectrum, which gives a file of ImageNet's usual size."""
    width, height = _PHOTO_SIZE
    frequency = np.hypot(np.fft.fftfreq(height)[:, None], np.fft.rfftfreq(width)) + 1 / width
    planes = np.fft.irfft2(np.fft.rfft2(np.random.default_rng(seed).normal(size=(3, height, width))) / frequency)
    return Image.fromarray((128 + 50 * planes / planes.std()).clip(0, 255).astype(np.uint8).transpose(1, 2, 0))


def _count(setting: Setting) -> int:
    """Enough for a timed loop to stay within one epoch."""
    return (2 * setting.timed_steps + 1) * setting.size.images[1]


def _link(files: list[Path], folder: Path, count: int) -> None:
    for name in CLASSES:
        (folder / name).mkdir(parents=True)
    for number, file in zip(range(count), cycle(files)):
        (folder / CLASSES[number % len(CLASSES)] / f"{number}.jpg").symlink_to(file.resolve())


@cache
def originals(setting: Setting) -> list[Path]:
    if setting.images is not None:
        names = list_images(setting.images)
        return [setting.images / os.fsdecode(name) for name in names[:: max(1, len(names) // _count(setting))]]
    files = [setting.scratch / f"{seed}.jpg" for seed in range(_MADE_UP)]
    for seed, file in enumerate(files):
        _made_up(seed).save(file, quality=92)
    return files


@cache
def photographs(setting: Setting) -> Path:
    """With `train/` and `val/`."""
    root = setting.scratch / "photographs"
    _link(originals(setting), root / "train", _count(setting))
    _link(originals(setting), root / "val", len(CLASSES))
    return root


def validation_set(setting: Setting, count: int) -> Path:
    """With `val/` alone."""
    root = setting.scratch / f"validation{count}"
    _link(originals(setting), root / "val", count)
    return root


def scenes(setting: Setting, count: int) -> list[Image.Image]:
    if setting.scenes is None:
        shrinking = 512 // setting.size.scenes[0].image_size
        return [
            _made_up(seed).resize((_SCENE_SIZE[0] // shrinking, _SCENE_SIZE[1] // shrinking)) for seed in range(count)
        ]
    names = list_images(setting.scenes)
    return [Image.open(setting.scenes / os.fsdecode(name)).convert("RGB") for name in names[:count]]


@cache
def prepared(setting: Setting) -> Path:
    root, (train, validation) = setting.scratch / "prepared", ImageData(root=str(photographs(setting))).for_training()
    side = setting.size.images[0].image_size * 8 // 7
    pack({"train": train, "val": validation}, root, shorter_side=side, workers=usable_cores())
    return root


@cache
def corruption_cell(setting: Setting) -> Path:
    """Class folders with files of ImageNet-C's size and quality."""
    files = []
    for number, original in enumerate(originals(setting)[:_MADE_UP]):
        files.append(setting.scratch / f"cropped{number}.jpg")
        Image.open(original).convert("RGB").resize(_CORRUPTED_SIZE).save(files[-1], quality=85)
    _link(files, setting.scratch / "cell", _count(setting))
    return setting.scratch / "cell"
