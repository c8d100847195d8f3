import shutil
import tarfile
from pathlib import Path

import pytest

from robust_attention.cli import main
from robust_attention.data.images import prepared
from robust_attention.data.images.splits import ImageData
from robust_attention.errors import UserError
from tests.commands import CHECKOUT, TINY, cut_short, mistake, read, run
from tests.layouts import split_folders

SHORT = *TINY, "task=imagenet", "model=vit_digits", "batch_size=6", "trainer.max_steps=1"


@pytest.fixture(autouse=True)
def _original(_in_own_folder):
    split_folders(Path("data"))


def splits(root):
    return ImageData(root=root).for_training()


def contents(images):
    return images.classes, images.labels.tolist(), [images.read(index) for index in range(len(images))]


def test_packed_data_is_the_same_data_in_plain_tar_files():
    run("prepare", "data", "packed", shard_images=7)
    assert list(map(contents, splits("packed"))) == list(map(contents, splits("data")))
    with tarfile.open("packed/train-00002.tar") as archive:
        assert archive.getnames()[:2] == ["000000014.jpg", "000000014.cls"]
        assert archive.extractfile("000000014.cls").read() == b"2"


def test_shrinking_spares_the_validation_images_and_is_recorded():
    run("prepare", "data", "small", shorter_side=18)
    train, validation = splits("small")
    assert (train.decode(0).size, contents(validation)) == ((20, 18), contents(splits("data")[1]))
    run("train", *SHORT, "data.root=small", run_dir="run")
    assert read("run/results.json")["settings"]["data"]["shorter_side"] == 18
    assert "shrunk already" in mistake("prepare", "small", "smaller")


def test_it_goes_on_where_it_was_stopped(monkeypatch):
    content = prepared._content

    def interrupted(images, side, index):
        if index == 9:
            raise KeyboardInterrupt
        return content(images, side, index)

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(prepared, "_content", interrupted)
        run("prepare", "data", "packed", shard_images=7)
    with pytest.raises(UserError, match="only partly prepared"):
        splits("packed")
    assert "begun with shard_images=7" in mistake("prepare", "data", "packed")
    assert "of which 1 were there" in run("prepare", "data", "packed", shard_images=7)
    run("prepare", "data", "unbroken", shard_images=7)
    assert all(file.read_bytes() == Path("packed", file.name).read_bytes() for file in Path("unbroken").glob("*.tar"))


def test_bad_input_is_named_and_nothing_is_overwritten():
    assert "holds other files" in mistake("prepare", "data", "data")
    run("prepare", "data", "packed")
    shard = Path("packed/train-00000.tar")
    shard.write_bytes(shard.read_bytes()[:3000])
    with pytest.raises(UserError, match="cut short"):
        splits("packed")
    Path("data/train/bee/1.JPEG").write_text("no image")
    assert "bee/1.JPEG cannot be read" in mistake("prepare", "data", "other")
    assert "other images" in mistake("prepare", split_folders(Path("more"), count=5), "packed")


def test_all_broken_images_are_listed_and_only_their_shards_are_made_again(capsys):
    broken = [Path("data/train/ant/1.JPEG"), Path("data/train/ant/4.JPEG"), Path("data/val/cat/0.JPEG")]
    whole = [file.read_bytes() for file in broken]
    for file in broken:
        cut_short(file)
    with pytest.raises(SystemExit):
        main("prepare", ["data", "packed", "shard_images=7"])
    printed = capsys.readouterr()
    assert all(str(file) in printed.out for file in broken)
    assert "3 images are broken" in printed.err
    kept = Path("packed/train-00001.tar").stat()
    for file, content in zip(broken, whole, strict=True):
        file.write_bytes(content)
    Path("packed/.train-00000.tar.0123abcd.partial").touch()
    assert "3 shard(s), of which 2 were there" in run("prepare", "data", "packed", shard_images=7)
    assert Path("packed/train-00001.tar").stat().st_mtime_ns == kept.st_mtime_ns
    assert list(map(contents, splits("packed"))) == list(map(contents, splits("data")))
    assert not list(Path("packed").glob(".*.partial"))


def test_shards_whose_images_are_not_recorded_are_left_as_they_are():
    old = shutil.copytree(CHECKOUT / "tests/formats/1-files/prepared", Path("old"))
    before = list(map(contents, splits("old")))
    assert "cannot be updated; give a new folder" in mistake("prepare", "data", old)
    assert list(map(contents, splits("old"))) == before
