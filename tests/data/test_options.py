from pathlib import Path

import pytest
import torch

from robust_attention.data.images.augmentation import Augmentation
from robust_attention.data.images.splits import ImageData
from robust_attention.data.loading import count_workers
from robust_attention.data.segmentation.ade20k import SegmentationData
from robust_attention.data.segmentation.transforms import SegmentationAugmentation
from robust_attention.data.text.corpus import Corpus
from robust_attention.data.text.labelled import TextData
from robust_attention.errors import UserError
from tests.layouts import class_folders


@pytest.mark.parametrize(
    ("options", "key", "value", "fix"),
    [
        (ImageData, "data.source", "mnist", "choose from files, digits, cifar10, cifar100"),
        (ImageData, "data.fraction", 0, "give a number in (0, 1]"),
        (ImageData, "data.holdout", 1, "give a number in [0, 1)"),
        (ImageData, "data.exif_rotation", "yes", "give true or false"),
        (ImageData, "data.classes", 1, "give a number of at least 2, a file, or a list such as [a,b]"),
        (ImageData, "data.classes", True, "give a number of at least 2, a file, or a list such as [a,b]"),
        (ImageData, "data.val_split", ["a", "b"], "give a name"),
        (Augmentation, "augment.crop_scale", 0.5, "give [least,most] within (0, 1], such as [0.08,1]"),
        (Augmentation, "augment.crop_scale", [0.5, 2], "give [least,most] within (0, 1], such as [0.08,1]"),
        (Augmentation, "augment.crop_scale", [0.5], "give [least,most] within (0, 1], such as [0.08,1]"),
        (Augmentation, "augment.crop_scale", [1, 0.5], "give [least,most], such as [0.08,1]"),
        (Augmentation, "augment.rand_augment", "m9", "give null, or as rand-m9-mstd0.5-inc1"),
        (Augmentation, "augment.rand_augment", False, "give null, or as rand-m9-mstd0.5-inc1"),
        (Augmentation, "augment.repeats", 1.5, "give a whole number of at least 1"),
        (SegmentationAugmentation, "augment.scale", [2, 0.5], "give [least,most], such as [0.5,2]"),
        (SegmentationData, "data.images", "some", "give a whole number of at least 1, or all"),
        (SegmentationData, "data.ignore_label", -1, "give a whole number of at least 0"),
        (TextData, "data.labels", "pos", "give a list of two labels or more, such as [neg,pos]"),
        (TextData, "data.max_tokens", 0, "give a whole number of at least 1"),
    ],
)
def test_a_bad_option_is_named_with_its_fix(options, key, value, fix):
    with pytest.raises(UserError) as raised:
        options(**{key.partition(".")[2]: value})
    assert str(raised.value) == f"{key} is {value!r}; {fix}."


def test_workers_are_a_number_or_auto():
    with pytest.raises(UserError, match=r"data\.workers is 'many'; give a whole number of at least 0, or auto"):
        count_workers("many", torch.device("cpu"), 1)


def test_a_name_may_be_what_yaml_reads_as_a_number_or_a_flag():
    for split in ("2019", "2020"):
        class_folders(Path("images", split), ["1", "1.5", "True", "other"], count=1)
    splits = ImageData(root="images", train_split=2019, val_split=2020, classes=[1, 1.5, True]).for_training()
    assert [images.classes for images in splits] == [("1", "1.5", "True")] * 2
    Path("2020.txt").write_text("a word")
    assert list(Corpus(root=".", test_split=2020).test().lines()) == ["a word"]
    Path("2021.tsv").write_text("1\t2\ngood\tyes\n")
    texts = TextData(root=".", val_split=2021, text_columns=1, label_column=2).validation()
    assert (texts.texts, texts.labels) == ([("good",)], ["yes"])
