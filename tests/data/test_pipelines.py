"""Each pipeline's augmentation against timm's, operation by operation and as a whole."""

import random
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from timm.data import auto_augment
from timm.data.random_erasing import RandomErasing
from torchvision.transforms.functional import pil_to_tensor

from robust_attention.data.images import STREAMING_PIPELINES
from robust_attention.data.images.augmentation import Augmentation, AugmentSampler, Operation
from robust_attention.data.images.batch_operations import BatchedOps, erase
from robust_attention.data.images.folders import read_class_folders
from robust_attention.data.images.opencv_operations import apply_operations
from robust_attention.data.images.pipelines import Pipeline
from robust_attention.errors import UserError
from robust_attention.runs.exports import state_hash
from robust_attention.seeding import seed_all
from tests.commands import TINY, mistake, read, run, stored
from tests.layouts import class_folders, picture
from tests.processes import Blow, launch

MEAN, FILL = (0.485, 0.456, 0.406), (124, 116, 104)
# The levels, and the mean difference that is allowed, of 255. Pillow's bicubic kernel is not quite PyTorch's.
OPERATIONS = {
    "auto_contrast": ([None, None], 0.05),
    "equalize": ([None, None], 0),
    "invert": ([None], 0),
    "posterize": ([0, 1, 4, 8], 0),
    "solarize": ([0, 26, 256], 0),
    "solarize_add": ([0, 99], 0),
    **dict.fromkeys(("brightness", "color", "contrast", "sharpness"), ([0.1, 1.0, 1.81], 0.05)),
    "rotate": ([-27.0, 13.0], 0.75),
    **dict.fromkeys(("shear_x", "shear_y", "translate_x_rel", "translate_y_rel"), ([-0.27, 0.13], 0.75)),
}


def grainy(seed):
    grain = np.random.RandomState(seed).randint(0, 40, (48, 48, 3))
    return Image.fromarray((0.8 * np.asarray(picture(seed, (48, 48))) + grain).astype(np.uint8))


@pytest.mark.parametrize("name", OPERATIONS)
def test_each_image_takes_timms_operation_at_its_own_level(name, device):
    levels, allowed = OPERATIONS[name]
    arguments = [() if level is None else (level,) for level in levels]
    images = [grainy(seed) for seed in range(len(levels) + 1)]
    pixels = torch.stack([pil_to_tensor(image) for image in images]).to(device)
    batched_ops = BatchedOps.of([*([Operation(name, *own)] for own in arguments), []])
    found = batched_ops.run(pixels, torch.tensor(FILL, dtype=torch.uint8, device=device).view(3, 1, 1)).cpu()
    for image, own, result in zip(images, arguments, found, strict=False):
        expected = getattr(auto_augment, name)(image, *own, fillcolor=FILL, resample=Image.Resampling.BICUBIC)
        assert (result.float() - pil_to_tensor(expected)).abs().mean() <= allowed
    assert torch.equal(found[-1], pil_to_tensor(images[-1]))


@pytest.mark.parametrize("name", OPERATIONS)
def test_opencv_stays_within_one_grey_level_of_timms_operation(name):
    for seed, level in enumerate(OPERATIONS[name][0]):
        image, own = grainy(seed), () if level is None else (level,)
        expected = getattr(auto_augment, name)(image, *own, fillcolor=FILL, resample=Image.Resampling.BICUBIC)
        found = apply_operations(np.array(image), [Operation(name, *own)], FILL)
        assert np.abs(found.astype(float) - np.asarray(expected)).mean() <= (1 if name == "rotate" else 0.1)


@pytest.mark.parametrize("policy", ["rand-m9-mstd0.5-inc1", "rand-m5"])
def test_those_are_all_of_timms_operations(policy):
    assert {one.aug_fn.__name__ for one in auto_augment.rand_augment_transform(policy, {}).ops} == set(OPERATIONS)


def test_erasing_takes_timms_boxes_and_fills_them_with_unit_noise():
    sampler, noise = AugmentSampler(Augmentation(erasing=0.7), 32), []
    for seed in range(40):
        random.seed(seed)
        expected = RandomErasing(0.7, mode="pixel", device="cpu")(torch.zeros(3, 32, 32))
        random.seed(seed)
        (found,) = erase(torch.zeros(1, 3, 32, 32), torch.tensor([sampler.erased()]))
        assert torch.equal(found != 0, expected != 0)
        noise.append(found[found != 0])
    assert torch.cat(noise).std().item() == pytest.approx(1, abs=0.05)


def batch_of(device, name, images, augmentation, draws):
    pipeline = Pipeline(name, images, augmentation, 32, MEAN)
    return [x.cpu() for x in pipeline.finish(pipeline.collate(pipeline.__getitems__(draws)), device)]


@pytest.fixture
def odd_files():
    """Among plain JPEGs: grey, CMYK, a PNG by another name, and one large enough to be decoded at half its size."""
    root = class_folders(Path("images"), ["a", "b"], size=(70, 50))
    picture(1).convert("L").save(root / "a/grey.jpg")
    picture(2).convert("CMYK").save(root / "a/cmyk.jpg")
    picture(3).convert("RGBA").save(root / "b/png.jpg", "PNG")
    picture(4, (400, 300)).save(root / "b/large.jpg")
    return root


@pytest.mark.parametrize("name", ["fast", "hybrid", "gpu"])
@pytest.mark.parametrize("augmentation", [Augmentation(), Augmentation(rand_augment=None, color_jitter=0.4)])
def test_one_seed_gives_timms_image_in_every_pipeline(odd_files, name, augmentation, device):
    images, draws = read_class_folders(odd_files), [(seed // 12, seed) for seed in range(96)]
    found, expected = (batch_of(device, one, images, augmentation, draws) for one in (name, "timm"))
    differences = (found[0].float() - expected[0]).abs().mean((1, 2, 3))
    assert differences.median() < 1
    assert differences.max() < 12  # Other draws would give some 70.
    assert all(map(torch.equal, found[1:], expected[1:]))


def test_the_timm_pipeline_is_timms_transform_to_the_bit(odd_files, device):
    images, augmentation = read_class_folders(odd_files), Augmentation()
    pixels, _, boxes = batch_of(device, "timm", images, augmentation, [(seed % 8, seed) for seed in range(24)])
    kept = erase(torch.zeros(pixels.shape), boxes) == 0
    for seed, found in enumerate(pixels / 255 - torch.tensor(MEAN).view(3, 1, 1)):
        seed_all(seed)
        expected = augmentation.transform(32, MEAN, (1, 1, 1))(images.decode(seed % 8))
        assert torch.equal(found == expected, kept[seed])


@pytest.mark.parametrize("name", STREAMING_PIPELINES)
def test_a_file_that_is_cut_short_is_named(odd_files, name, device):
    file = odd_files / "b/large.jpg"
    file.write_bytes(file.read_bytes()[:2000])
    with pytest.raises(UserError, match=r"large\.jpg cannot be read"):
        batch_of(device, name, read_class_folders(odd_files), Augmentation(), [(index, 0) for index in range(8)])


def test_pillow_decodes_a_batch_that_torchvision_refuses(odd_files, monkeypatch, device):
    def refuse(*_):
        raise RuntimeError("refused")

    images, draws, said = read_class_folders(odd_files), [(index, index) for index in range(8)], []
    expected = batch_of(device, "gpu", images, Augmentation(rand_augment=None), draws)[0].float()
    monkeypatch.setattr("torchvision.io.decode_jpeg", refuse)
    monkeypatch.setattr("robust_attention.data.images.pipelines.log.warning", lambda *words: said.append(words[1]))
    assert (batch_of(device, "gpu", images, Augmentation(rand_augment=None), draws)[0] - expected).abs().mean() < 2
    assert said == ["refused"]


def test_an_images_repeats_are_read_and_decoded_once(odd_files, monkeypatch):
    images, decoded = read_class_folders(odd_files), []
    decode = type(images).decode_to_array
    monkeypatch.setattr(type(images), "decode_to_array", lambda *given: decoded.append(given[1]) or decode(*given))
    pipeline = Pipeline("fast", images, Augmentation(), 32, MEAN)
    assert len(pipeline.__getitems__([(seed % 4, seed) for seed in range(12)])) == 12
    assert decoded == [0, 1, 2, 3]


SHORT = *TINY, "trainer.max_steps=3", "augment=deit", "batch_size=12", "suites.clean.samples=4"


def test_a_run_records_its_pipeline_and_fast_shares_timms_folder():
    short = *TINY, "trainer.max_steps=1", "batch_size=12", "suites.clean.samples=4"
    run("train", "-m", *short, "data.pipeline=timm,hybrid")
    run("train", *short, runs_root="default")
    folders = {
        read(file)["training"]["pipeline"]: file.parents[1].name
        for root in ("runs", "default")
        for file in Path(root).rglob("results.json")
    }
    assert folders["fast"] == folders["timm"] != folders["hybrid"]
    assert "began with data.pipeline=timm" in mistake("train", *short, "data.pipeline=fast")
    assert "choose from fast, timm, hybrid, gpu" in mistake("train", "data.pipeline=dali")


@pytest.mark.slow
@pytest.mark.long
def test_a_run_resumes_on_the_pipeline_that_it_began_with():
    for name in ("timm", "fast"):
        run("train", *SHORT, f"data.pipeline={name}", run_dir=name)
    launch("train", *SHORT, "data.pipeline=timm", run_dir="run", blow=Blow("batch", 0, signal.SIGTERM))
    assert "began with data.pipeline=timm" in mistake("train", *SHORT, "data.pipeline=fast", run_dir="run")
    printed = run("train", *SHORT, run_dir="run")
    assert "resuming from step 1" in printed
    assert "the timm pipeline" in printed
    hashes = [state_hash(stored(folder)["state_dict"]) for folder in ("run", "timm", "fast")]
    assert hashes[0] == hashes[1] != hashes[2]


@pytest.mark.parametrize("overrides", [(), ("augment=light", "suite=corruptions")], ids=["pipeline", "suite"])
def test_an_opencv_that_does_not_load_is_named_before_training(monkeypatch, overrides):
    monkeypatch.setitem(sys.modules, "cv2", None)
    assert "opencv-python-headless" in mistake("train", *SHORT, *overrides, run_dir="run")
    assert not Path("run/checkpoints").exists()
