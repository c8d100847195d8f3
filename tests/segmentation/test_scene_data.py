import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from robust_attention.data.segmentation.ade20k import SegmentationData
from robust_attention.errors import UserError
from tests.layouts import scene, scene_folders

IMAGE, MASK = Path("ade/images/validation/ADE_val_0.jpg"), Path("ade/annotations/validation/ADE_val_0.png")


@pytest.fixture(autouse=True)
def _folders():
    scene_folders(Path("ade"))


def first(root="ade", **options):
    return SegmentationData(root=root, **options).validation().decode(0)


def parquet(folder, **columns):
    import datasets

    features = datasets.Features({name: datasets.Image() for name in columns})
    rows = {
        name: [file and {"bytes": file.read_bytes(), "path": None} for file in files] for name, files in columns.items()
    }
    (folder / "validation").mkdir(parents=True)
    datasets.Dataset.from_dict(rows, features).to_parquet(folder / "validation/0000.parquet")


def test_images_are_rgb_and_labels_move_down_once():
    image, labels = first()
    assert image[20, 0].argmax() == 0
    assert image[20, -1].argmax() == 2
    assert (labels[0, 0], labels[20, 0], labels[20, -1]) == (255, 0, 149)
    classes = SegmentationData(root="ade").train().classes
    assert (classes[0], classes[7], classes[149]) == ("wall", "bed", "flag")


def test_the_parent_folder_and_parquet_files_hold_the_same_scenes():
    shutil.copytree("ade", "parent/ADEChallengeData2016")
    images, masks = sorted(IMAGE.parent.iterdir()), sorted(MASK.parent.iterdir())
    parquet(Path("hub/scene_parsing"), image=images, annotation=masks)
    parquet(Path("hub/instance_segmentation"), image=images, annotation=images)
    assert len({SegmentationData(root=root).validation().fingerprint() for root in ("ade", "parent", "hub")}) == 1
    assert all(map(np.array_equal, first("hub"), first()))


@pytest.mark.parametrize("mode", ["P", "I;16"])
def test_palette_and_16_bit_masks_give_their_labels(mode):
    _, expected = first()
    mask = Image.open(MASK).convert(mode)
    if mode == "P":
        mask.putpalette(np.random.RandomState(0).randint(0, 256, 768).tolist())
    mask.save(MASK)
    assert np.array_equal(first()[1], expected)


def test_a_greyscale_photo_has_three_equal_channels():
    Image.open(IMAGE).convert("L").save(IMAGE)
    assert np.array_equal(first()[0], np.array(Image.open(IMAGE).convert("RGB")))


def test_a_photo_is_turned_as_its_tag_says():
    upright, exif = first()[0], Image.Exif()
    exif[0x0112] = 6
    Image.open(IMAGE).transpose(Image.Transpose.ROTATE_90).save(IMAGE, exif=exif, quality=100, subsampling=0)
    assert np.abs(first()[0] - upright.astype(int)).max() < 8


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (MASK.unlink, r"0\.jpg has no mask; add .*annotations/validation/ADE_val_0\.png"),
        (lambda: scene(0, (30, 40))[1].save(MASK), r"0\.png is 30×40 px and its image 48×40"),
        (lambda: Image.new("L", (48, 40), 255).save(MASK), r"0\.png has the label 255"),
        (lambda: Image.new("I;16", (48, 40), 257).save(MASK), r"0\.png has the label 257"),
        (lambda: Image.open(MASK).convert("RGB").save(MASK), r"0\.png is a colour mask"),
        (lambda: Image.open(MASK).copy().save(MASK, "JPEG"), r"0\.png is a JPEG"),
        (lambda: MASK.write_bytes(MASK.read_bytes()[:60]), r"0\.png cannot be read"),
        (lambda: IMAGE.write_bytes(IMAGE.read_bytes()[:-60]), r"0\.jpg cannot be read"),
        (lambda: Image.new("RGB", (1500, 1)).save(IMAGE), r"0\.jpg is 1500×1 px"),
        (lambda: IMAGE.write_bytes(b""), r"0\.jpg cannot be read"),
        (lambda: shutil.copy(MASK, IMAGE.with_suffix(".png")), r"both ADE_val_0\.jpg and ADE_val_0\.png"),
        (lambda: shutil.copy(MASK, IMAGE.with_name("0_seg.png")), r"0_seg\.png belongs to the full ADE20K"),
    ],
)
def test_a_bad_file_is_named_before_anything_is_scored(spoil, message):
    first()  # That it passed once does not hide the change.
    spoil()
    with pytest.raises(UserError, match=message):
        SegmentationData(root="ade").validation()


def test_a_photo_that_is_cut_short_during_a_run_is_named():
    scenes = SegmentationData(root="ade").validation()
    IMAGE.write_bytes(IMAGE.read_bytes()[:-60])
    with pytest.raises(UserError, match=r"0\.jpg is cut short"):
        scenes.decode(0)


def test_the_full_release_and_splits_without_masks_are_named():
    Path("full/ADE20K_2021_17_01/images/ADE").mkdir(parents=True)
    parquet(Path("rows"), image=[IMAGE], segmentations=[MASK])
    for root in ("full", "full/ADE20K_2021_17_01", "rows"):
        with pytest.raises(UserError, match="the full ADE20K release"):
            first(root)
    parquet(Path("test"), image=[IMAGE], annotation=[None])
    with pytest.raises(UserError, match="choose a split that has masks"):
        first("test")


@pytest.mark.slow
def test_without_mmsegmentation_the_task_names_the_extra():
    code = (
        "import sys; sys.modules.update(mmseg=None, mmcv=None, mmengine=None)\n"
        "from robust_attention.cli import main\n"
        "main('train', ['trainer.max_steps=1', 'trainer.accelerator=cpu'])\n"
        "main('train', ['task=ade20k'])"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "top-1" in done.stdout
    assert "pip install 'robust-attention[ade20k]'" in done.stderr
    assert "Traceback" not in done.stderr
