"""Photographs, masks and tables as people have them."""

import csv
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from robust_attention import UserError, load_model, load_results
from robust_attention.data.images.splits import ImageData
from robust_attention.data.segmentation.ade20k import SegmentationData
from robust_attention.data.text.labelled import TextData
from tests import layouts
from tests.commands import TINY, TINY_SEGMENTER, mistake, read, run, suites

FOLDERS = (*TINY, "task=imagenet", "model=vit_digits", "augment=light", "batch_size=4", "trainer.max_steps=1")


def sideways(file):
    """As a phone stores a portrait."""
    exif = Image.Exif()
    exif[274] = 6
    Path(file).parent.mkdir(parents=True, exist_ok=True)
    layouts.picture(0, (40, 20)).save(file, "JPEG", exif=exif)


@pytest.mark.parametrize(
    ("file", "size"),
    [
        ("n01440764/photo.jpg", (20, 40)),
        ("fish/ILSVRC2012_val_00000293.JPEG", (40, 20)),
        ("fish/n01440764_18.JPEG", (40, 20)),
    ],
)
def test_photographs_are_turned_and_imagenets_are_not(file, size):
    for split in ("train", "val"):
        for name in (file, file.replace("fish", "bird").replace("n01440764", "n01443537")):
            sideways(f"data/{split}/{name}")
    run("prepare", "data", "packed")
    assert [ImageData(root=root).validation().decode(0).size for root in ("data", "packed")] == [size] * 2


def test_a_protocol_names_rotation_only_if_an_image_was_turned():
    run("train", *FOLDERS, f"data.root={layouts.split_folders(Path('data'))}", "data.exif_rotation=true", run_dir="run")
    assert read("run/results.json")["settings"]["data"]["exif_rotation"] is True
    assert "exif_rotation" not in suites("run")["clean"]["protocol"]
    sideways("data/val/ant/photo.jpg")
    run("eval", checkpoint="run")
    assert suites("run")["clean"]["protocol"]["exif_rotation"]
    Path("table.yaml").write_text("rows: [{name: RPC, where: attention=rpc}]\ncolumns: [{name: Clean, suite: clean}]")
    assert mistake("report", "run", "--table", "table.yaml").endswith("scored last has exif_rotation=true.")


def test_a_stored_run_keeps_the_rotation_that_it_was_trained_with():
    layouts.split_folders(Path("data"))
    for split in ("train", "val"):
        sideways(f"data/{split}/ant/photo.jpg")
    run("train", *FOLDERS, "data.root=data", "data.exif_rotation=false")
    assert "not trained again" in run("train", *FOLDERS, "data.root=data")
    run("eval", checkpoint="runs")
    (folder,) = Path("runs").glob("*/*/seed0")
    assert "exif_rotation" not in suites(folder)["clean"]["protocol"]
    assert "scored as they are stored" in suites(folder)["clean"]["warnings"][0]
    run("eval", "data.exif_rotation=true", checkpoint="runs", run_dir="again")
    assert suites("again")["clean"]["protocol"]["exif_rotation"]

    run("train", *FOLDERS, "data.root=data", runs_root="turned")
    assert Path("turned", *folder.parts[1:]).is_dir()
    run("train", *FOLDERS, "data.root=data", seed=1)
    (folder / "identity.json").unlink()  # As an earlier release left it.
    assert load_results("runs").groupby("seed")["data.digest"].count().astype(bool).tolist() == [False, True]
    assert "training data is not" in mistake(
        "train", *FOLDERS, "data.root=data", "data.exif_rotation=false", runs_root="turned"
    )


def test_a_model_keeps_the_users_class_names_and_a_class_may_lack_validation_images():
    ids = {"ant": "n01440764", "bee": "n01443537", "cat": "n01484850"}
    for file in list(layouts.split_folders(Path("data")).glob("train/*/*")):
        file.rename(file.with_name(f"{ids[file.parent.name]}_{file.name}"))
    for file in Path("data/val/cat").iterdir():
        file.unlink()
    printed = run("train", *FOLDERS, "data.root=data", run_dir="run")
    assert "of which 1 have no validation image" in printed
    assert "top-5" not in printed
    model = load_model("run")
    assert (model.classes, model.class_ids) == (tuple(ids), tuple(ids.values()))
    for name, classes in {"own": ids, "ids": ids.values()}.items():
        run("eval", f"data.root={layouts.class_folders(Path(name), classes)}", checkpoint="run")
        assert suites("run")["clean"]["samples"] == 6


def own_masks(values=(0, 1, 2)):
    for split in ("training", "validation"):
        for number in range(6):
            mask = np.resize(np.uint8(values), (32, 1)).repeat(32 + number + len(split), 1)
            for part, image in {
                "images": Image.fromarray(mask).convert("RGB"),
                "annotations": Image.fromarray(mask),
            }.items():
                Path("own", part, split).mkdir(parents=True, exist_ok=True)
                image.save(f"own/{part}/{split}/street{number}.png")


@pytest.mark.parametrize(
    ("values", "options", "listed", "classes", "labels"),
    [
        ((0, 1, 2), {"classes": ["road", "tram", "bus"]}, None, "road tram bus", [0, 1, 2]),
        ((0, 1, 2), {"classes": ["void", "tram", "bus"], "ignore_label": 0}, None, "tram bus", [255, 0, 1]),
        ((0, 255, 0), {"classes": {0: "road", 255: "bus"}}, None, "road bus", [0, 1, 0]),
        ((0, 1, 255), {}, "\ufeff__ignore__\r\n_background_\r\ntram\r\n\r\n", "_background_ tram", [0, 1, 255]),
        ((7, 3, 3), {}, "7: road\n3: bus\n", "bus road", [1, 0, 0]),
    ],
)
def test_masks_have_their_own_classes(values, options, listed, classes, labels):
    own_masks(values)
    if listed:
        Path("own/class_names.txt").write_text(listed)
    scenes = SegmentationData(root="own", **options).validation()
    assert (scenes.classes, scenes.decode(0)[1][:3, 0].tolist()) == (tuple(classes.split()), labels)


def test_masks_of_unknown_classes_are_refused_with_the_key_that_names_them():
    own_masks((0, 1, 255))
    options = (*TINY_SEGMENTER, "data.root=own", "trainer.max_steps=1", "run_dir=run")
    assert "data.classes=[background,car,bus]" in mistake("train", *options)
    with pytest.raises(UserError, match=r"data\.ignore_label=255"):
        SegmentationData(root="own", classes=["road", "tram"]).train()
    run("train", *options, "data.classes=[road,tram]", "data.ignore_label=255")
    assert list(suites("run")["clean"]["class_iou"]) == ["road", "tram"]
    assert "the model road, tram" in mistake("eval", "data.classes=[tram,road]", checkpoint="run")


ROWS = [('He said "no", twice', "bad"), ('"Fine"', "good"), ("plain", "good"), ("a, b", "bad")]
GLUE = "sentence\tlabel\n" + "".join(f"{text}\t{label}\n" for text, label in ROWS)


def frame(**options):
    return pd.DataFrame(ROWS, columns=["sentence", "label"]).to_csv(index=False, **options)


def read_table(text, suffix="tsv", **options):
    Path(f"dev.{suffix}").write_text(text)
    return TextData(root=f"dev.{suffix}", **options).validation()


@pytest.mark.parametrize("suffix", ["tsv", "csv"])
@pytest.mark.parametrize(
    "text",
    [
        GLUE,
        frame(),
        frame(sep="\t"),
        frame(sep="\t").replace("a, b", '"a, b"'),
        frame(sep="\t", quoting=csv.QUOTE_ALL),
        "sep=;\n" + frame(sep=";"),
        "Reviews, as exported,\n\n" + frame(),
        frame(sep="|"),
        frame() + "Total,4\n",
        frame() + "later,#N/A\nsoon,\nnever,-\nwho,?\nwide,#SPILL!\n",
        frame() + "Total rows,4\nCount,3\n#N/A,#N/A\n",
        frame() + "3,Total\nTotal: 4\n",
        "Review, sentiment and notes\n" + frame().replace("plain,", "sentence,label\nplain,"),
    ],
    ids=[
        "glue",
        "csv",
        "pandas",
        "excel",
        "quoted",
        "sep",
        "title",
        "bars",
        "total",
        "unlabelled",
        "totals",
        "footer",
        "joined",
    ],
)
def test_a_table_reads_like_the_clean_file(text, suffix):
    found = read_table(text, suffix)
    assert list(zip((text for (text,) in found.texts), found.labels, strict=True)) == ROWS


@pytest.mark.parametrize("texts", [['"Whole quote"', "plain"], ['"It opens', 'it closes"'], ['"A, b"', 'say "c"']])
def test_glues_quotes_are_text(texts):
    found = read_table("sentence\tlabel\n" + "".join(f"{text}\t{row}\n" for row, text in enumerate(texts)))
    assert found.texts == [(text,) for text in texts]


@pytest.mark.parametrize(
    ("labels", "options", "classes", "left_out"),
    [
        ("positive Positive positive negative #N/A none", {}, "negative none positive", 1),
        ("café café cafe\u0301 Café. tea", {}, "café tea", 0),
        ("0 1 2 -1", {}, "0 1 2", 1),
        ("-1 0 1", {}, "-1 0 1", 0),
        ("-2 -1 0 1 2", {}, "-2 -1 0 1 2", 0),
        ("-1 0 1", {"labels": [0, 1]}, "0 1", 1),
        ("EU NA", {"labels": ["EU", "NA"]}, "EU NA", 0),
    ],
)
def test_stray_labels_are_no_classes(labels, options, classes, left_out):
    found = read_table("text\tlabel\n" + "".join(f"word\t{label}\n" for label in labels.split()), **options)
    assert (found.classes, len(found.left_out)) == (classes.split(), left_out)
    assert bool(found.remark) == bool(left_out)


def test_a_table_without_any_label_is_refused():
    with pytest.raises(UserError, match="has no labels"):
        read_table("text\tlabel\none\t-1\ntwo\t\n")


def test_a_stray_word_among_numbers_is_refused():
    with pytest.raises(UserError, match="are numbers, but for 1 or 0"):
        read_table("text\tlabel\n" + "a\t0\nb\t1\n" * 3 + "c\t1 or 0\n")


def test_a_rare_minus_one_beside_0_and_1_is_asked_about():
    with pytest.raises(UserError, match=r"data\.labels=\[0,1\] to leave them out"):
        read_table("text\tlabel\nc\t-1\n" + "a\t0\nb\t1\n" * 11)


def test_a_score_of_the_training_images_is_marked():
    run("train", *FOLDERS, f"data.root={layouts.split_folders(Path('data'))}", run_dir="run")
    assert not suites("run")["clean"]["warnings"]
    for option in ("data.val_split=train", f"data.root={shutil.copytree('data/train', 'copy')}"):
        run("eval", option, checkpoint="run")
        assert "trained on some or all" in suites("run")["clean"]["warnings"][0]
