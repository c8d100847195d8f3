import numpy as np
import pytest

from robust_attention.data.images.classes import imagenet_classes
from robust_attention.data.images.splits import ImageData
from robust_attention.data.sampling import fixed_order
from robust_attention.errors import UserError


def digits(**options):
    return ImageData(source="digits", **options)


def test_the_digits_are_32_px_rgb_in_two_disjoint_splits():
    train, validation = digits().for_training()
    assert sorted([*train.positions, *validation.positions]) == list(range(1797))
    assert (train.decode(0).size, train.decode(0).mode, len(validation)) == ((32, 32), "RGB", 359)


def test_the_draws_behind_every_subset_never_change():
    assert fixed_order(8, "subset", 0).tolist() == [6, 7, 2, 4, 5, 1, 3, 0]


def test_a_fraction_takes_that_share_of_each_class_and_lies_within_a_larger_one():
    whole, half, tenth = (digits(fraction=share).for_training()[0] for share in (1, 0.5, 0.1))
    np.testing.assert_allclose(np.bincount(half.labels), np.bincount(whole.labels) / 2, atol=0.5)
    assert set(tenth.positions) < set(half.positions)


def test_the_holdout_is_never_trained_on_and_ignores_the_other_options():
    train, holdout = digits(holdout=0.2, fraction=0.5, classes=[1, 7]).for_training()
    again = digits(holdout=0.2).validation().with_classes(["1", "7"])
    assert holdout.positions.tolist() == again.positions.tolist()
    assert not set(holdout.positions) & {*train.positions, *digits().validation().positions}


def test_classes_come_as_a_number_a_list_or_a_file(tmp_path):
    (tmp_path / "classes.txt").write_bytes("\ufeff7 seven\r\n\r\n# a remark\r\n 3 ".encode())
    for classes in (["7", 3], str(tmp_path / "classes.txt")):
        assert [split.classes for split in digits(classes=classes).for_training()] == [("3", "7")] * 2
    assert len(digits(classes=4).for_training()[1].classes) == 4
    with pytest.raises(UserError, match="names cat"):
        digits(classes=["1", "cat"]).for_training()


def test_the_published_class_lists():
    whole, a, r, o = (imagenet_classes(subset) for subset in ("", "a", "r", "o"))
    assert [len(classes) for classes in (whole, a, r, o)] == [1000, 200, 200, 200]
    assert [whole.index(name) for name in (a[0], r[1], o[1])] == [6, 2, 51]
