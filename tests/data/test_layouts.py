import gzip
import os
import pickle
import shutil
import tarfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from timm.data import ImageNetInfo

from robust_attention.data import hub, listing
from robust_attention.data.images import imagenet
from robust_attention.data.images.classes import imagenet_classes
from robust_attention.data.images.dataset import LabelledImages
from robust_attention.data.images.folders import read_class_folders
from robust_attention.data.images.sources import ImageFiles
from robust_attention.data.images.splits import ImageData
from robust_attention.errors import UserError
from tests import layouts
from tests.layouts import class_folders, labelled_files, picture, split_folders

WNIDS = imagenet_classes()[5:1000:333]


def content(images):
    return sorted((images.classes[images.labels[index]], images.read(index)) for index in range(len(images)))


@pytest.fixture
def files(tmp_path):
    root = split_folders(tmp_path / "files", WNIDS, count=3)
    return labelled_files(root / "train"), labelled_files(root / "val")


@pytest.mark.parametrize("layout", layouts.LAYOUTS)
def test_every_layout_gives_the_same_labelled_images(layout, files, tmp_path):
    root = str(layout(tmp_path / "the [data]", *files))
    expected = [sorted((name, file.read_bytes()) for file, name in split) for split in files]
    assert [content(split) for split in ImageData(root=root).for_training()] == expected
    assert content(ImageData(root=root).validation()) == expected[1]


@pytest.mark.parametrize("layout", [layouts.folders, layouts.kaggle, layouts.ilsvrc, layouts.webdataset])
def test_an_edit_that_keeps_a_files_size_and_time_is_noticed(layout, files, tmp_path):
    root = layout(tmp_path / "data", *files)
    before = ImageData(root=str(root)).validation()
    stamp, hashes, image = before.stamp(), before.hashes(), before.read(3)
    for file in root.rglob("*"):
        if file.is_file() and image in (stored := file.read_bytes()):
            status = file.stat()
            file.write_bytes(stored.replace(image, image[::-1]))
            os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    after = ImageData(root=str(root)).validation()
    assert after.stamp() != stamp
    assert np.flatnonzero(after.hashes() != hashes).tolist() == [3]


def test_a_folders_index_costs_a_worker_only_its_names_and_labels():
    names = np.array([b"n01440764/n01440764_%05d.JPEG" % number for number in range(50_000)])
    images, arrays = LabelledImages.of(ImageFiles(Path("train"), names), ["n01440764"] * len(names)), []
    assert len(pickle.dumps(images, protocol=5, buffer_callback=arrays.append)) < 2000
    assert sum(array.raw().nbytes for array in arrays) == names.nbytes + 2 * 8 * len(names)


def test_threads_read_more_shards_than_are_kept_open():
    for number in range(300):
        layouts.write_tar(f"shards/val-{number}.tar", {f"{number}.jpg": b"%d" % number, f"{number}.cls": b"0"})
    images, order = ImageData(root="shards").validation(), np.arange(300).repeat(4).tolist()
    with ThreadPoolExecutor(8) as pool:
        assert list(map(int, pool.map(images.read, order))) == order


def test_a_hub_name_goes_to_the_datasets_library(files, tmp_path):
    # The library resolves a name to a local folder first, so this takes the Hub's path without a network.
    layouts.parquet(tmp_path / "someone/imagenet", *files)
    train, validation = ImageData(root="hf:someone/imagenet").for_training()
    assert (len(train), len(validation), validation.classes) == (9, 6, WNIDS)


def converted_splits():
    """Of the sets named `pictures`, in the cache of `datasets`."""
    return sorted(file.stem.removeprefix("pictures-") for file in Path("cache").rglob("pictures-*.arrow"))


@pytest.fixture
def hub_set(files, tmp_path, monkeypatch):
    """`hf:pictures`, whose card lists its splits as on the Hub. `datasets` is offline, with an empty cache."""
    import datasets

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    root = layouts.parquet(tmp_path / "pictures", *files)
    splits = "[{name: train, num_examples: 9}, {name: validation, num_examples: 6}]"
    (root / "README.md").write_text(f"---\ndataset_info:\n  splits: {splits}\n---\n")
    return root


def test_a_hub_set_is_fetched_one_split_at_a_time_and_then_read_offline(hub_set):
    import datasets

    expected = content(ImageData(root="hf:pictures").validation())
    assert (len(expected), converted_splits()) == (6, ["validation"])
    hub_set.rename("away")
    assert content(ImageData(root="hf:pictures").validation()) == expected
    with pytest.raises(UserError, match="check the name and the network"):
        ImageData(root="hf:pictures").for_training()
    Path("away").rename(hub_set)
    assert list(map(len, ImageData(root="hf:pictures").for_training())) == [9, 6]
    assert converted_splits() == ["train", "validation"]
    assert datasets.load_dataset("pictures").num_rows == {"train": 9, "validation": 6}


def test_a_hub_set_that_was_fetched_whole_is_not_fetched_again(hub_set):
    import datasets

    before = hub.dataset_stamp(datasets.load_dataset("pictures", split="validation"))
    assert hub.dataset_stamp(hub.DatasetSplits("hf:pictures").open("validation")) == before
    hub_set.rename("away")
    assert list(map(len, ImageData(root="hf:pictures").for_training())) == [9, 6]
    assert converted_splits() == ["train", "validation"]


def test_a_hub_split_is_checked_against_its_card(hub_set):
    card = hub_set / "README.md"
    card.write_text(card.read_text().replace("6", "7"))
    with pytest.raises(UserError, match="cannot be read"):
        ImageData(root="hf:pictures").validation()


def test_imagenets_english_names_become_wordnet_ids(files, tmp_path):
    names = [f"{name}, {index}" for index, name in enumerate(ImageNetInfo().label_descriptions())]
    root = layouts.parquet(tmp_path / "data", *files, names=names, with_ids=False)
    assert ImageData(root=str(root)).validation().classes == imagenet_classes()[:3]


def test_other_label_names_are_kept(files, tmp_path):
    root = layouts.parquet(tmp_path / "data", *files, names=["z", "y", "x"], with_ids=False)
    images = ImageData(root=str(root)).validation()
    assert [images.classes[label] for label in images.labels] == list("zzyyxx")


def test_a_shards_folder_decides_its_split(files, tmp_path):
    root = layouts.parquet(tmp_path / "data", *files)
    for split, folder in (("train", "train"), ("validation", "val")):
        (root / folder).mkdir()
        next(root.glob(f"data/{split}*")).rename(root / folder / "train-00000-of-00001.parquet")
    assert [len(split) for split in ImageData(root=str(root)).for_training()] == [9, 6]


def test_missing_shards_draw_a_warning_and_a_cut_one_is_refused(files, tmp_path, monkeypatch):
    said = []
    monkeypatch.setattr(hub.log, "warning", lambda text, *values: said.append(text % values))
    shard = next(layouts.parquet(tmp_path / "parquet", *files).glob("data/validation*"))
    shard.rename(shard.with_name("validation-00000-of-00014.parquet"))
    shard = next(layouts.webdataset(tmp_path / "tars", *files).glob("*validation-0001.tar"))
    with tarfile.open(shard) as archive:
        end = archive.getmembers()[-2].offset
    shard.write_bytes(shard.read_bytes()[:end])
    assert len(ImageData(root="parquet").validation()) == 6
    assert "Only 1 of the 14 shards" in said[0]
    with pytest.raises(UserError, match="cut short"):
        ImageData(root="tars").validation()


def test_a_damaged_shard_is_reported(files, tmp_path):
    shard = next(layouts.parquet(tmp_path / "data", *files).glob("data/validation*"))
    shard.write_bytes(shard.read_bytes()[:500])
    with pytest.raises(UserError, match="damaged shard"):
        ImageData(root=str(tmp_path / "data")).validation()


def test_odd_images_decode_and_clutter_is_no_image(tmp_path):
    folder = tmp_path / "data/cat"
    (folder / "more").mkdir(parents=True)
    grey = Image.new("L", (8, 8), 100)
    grey.save(folder / "grey.JPEG", "JPEG")
    grey.convert("CMYK").save(folder / "cmyk.JPEG", "JPEG")
    grey.convert("RGBA").save(folder / "png.JPEG", "PNG")
    Image.fromarray(np.full((8, 8), 100 * 257, np.uint16)).save(folder / "more/deep.png")
    for clutter in ("cat/.DS_Store", "cat/._grey.JPEG", "README.md", "cat/README.txt", "__MACOSX/a.jpg"):
        (tmp_path / "data" / clutter).parent.mkdir(exist_ok=True)
        (tmp_path / "data" / clutter).write_text("clutter")
    images = read_class_folders(tmp_path / "data")
    assert (len(images), images.classes) == (4, ("cat",))
    for index in range(4):
        np.testing.assert_allclose(np.asarray(images.decode(index)), np.full((8, 8, 3), 100), atol=2)


def test_class_names_that_sort_differently_as_paths_keep_their_images(tmp_path):
    names = ["a", "a b", "a-b", "a0", "é"]
    images = read_class_folders(class_folders(tmp_path / "data", names, count=1))
    assert content(images) == sorted((name, file.read_bytes()) for file, name in labelled_files(tmp_path / "data"))


def test_files_are_listed_once_until_a_folder_changes(tmp_path, monkeypatch):
    root = class_folders(tmp_path / "data", ["a", "b"])
    for folder in (root, root / "a", root / "b"):
        os.utime(folder, (1e9, 1e9))
    scans, scan = [], listing._scan
    monkeypatch.setattr(listing, "_scan", lambda root: scans.append(root) or scan(root))
    assert [len(listing.list_images(root)) for _ in range(3)] == [4, 4, 4]
    assert len(scans) == 1
    picture(0).save(root / "b/new.png")
    assert len(listing.list_images(root)) == 5


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (shutil.rmtree, "There is no folder"),
        (lambda root: shutil.rmtree(root / "val"), "no folder 'val'"),
        (lambda root: [shutil.rmtree(folder) for folder in root.glob("train/*")], "holds no images"),
        (lambda root: (root / "val/bee").rename(root / "val/wasp"), "only validation has wasp"),
        (lambda root: picture(0).save(root / "val/loose.png"), r"loose\.png lies in no class folder"),
    ],
)
def test_a_wrong_layout_is_named(tmp_path, spoil, message):
    spoil(split_folders(tmp_path / "data"))
    with pytest.raises(UserError, match=message):
        ImageData(root=str(tmp_path / "data")).for_training()


@pytest.mark.parametrize(
    "text",
    [
        "ImageId,PredictionString\na,n01 1 2 3 4\nb,n02\n",
        '\ufeff"ImageId","PredictionString"\r\n"a","n01 1 2 3 4"\r\n\r\n"b","n02"',
        "Labels\n\nPredictionString;ImageId\nn01 ;a.JPEG\n;\nn02; b\n",
    ],
)
def test_kaggles_labels_read_however_they_were_saved(tmp_path, text):
    (tmp_path / "labels.csv.gz").write_bytes(gzip.compress(text.encode()))
    assert imagenet.read_kaggle_labels(tmp_path / "labels.csv.gz") == {"a": "n01", "b": "n02"}


@pytest.mark.parametrize(("rows", "message"), [("a,\n", "Line 2 .* lacks"), ("a,n1\na,n2\n", "Line 3 .* second class")])
def test_a_bad_row_of_kaggles_labels_is_named(tmp_path, rows, message):
    (tmp_path / "labels.csv").write_text("ImageId,PredictionString\n" + rows)
    with pytest.raises(UserError, match=message):
        imagenet.read_kaggle_labels(tmp_path / "labels.csv")


def test_kaggles_real_labels(sample_data):
    labels = imagenet.read_kaggle_labels(sample_data / "imagenet_meta/LOC_val_solution.csv.gz")
    assert (len(labels), tuple(sorted(set(labels.values())))) == (50_000, imagenet_classes())
    assert imagenet_classes().index(labels["ILSVRC2012_val_00000001"]) == 65
