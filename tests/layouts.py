"""Builds data sets in the layouts that users have."""

import io
import os
import tarfile
from pathlib import Path

import numpy as np
from PIL import Image


def picture(seed, size=(40, 36)):
    coarse = np.random.RandomState(seed).randint(0, 256, (4, 4, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize(size, Image.Resampling.BILINEAR)


def class_folders(root, classes, count=2, seed=0, size=(40, 36)):
    for number, name in enumerate(classes):
        (root / name).mkdir(parents=True, exist_ok=True)
        for index in range(count):
            picture([seed, number, index], size).save(root / name / f"{index}.JPEG", "JPEG")
    return root


def split_folders(root, classes=("ant", "bee", "cat"), count=6):
    class_folders(root / "train", classes, count)
    class_folders(root / "val", classes, 2, seed=1)
    return root


def settled(root):
    """As data that has lain there for a while, whose listing is worth keeping."""
    for path in [Path(root), *Path(root).rglob("*")]:
        os.utime(path, (1e9, 1e9))
    return root


def write_tar(file, members):
    Path(file).parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(file, "w:gz" if str(file).endswith(".gz") else "w") as archive:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return Path(file)


def encoded(image, kind="PNG", **options):
    image.save(stream := io.BytesIO(), kind, **options)
    return stream.getvalue()


def labelled_files(folder):
    return [(file, file.parent.name) for file in sorted(Path(folder).glob("*/*"))]


def link_folders(root, files, rename=str):
    for file, name in files:
        (root / rename(name)).mkdir(parents=True, exist_ok=True)
        (root / rename(name) / file.name).symlink_to(file)
    return root


def _validation_name(index):
    return f"ILSVRC2012_val_{index + 1:08d}"


def folders(root, train, val):
    link_folders(root / "train", train)
    link_folders(root / "val", val)
    return root


def kaggle(root, train, val):
    inner = root / "ILSVRC/Data/CLS-LOC"
    link_folders(inner / "train", train)
    (inner / "val").mkdir()
    rows = []
    for index, (file, name) in enumerate(reversed(val)):
        (inner / "val" / f"{_validation_name(index)}.JPEG").symlink_to(file)
        rows.append(f"{_validation_name(index)},{name} 1 2 3 4 {name} 5 6 7 8 \n")
    (root / "LOC_val_solution.csv").write_text("ImageId,PredictionString\n" + "".join(reversed(rows)))
    return root


def ilsvrc(root, train, val):
    """The three files of image-net.org. The devkit numbers the classes in an order of its own."""
    from scipy.io import savemat

    classes, by_class = sorted({name for _, name in train}), {}
    for name in classes:
        images = {f"{name}_{file.name}": file.read_bytes() for file, label in reversed(train) if label == name}
        by_class[f"{name}.tar"] = write_tar("class.tar", images).read_bytes()
    write_tar(root / "ILSVRC2012_img_train.tar", by_class)
    flat = {f"{_validation_name(index)}.JPEG": file.read_bytes() for index, (file, _) in enumerate(reversed(val))}
    write_tar(root / "ILSVRC2012_img_val.tar", flat)
    order = [classes[-1], *classes[:-1]]
    synsets = np.array(list(enumerate(order, 1)), [("ILSVRC2012_ID", "O"), ("WNID", "O")])
    savemat(meta := io.BytesIO(), {"synsets": synsets})
    truth = "".join(f"{order.index(name) + 1}\n" for _, name in reversed(val))
    files = {"meta.mat": meta.getvalue(), "ILSVRC2012_validation_ground_truth.txt": truth.encode()}
    write_tar(root / "ILSVRC2012_devkit_t12.tar.gz", {f"ILSVRC2012_devkit_t12/data/{n}": c for n, c in files.items()})
    return root


def tiny_imagenet(root, train, val):
    link_folders(root / "train", train, lambda name: f"{name}/images")
    for _, name in train:
        (root / "train" / name / f"{name}_boxes.txt").touch()
    (root / "val/images").mkdir(parents=True)
    lines = []
    for index, (file, name) in enumerate(reversed(val)):
        (root / f"val/images/val_{index}.JPEG").symlink_to(file)
        lines.append(f"val_{index}.JPEG\t{name}\t0\t0\t63\t63\n")
    (root / "val/val_annotations.txt").write_text("".join(lines))
    return root


def parquet(root, train, val, names=None, with_ids=True):
    """As on the Hub: English label names, and the WordNet id at the end of a file's name."""
    import datasets

    classes = sorted({name for _, name in train})
    names = names or [f"class {len(classes) - index}" for index in range(len(classes))]
    features = datasets.Features(image=datasets.Image(), label=datasets.ClassLabel(names=names))
    (root / "data").mkdir(parents=True)
    for split, files in (("train", train), ("validation", val)):
        images = [
            {"bytes": file.read_bytes(), "path": f"{index}_{name}.JPEG" if with_ids else None}
            for index, (file, name) in enumerate(files)
        ]
        rows = {"image": images, "label": [classes.index(name) for _, name in files]}
        datasets.Dataset.from_dict(rows, features).to_parquet(root / f"data/{split}-00000-of-00001.parquet")
    return root


def webdataset(root, train, val):
    """As timm's: only the training keys hold a WordNet id."""
    classes = sorted({name for _, name in train})
    root.mkdir(parents=True)
    for split, files in (("train", train), ("validation", val)):
        for shard in (0, 1):
            with tarfile.open(root / f"imagenet1k-{split}-{shard:04d}.tar", "w") as archive:
                for index, (file, name) in list(enumerate(files))[shard::2]:
                    key = f"{name}_{index}" if split == "train" else _validation_name(index)
                    for suffix, content in (("jpg", file.read_bytes()), ("cls", b"%d" % classes.index(name))):
                        member = tarfile.TarInfo(f"{key}.{suffix}")
                        member.size = len(content)
                        archive.addfile(member, io.BytesIO(content))
    return root


def corpus(root, lines=60):
    """Sentences over 40 words of falling frequency, in which a word often follows from the one before."""
    root.mkdir(parents=True, exist_ok=True)
    for seed, split in enumerate(("train", "valid", "test")):
        random = np.random.RandomState(seed)
        starts = ([random.zipf(1.5) % 38 for _ in range(random.randint(0, 6))] for _ in range(lines))
        text = "".join(" " + "".join(f"w{n} w{n + 1} the , " for n in line) + "\n" for line in starts)
        (root / f"wiki.{split}.tokens").write_text(text)
    return root


LAYOUTS = [folders, kaggle, parquet, webdataset]


def scene(seed, size=(48, 40)):
    """An image and its raw mask: red is label 1, blue is 150, and a strip at the top is unlabelled."""
    width, height = size
    mask = np.ones((height, width), np.uint8)
    mask[:, np.random.RandomState(seed).randint(width // 4, 3 * width // 4 + 1) :] = 150
    image = np.where(mask[..., None] == 1, [200, 40, 40], [40, 40, 200]).astype(np.uint8)
    mask[: height // 10] = 0
    return Image.fromarray(image), Image.fromarray(mask)


def scene_folders(root, counts=(6, 5)):
    for offset, (split, count) in enumerate(zip(("training", "validation"), counts, strict=True)):
        for index in range(count):
            pair = scene([offset, index], (48 + 5 * index, 40))
            for kind, suffix, content in zip(("images", "annotations"), ("jpg", "png"), pair, strict=True):
                (root / kind / split).mkdir(parents=True, exist_ok=True)
                content.save(root / kind / split / f"ADE_{('train', 'val')[offset]}_{index}.{suffix}")
    return root
