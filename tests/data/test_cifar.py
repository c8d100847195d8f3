import os
import pickle
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from benchmarks.robust_resnets import PublishedResNet
from robust_attention import evaluate
from robust_attention.data.images.augmentation import Augmentation
from robust_attention.data.images.folders import read_class_folders
from robust_attention.data.images.pipelines import Pipeline
from robust_attention.data.images.splits import ImageData
from robust_attention.errors import UserError
from tests.cifar_layouts import CLASSES, cifar, made_up, python2_pickle
from tests.commands import cut_short
from tests.layouts import class_folders, encoded


def splits(root="data", source="cifar10", **options):
    return ImageData(source=source, root=str(root), **options).for_training()


def assert_holds(images, pixels, labels):
    assert np.array_equal([np.asarray(images.decode(index)) for index in range(len(images))], pixels)
    assert np.array_equal(images.labels, labels)


@pytest.mark.filterwarnings("ignore:.*numpy.core|.*align")
def test_the_made_up_files_are_what_numpy_unpickles():
    rows = np.arange(6, dtype=np.uint8).reshape(2, 3)
    assert np.array_equal(pickle.loads(python2_pickle({"data": rows}), encoding="bytes")[b"data"], rows)


@pytest.mark.parametrize("dumps", [python2_pickle, *(partial(pickle.dumps, protocol=one) for one in (2, 4, 5))])
@pytest.mark.parametrize("root", ["data", "data/cifar-10-batches-py"])
def test_the_python_batches_are_read(dumps, root):
    cifar("data", dumps=dumps)
    train, test = splits(root)
    assert train.classes == CLASSES
    assert_holds(train, *made_up(50))
    assert_holds(test, *made_up(20, seed=1))


def test_both_sets_may_share_a_folder():
    cifar(cifar("data"), classes=100)
    assert len(splits()[0].classes) == 10
    assert_holds(splits(source="cifar100")[1], *made_up(200, 100, seed=1))


def test_the_hubs_files_give_the_same_images():
    import datasets

    features = datasets.Features({"img": datasets.Image(), "label": datasets.ClassLabel(names=list(CLASSES))})
    for split, (pixels, labels) in {"train": made_up(50), "test": made_up(20, seed=1)}.items():
        rows = {"img": [{"bytes": encoded(Image.fromarray(one)), "path": None} for one in pixels], "label": labels}
        datasets.Dataset.from_dict(rows, features).to_parquet(f"data/plain_text/{split}-00000-of-00001.parquet")
    assert_holds(splits()[1], *made_up(20, seed=1))
    with pytest.raises(UserError, match="has 10 classes, and CIFAR-100 has 100"):
        splits(source="cifar100")


class Trap:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def test_a_batch_runs_no_code():
    Path(cifar("data"), "cifar-10-batches-py/test_batch").write_bytes(pickle.dumps({"data": Trap()}))
    with pytest.raises(UserError, match=r"test_batch.*mkdir, which is never run"):
        splits()
    assert not Path("ran").exists()


def test_bad_data_is_named():
    def refusal(root="data", source="cifar10"):
        with pytest.raises(UserError) as raised:
            ImageData(source=source, root=root).for_training()
        return str(raised.value)

    assert "docs/data.md" in refusal(root=None)
    assert "docs/data.md" in refusal()
    Path("data/cifar-10-batches-bin").mkdir(parents=True)
    assert "unpack CIFAR-10's Python version" in refusal()
    folder = Path(cifar("data"), "cifar-10-batches-py")
    assert "is CIFAR-10; set data.root to CIFAR-100, or train with task=cifar10" in refusal(source="cifar100")
    cut_short(folder / "data_batch_3")
    assert "data_batch_3 cannot be read" in refusal()
    (folder / "data_batch_2").unlink()
    assert "data_batch_2 cannot be read as a file of CIFAR-10 (it is missing)" in refusal()


def batch_of(name, images, augmentation):
    pipeline = Pipeline(name, images, augmentation, 32, [0.5] * 3)
    return pipeline.finish(pipeline.collate(pipeline.__getitems__([(n, n) for n in range(20)])), torch.device("cpu"))


def test_the_resident_pipeline_augments_as_the_others_do():
    images = splits(cifar("data"))[0]
    augmentation = Augmentation(crop_scale=(0.5, 1), rand_augment=None)
    found, expected = (batch_of(name, images, augmentation) for name in ("resident", "timm"))
    assert torch.equal(found.labels, expected.labels)
    assert torch.equal(found.erased, expected.erased)
    assert (found.pixels.float() - expected.pixels).abs().mean((1, 2, 3)).max() < 1.5
    found, expected = (batch_of(name, images, Augmentation(crop_scale=(0.5, 1))) for name in ("resident", "hybrid"))
    assert (found.pixels.float() - expected.pixels).abs().mean() < 1.5


def test_the_resident_pipeline_refuses_what_it_cannot_hold():
    images = read_class_folders(class_folders(class_folders(Path("a"), ["x"], size=(32, 32)), ["y"], size=(30, 32)))
    with pytest.raises(UserError, match="is 30×32"):
        Pipeline("resident", images, Augmentation(), 32, [0.5] * 3).check()
    with pytest.raises(UserError, match="no larger than the model's 16 px"):
        Pipeline("resident", images, Augmentation(), 16, [0.5] * 3).check()


def test_cra_and_crab_are_one_class():
    others = ["aquarium_fish", *(f"kind{number:02}" for number in range(98))]
    for name in ("cra", "crab"):
        meta = Path(cifar(name, classes=100), "cifar-100-python/meta")
        meta.write_bytes(python2_pickle({"fine_label_names": [name, *others]}))
    torch.manual_seed(0)
    network = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3 * 32 * 32, 100))
    scores = [
        evaluate(network, "task=cifar100", f"data.root={data}", classes=[model, *others], image_size=32)
        for model, data in (("cra", "crab"), ("crab", "cra"), ("crab", "crab"))
    ]
    assert [list(one.samples) for one in scores] == [[200] * 3] * 3
    assert len({tuple(one.value) for one in scores}) == 1


def test_the_real_files_are_read(sample_data):
    train, test = splits(sample_data / "cifar10")
    assert train.classes == CLASSES
    assert (np.bincount(train.labels).tolist(), np.bincount(test.labels).tolist()) == ([5000] * 10, [1000] * 10)
    assert [CLASSES[label] for label in train.labels[:3]] == ["frog", "truck", "truck"]
    assert train.decode(0).getpixel((0, 0)) == (59, 62, 63)


@pytest.mark.parametrize(("name", "published"), [("resnet2b", 69.25), ("resnet4b", 77.20)])
def test_a_published_network_gets_its_published_score(sample_data, name, published):
    network = PublishedResNet(sample_data / f"robust_cifar10/{name}.safetensors")
    scores = evaluate(network, "task=cifar10", f"data.root={sample_data}/cifar10", classes=CLASSES, image_size=32)
    assert scores.set_index("metric").value["top1"] == pytest.approx(published)
