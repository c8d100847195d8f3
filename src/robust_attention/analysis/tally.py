"""Means and their intervals, in memory that does not grow with the number of samples."""

from typing import Any

import numpy as np
from scipy.stats import t as student


class Tally:
    """Welford's sums, for each entry of an array. A NaN is a failure: it is counted, and enters no mean."""

    def __init__(self) -> None:
        self._seen = 0
        self._count: Any = 0
        self._mean: Any = 0.0
        self._squares: Any = 0.0

    def add(self, values: Any) -> None:
        values = np.asarray(values, dtype=np.float64)
        good = np.isfinite(values)
        self._seen, self._count = self._seen + 1, self._count + good
        step = np.where(good, values - self._mean, 0)
        self._mean = self._mean + step / np.maximum(self._count, 1)
        self._squares = self._squares + step * np.where(good, values - self._mean, 0)

    def summary(self) -> dict[str, Any]:
        """`margin` is half the interval's width. None stands where too few samples give a figure."""
        count, freedom = self._count, np.maximum(self._count - 1, 1)
        margin = student.ppf(0.975, freedom) * np.sqrt(self._squares / freedom / np.maximum(count, 1))
        return {
            "mean": _where_known(count > 0, self._mean),
            "margin": _where_known(count > 1, margin),
            "failed": np.asarray(self._seen - count).tolist(),
        }


def _where_known(known: Any, values: Any) -> Any:
    found = np.array(values, dtype=object)
    found[~np.asarray(known)] = None
    return found.tolist()
