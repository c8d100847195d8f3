"""Metrics and attacks on inputs small enough to work out by hand."""

import pytest
import torch

from robust_attention.robustness.attacks.black_box import square
from robust_attention.robustness.attacks.comparison import survivors
from robust_attention.robustness.attacks.runner import Target
from robust_attention.robustness.cells.images import ImageCell
from robust_attention.runs.metrics import detection_metrics


def test_false_alarms_are_counted_where_95_percent_of_the_outliers_are_found():
    # The 19th of 20 outliers scores 2, and three of the inliers are above that.
    assert detection_metrics(range(1, 21), [0.5, 1.5, 2.5, 3.5, 9.5])["fpr95"] == pytest.approx(60)


def test_top_5_takes_the_fifth_class_and_not_the_sixth():
    logits, labels = torch.arange(7.0, 0, -1).expand(3, -1), torch.tensor([0, 4, 5])
    found = ImageCell(name="cell", images=None).step(lambda x: x, (logits, labels, None, None, None), None)
    assert (found["correct"].tolist(), found["top5"].tolist()) == ([True, False, False], [True, True, False])


def test_an_image_that_only_the_attack_made_right_has_not_survived():
    cells = {"clean": {"correct": "1100"}, "attacked": {"correct": "1010", "indices": None}}
    assert list(survivors({"per_sample": cells}).values()) == [True, False, False, False]


def test_square_keeps_the_lowest_margin_that_it_has_seen():
    weights, seen = torch.randn(3, 8, 8, generator=torch.Generator().manual_seed(0)), []

    def model(images):
        seen.append(100 + (images * weights).sum((1, 2, 3)))
        return torch.stack([seen[-1], torch.zeros(len(images))], 1)

    target = Target(model, torch.full((1, 3, 8, 8), 0.5), torch.tensor([0]), [torch.Generator().manual_seed(0)])
    found = square(target, 0.1, queries=60, first_share=0.3)
    lowest = min(seen[1:])
    assert target.margin(found) == lowest < seen[1]
