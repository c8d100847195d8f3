"""Means over seeds and differences between them, with 95% intervals."""

from collections.abc import Sequence
from math import sqrt
from statistics import fmean, variance
from typing import NamedTuple

from scipy.stats import t as student


class Estimate(NamedTuple):
    value: float
    margin: float | None  # half the interval's width; None if the seeds give none

    @property
    def excludes_zero(self) -> bool:
        return self.margin is not None and abs(self.value) > self.margin


def mean_of(values: Sequence[float]) -> Estimate:
    count = len(values)
    margin = float(student.ppf(0.975, count - 1)) * sqrt(variance(values) / count) if count > 1 else None
    return Estimate(fmean(values), margin)


def difference_of(values: Sequence[float], baseline: Sequence[float]) -> Estimate:
    """Welch's interval, which assumes neither equal spreads nor paired seeds."""
    difference = fmean(values) - fmean(baseline)
    if min(len(values), len(baseline)) < 2:
        return Estimate(difference, None)
    parts = [(variance(side) / len(side), len(side) - 1) for side in (values, baseline)]
    total = sum(part for part, _ in parts)
    if total == 0:  # Seeds that tie on a small set do not show that there is no spread.
        return Estimate(difference, None)
    freedom = total**2 / sum(part**2 / degrees for part, degrees in parts)
    return Estimate(difference, float(student.ppf(0.975, freedom)) * sqrt(total))
