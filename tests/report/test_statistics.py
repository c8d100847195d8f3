"""Simulations of the report's statistics. Each bound is the stated rate, plus three standard errors."""

import numpy as np
import pytest
from scipy import stats

from robust_attention.report import statistics
from robust_attention.report.columns import Column, Seeds
from robust_attention.report.experiments import Score
from robust_attention.report.selection import Selection
from robust_attention.report.spec import ColumnSpec, RowSpec, TableSpec
from robust_attention.report.table import Table
from robust_attention.runs.metrics import Metric


def at_most_five_percent(events):
    return np.mean(events) <= 0.05 + 3 * np.sqrt(0.05 * 0.95 / len(events))


def misses(estimate, truth):
    return abs(estimate.value - truth) > estimate.margin


@pytest.mark.parametrize("seeds", [2, 3, 10])
def test_intervals_over_seeds_cover(seeds):
    random = np.random.RandomState(seeds)
    luck, own = random.randn(2, 2000, seeds), random.randn(2000, seeds)
    one, other = 61 + luck[0], 60 + 2 * luck[1]
    shared = 61 + 2 * luck[1] + 0.3 * own  # A seed that is lucky for one model is so for the other.
    for estimates, truth, is_exact in (
        ([statistics.mean_of(row) for row in one], 61, True),
        ([statistics.difference_of(*pair) for pair in zip(one, other, strict=True)], 1, False),
        ([statistics.paired_difference_of(row) for row in shared - other], 1, True),
    ):
        missed = [misses(estimate, truth) for estimate in estimates]
        assert at_most_five_percent(missed)
        assert np.mean(missed) > 0.035 or not is_exact


@pytest.mark.parametrize(
    ("samples", "gained", "lost"),
    [(8, 0.2, 0.1), (32, 0.03, 0.0), (32, 0.4, 0.05), (200, 0.05, 0.05), (2000, 0.1, 0.08)],
)
def test_intervals_over_samples_cover(samples, gained, lost):
    draws = np.random.RandomState(0).choice([1, -1, 0], (2000, samples), p=[gained, lost, 1 - gained - lost])
    missed = [misses(statistics.sample_difference_of(row), 100 * (gained - lost)) for row in draws]
    assert at_most_five_percent(missed)
    assert np.mean(missed) > 0.035 or samples < 2000


def tables_of(scores, paired):
    """`scores` is [tables, columns, rows, seeds]."""
    rows = [RowSpec(name=f"model {number}", where={}) for number in range(scores.shape[2])]
    column = ColumnSpec(name="x", suite="x")
    spec = TableSpec(rows=rows, columns=[column] * scores.shape[1])
    score = Score("x", "", "x", {}, {"x": Metric("x", False)})

    def seeds(values):
        plain = {"warnings": [], "weights": {"chosen_on_scored_split": False}}
        return Seeds(None, "x", {seed: plain | {"metrics": {"x": value}} for seed, value in enumerate(values)})

    for table in scores:
        yield Table(Selection(spec, [Column(column, score, "x", list(map(seeds, one))) for one in table]), paired)


@pytest.mark.parametrize(("columns", "rows", "seeds", "paired"), [(1, 2, 5, False), (8, 2, 3, False), (3, 5, 5, True)])
def test_equal_models_seldom_win_or_differ(columns, rows, seeds, paired):
    tables = list(tables_of(np.random.RandomState(0).randn(400, columns, rows, seeds), paired))
    assert at_most_five_percent([any(entry.winner for entry in table.all_entries) for table in tables])
    assert at_most_five_percent([any(entry.significant for entry in table.all_entries) for table in tables])
    if columns > 1:  # Without the correction they would.
        differences = [[entry.difference for entry in table.all_entries if entry.difference] for table in tables]
        assert np.mean([any(misses(one, 0) for one in found) for found in differences]) > 0.15


@pytest.mark.parametrize(("paired", "comparisons"), [(False, 1), (False, 10), (True, 10)])
def test_the_seeds_that_it_asks_for_find_the_difference_four_times_in_five(paired, comparisons):
    def power(seeds):
        one, other = 0.6 * np.random.RandomState(0).randn(2, 20_000, seeds)
        test = stats.ttest_1samp(one + 1, 0, axis=1) if paired else stats.ttest_ind(one + 1, other, axis=1)
        return np.mean(test.pvalue < 0.05 / comparisons)

    seeds = statistics.seeds_needed(1, 0.6, comparisons, paired)
    assert power(seeds - 1) < 0.8 < power(seeds) + 0.01


def test_intervals_equal_scipys():
    a, b = [64.1, 66.0, 65.2, 63.0], [61.0, 61.4, 60.9]
    for estimate, result in (
        (statistics.mean_of(a), stats.ttest_1samp(a, 0)),
        (statistics.difference_of(a, b), stats.ttest_ind(a, b, equal_var=False)),
    ):
        assert (estimate.value - estimate.margin, estimate.value + estimate.margin) == pytest.approx(
            result.confidence_interval()
        )


def test_p_values_equal_scipys_and_holm_steps_down():
    a, b = np.array([64.1, 66.0, 65.2, 63.0]), np.array([61.0, 61.4, 60.9, 62.5])
    assert statistics.difference_of(a, b).p_value == pytest.approx(stats.ttest_ind(a, b, equal_var=False).pvalue)
    assert statistics.paired_difference_of(a - b).p_value == pytest.approx(stats.ttest_rel(a, b).pvalue)
    assert statistics.holm([0.04, 0.012, 0.016, 0.03]) == [False, True, True, False]
    assert statistics.paired_difference_of([0.3 - 0.1, 0.4 - 0.2, 0.2]).margin is None
