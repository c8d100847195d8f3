from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from robust_attention.data.images import STREAMING_PIPELINES
from robust_attention.data.images.augmentation import Augmentation
from robust_attention.data.images.folders import read_class_folders
from robust_attention.data.images.pipelines import Pipeline
from robust_attention.data.sampling import EpochOrder, RankSampler
from tests.layouts import class_folders


def draws(order, step=0, **shares):
    return list(RankSampler(order, lambda: step, **shares))


@settings(max_examples=30, derandomize=True, deadline=None, database=None)
@given(ranks=st.integers(1, 3), accumulation=st.integers(1, 3), each=st.integers(1, 4), step=st.integers(0, 30))
def test_a_step_has_the_same_samples_however_it_is_shared(ranks, accumulation, each, step):
    order = EpochOrder(101, ranks * accumulation * each, seed=3, repeats=3)
    shares = [draws(order, step, rank=rank, ranks=ranks, accumulation=accumulation) for rank in range(ranks)]
    shared = [draw for share in shares for draw in share[: accumulation * each]]
    assert sorted(shared) == sorted(draws(order, step)[: order.batch_size])


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(ranks=st.integers(1, 4), accumulation=st.integers(1, 2), each=st.integers(6, 13), step=st.integers(0, 3))
def test_kept_repeats_share_a_micro_batch_and_are_never_mixed_together(ranks, accumulation, each, step):
    order, shared = EpochOrder(1000, ranks * accumulation * each, seed=3, repeats=3), []
    for rank in range(ranks):
        own = draws(order, step, rank=rank, ranks=ranks, accumulation=accumulation, keep_repeats=True)
        for part in range(accumulation):
            shared += own[part * each : (part + 1) * each]
            images = [index for index, _ in shared[-each:]]
            assert len(set(images)) <= each // 3 + 2
            assert all(images[row] != images[-1 - row] for row in range(each // 2))
    assert sorted(shared) == sorted(draws(order, step)[: order.batch_size])


def test_a_resume_goes_on_within_its_epoch():
    order = EpochOrder(50, 8, seed=0)
    assert draws(order, step=6 + 2) == draws(order, step=6)[16:]


def test_an_epoch_repeats_each_drawn_image_and_differs_by_epoch_and_seed():
    order = EpochOrder(90, 9, seed=0, repeats=3)
    assert set(Counter(index for index, _ in draws(order)).values()) == {3}
    others = draws(order, step=10), draws(EpochOrder(90, 9, seed=1, repeats=3))
    for other in others:
        assert [index for index, _ in other] != [index for index, _ in draws(order)]
        assert not {seed for _, seed in other} & {seed for _, seed in draws(order)}


@pytest.mark.parametrize("name", STREAMING_PIPELINES)
def test_an_images_three_repeats_differ_and_each_can_be_made_again(tmp_path, name):
    images = read_class_folders(class_folders(tmp_path / "data", ["a", "b"], count=3))
    pipeline = Pipeline(name, images, Augmentation(), 32, [0.5] * 3)
    repeats = draws(EpochOrder(6, 6, seed=0, repeats=3))[:3]

    def views(order):
        (batch,) = DataLoader(pipeline, len(order), sampler=order, collate_fn=pipeline.collate)
        return pipeline.finish(batch, torch.device("cpu"))[0]

    assert len({index for index, _ in repeats}) == 1
    assert len({view.numpy().tobytes() for view in views(repeats)}) == 3
    assert torch.equal(views(repeats[1:2])[0], views(repeats)[1])


def test_the_default_transform_is_deits():
    steps = Augmentation().transform(224, [0.5] * 3, [0.5] * 3).transforms
    names = [type(step).__name__ for step in steps]
    assert names[:3] == ["RandomResizedCropAndInterpolation", "RandomHorizontalFlip", "RandAugment"]
    assert (names[-1], steps[-1].probability, steps[-1].per_pixel) == ("RandomErasing", 0.25, True)


@pytest.mark.parametrize("count", [4, 5])
def test_targets_are_mixed_as_the_images_are(count):
    np.random.seed(0)
    labels = torch.arange(count)
    images = labels.float().view(-1, 1, 1, 1).repeat(1, 3, 16, 16)
    for _ in range(6):
        mixed, targets = Augmentation(label_smoothing=0).mix(images.clone(), labels, count)
        torch.testing.assert_close(mixed.mean((1, 2, 3)), targets @ labels.float())
    assert not torch.equal(mixed, images)


def test_labels_are_smoothed_without_mixing_too():
    _, targets = Augmentation(mixup=0, cutmix=0).mix(torch.zeros(1, 3, 4, 4), torch.tensor([1]), 4)
    assert targets[0].tolist() == pytest.approx([0.025, 0.925, 0.025, 0.025])
