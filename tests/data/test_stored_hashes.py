"""What runs, records and prepared data store about their images. A value that changes here orphans those files."""

import struct
import zlib
from pathlib import Path

import numpy as np
import pytest

from robust_attention.data.images.splits import ImageData
from robust_attention.hashing import digest
from robust_attention.robustness.contamination import Contamination
from tests import layouts
from tests.cifar_layouts import cifar
from tests.commands import read, run

CLASSES = "n01440764", "n01443537", "n01484850"


def png(colour_type, pixel, *more_chunks):
    header = b"IHDR" + struct.pack(">IIBBBBB", 1, 1, 8, colour_type, 0, 0, 0)
    chunks = header, *more_chunks, b"IDAT" + zlib.compress(b"\0" + pixel, 0), b"IEND"
    framed = (struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


TRANSPARENT = png(6, b"abc\x80")
SIDEWAYS = png(2, b"abc", b"eXIfMM\0*" + struct.pack(">IHHHIHHI", 8, 1, 274, 3, 1, 6, 0, 0))


@pytest.fixture
def files(tmp_path):
    """Written byte by byte, so that no library's version changes them. Readers go by content, not by suffix."""
    for split, count in (("train", 21), ("val", 9)):
        plain = [b"P6 2 2 255 " + bytes([number, count] * 6) for number in range(count - 2)]
        for number, content in enumerate([TRANSPARENT, SIDEWAYS, *plain]):
            file = tmp_path / "files" / split / CLASSES[number % 3] / f"{number}.JPEG"
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(content)
    return [layouts.labelled_files(tmp_path / "files" / split) for split in ("train", "val")]


def stored_hashes(*splits):
    """One digest each for the fingerprints, the samples' hashes and their checksums."""
    checksums = [
        [images.checksum(index, images.read(index), images.decode(index)) for index in range(len(images))]
        for images in splits
    ]
    fingerprints, hashes = [images.fingerprint() for images in splits], [images.hashes().tolist() for images in splits]
    return " ".join(digest(values, 10) for values in (fingerprints, hashes, checksums))


PINNED = {
    "folders": "376284555d d41ff15372 0898a50073",
    "kaggle": "89655fac25 3c9a56cac0 faf1492983",
    "ilsvrc": "89655fac25 f8ef84a713 10b7964cf5",
    "tiny_imagenet": "89655fac25 3c9a56cac0 faf1492983",
    "parquet": "376284555d d41ff15372 0898a50073",
    "webdataset": "db806ed4ce d27db0c8e6 d9acf07846",
}


@pytest.mark.parametrize("layout", PINNED)
def test_a_layout_keeps_its_hashes_also_when_it_is_prepared(layout, files):
    root = getattr(layouts, layout)(Path("data"), *files)
    run("prepare", root, "packed", shard_images=8)
    found = [stored_hashes(*ImageData(root=root).for_training()) for root in ("data", "packed")]
    assert found == [PINNED[layout]] * 2


@pytest.mark.parametrize(("layout", "pinned"), [("folders", "a3a4b997a5d03881"), ("ilsvrc", "b05837932e675de8")])
def test_prepare_still_recognises_the_shards_that_it_made(layout, pinned, files):
    run("prepare", layouts.settled(getattr(layouts, layout)(Path("data"), *files)), "packed", shard_images=8)
    assert digest(read("packed/prepared.json")["splits"]) == pinned


def test_cifars_batches_keep_their_hashes():
    pixels, labels = np.random.RandomState(0).randint(0, 256, (30, 32, 32, 3), np.uint8), np.arange(30) % 10
    cifar("data", (pixels[:20], labels[:20]), (pixels[20:], labels[20:]))
    assert stored_hashes(*ImageData(source="cifar10", root="data").for_training()) == "2e91ea0314 56d1075a5a 4fdd40d9cb"


def test_the_digits_keep_their_hashes():
    assert stored_hashes(*ImageData(source="digits").for_training()) == "f2c85ed90b e909d2dba5 28c30dbe1e"


def test_contaminated_images_keep_their_hashes(files):
    train, _ = ImageData(root="files", fraction=0.8).for_training()
    dirty = Contamination(contamination=0.5, label_noise=0.2).apply(train)
    assert stored_hashes(dirty) == "797cb5faa4 939b9b6463 8c9604348b"
