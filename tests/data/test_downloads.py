"""Data as it downloads, and the one rule that identifies its classes."""

import tarfile
from pathlib import Path

import pytest
from timm.data import ImageNetInfo

from robust_attention.data.images.classes import imagenet_classes
from robust_attention.data.images.splits import ImageData
from robust_attention.errors import UserError
from tests import layouts
from tests.commands import TINY, cut_short, mistake, run, suites
from tests.layouts import encoded, labelled_files, picture, split_folders, write_tar

CLASSES = "n01440764", "n01443537", "n01484850"
ENGLISH = {number: name.replace(" ", "_") for number, name in enumerate(ImageNetInfo().label_descriptions())}


@pytest.fixture
def original():
    return split_folders(Path("original").absolute(), CLASSES, count=3)


def contents(root):
    splits = ImageData(root=str(root)).for_training()
    return [
        sorted((images.class_ids[label], images.read(n)) for n, label in enumerate(images.labels)) for images in splits
    ]


def ilsvrc(root, original):
    return layouts.ilsvrc(root, labelled_files(original / "train"), labelled_files(original / "val"))


def unpack(file, folder):
    with tarfile.open(file) as archive:
        archive.extractall(folder, filter="data")
    file.unlink()


def test_ilsvrcs_files_are_read_at_every_stage_of_unpacking(original):
    root, expected = ilsvrc(Path("ilsvrc"), original), contents(original)
    assert contents(root) == expected
    run("prepare", root, "packed")
    assert contents("packed") == expected
    for name, folder in (("img_val.tar", "val"), ("img_train.tar", "train"), ("devkit_t12.tar.gz", ".")):
        unpack(root / f"ILSVRC2012_{name}", root / folder)
        assert contents(root) == expected
    unpack(root / f"train/{CLASSES[0]}.tar", root / "train" / CLASSES[0])
    with pytest.raises(UserError, match="half unpacked"):
        contents(root)


def test_class_folders_beside_their_tar_files_must_be_whole(original):
    root = ilsvrc(Path("ilsvrc"), original)
    unpack(root / "ILSVRC2012_img_train.tar", root / "train")
    for name in CLASSES:
        with tarfile.open(root / f"train/{name}.tar") as archive:
            archive.extractall(root / "train" / name, filter="data")
    assert contents(root) == contents(original)
    next((root / "train" / CLASSES[-1]).iterdir()).unlink()
    with pytest.raises(UserError, match=f"half unpacked; unpack {CLASSES[-1]}.tar again"):
        contents(root)


@pytest.mark.parametrize(
    ("name", "harm", "message"),
    [
        ("devkit_t12.tar.gz", Path.unlink, "has no labels"),
        ("devkit_t12.tar.gz", cut_short, "damaged or incomplete"),
        ("img_train.tar", cut_short, "cut short"),
    ],
)
def test_nothing_is_copied_before_a_refusal(original, name, harm, message):
    harm(ilsvrc(Path("ilsvrc"), original) / f"ILSVRC2012_{name}")
    assert message in mistake("prepare", "ilsvrc", "packed")
    assert not Path("packed").exists()


def test_tiny_imagenet_is_read_as_it_unpacks(original, capsys):
    files = labelled_files(original / "train"), labelled_files(original / "val")
    root = layouts.tiny_imagenet(Path("download/tiny-imagenet-200"), *files)
    assert contents(root) == contents(root.parent) == contents(original)
    assert not capsys.readouterr().err


def test_shards_may_mix_image_formats():
    kinds = {"jpg": "JPEG", "png": "PNG", "JPEG": "JPEG", "webp": "WEBP"}
    members, expected = {}, []
    for number, (suffix, kind) in enumerate(kinds.items()):
        members |= {
            f"{number}.{suffix}": (image := encoded(picture(number), kind)),
            f"{number}.cls": b"%d" % (number % 2),
        }
        expected.append((str(number % 2), image))
    for split in ("train", "val"):
        write_tar(f"shards/{split}-0.tar", members)
    assert contents("shards") == [sorted(expected)] * 2


def thousand_folders(root, folder_name, file_name=lambda number: "image"):
    """Each image's width tells its class's place in ImageNet's order."""
    for number in range(1000):
        (folder := root / folder_name(number)).mkdir(parents=True)
        (folder / f"{file_name(number)}.png").write_bytes(b"P5 %d 1 255 " % (number + 1) + bytes(number + 1))
    return root


@pytest.mark.parametrize(
    ("names", "guessed"),
    [
        ([str], True),
        ([lambda number: f"{number:05}"], True),
        ([lambda number: str(999 - number), lambda number: f"{imagenet_classes()[number]}_1"], False),
        ([(ENGLISH | {517: "crane2"}).get], False),
        ([(ENGLISH | {134: "crane_bird"}).get], False),
    ],
    ids=["numbers", "padded numbers", "ids in the file names", "English on the Hub", "English"],
)
def test_classes_are_identified_and_a_guess_is_marked(names, guessed):
    images = ImageData(root=str(thousand_folders(Path("val"), *names))).validation()
    for index in range(0, 1000, 37):
        assert images.class_ids[images.labels[index]] == imagenet_classes()[images.decode(index).width - 1]
    assert bool(images.naming.guess) == guessed


def test_a_chance_score_on_guessed_labels_is_recorded_with_a_warning():
    thousand_folders(Path("data/train"), str)
    for number in range(1000):
        Path("data/val", str(number)).mkdir(parents=True)
        Path(f"data/val/{number}/image.pgm").write_bytes(b"P5 1 1 255 " + bytes([number % 256]))
    run(
        "train",
        *TINY,
        "task=imagenet",
        "model=vit_digits",
        "model.image_size=8",
        "model.patch_size=8",
        "batch_size=6",
        "trainer.max_steps=1",
        "data.root=data",
        run_dir="run",
    )
    assert "sorted WordNet order" in suites("run")["clean"]["class_guess"]
    assert "no better than chance" in " ".join(suites("run")["clean"]["warnings"])
