"""The intervals, against SciPy's and against how often they hold the truth."""

import math
import random
import statistics

import pytest
from scipy import stats

from hostbridge_protocol.experiments.intervals import of_difference, of_mean, scale_of


@pytest.mark.parametrize(("passed", "n"), [(0, 1), (0, 10), (3, 10), (10, 10), (57, 200)])
def test_a_pass_rate_has_wilsons_interval(passed, n):
    theirs = stats.binomtest(passed, n).proportion_ci(method="wilson")
    ours = of_mean([1.0] * passed + [0.0] * (n - passed), "pass or fail")
    assert ours == pytest.approx((passed / n, theirs.low, theirs.high), abs=1e-9)


@pytest.mark.parametrize("n", [2, 3, 4, 9, 30, 2001])
def test_other_scores_have_students_interval(n):
    chance = random.Random(n)
    one, other = ([chance.gauss(5, 3) for _ in range(n)] for _ in range(2))
    assert of_mean(one, "any")[1:] == pytest.approx(tuple(stats.ttest_1samp(one, 0).confidence_interval()))
    gaps = [a - b for a, b in zip(one, other, strict=True)]
    assert of_difference(gaps, "any")[1:] == pytest.approx(tuple(stats.ttest_rel(one, other).confidence_interval()))


def test_cases_that_all_score_alike_give_no_certainty():
    assert of_mean([7.0] * 3, "any") == (7, -math.inf, math.inf)
    assert of_mean([0.5] * 3, "zero to one").low < 0.3
    assert of_difference([0.5] * 3, "zero to one").low < 0


def test_the_scale_is_that_of_single_scores():
    assert [scale_of(scores) for scores in ([0, 1], [0, 0.5], [0, 2], [-1, 1])] == [
        "pass or fail",
        "zero to one",
        "any",
        "any",
    ]


@pytest.mark.parametrize(("n", "repeats"), [(8, 1), (8, 10), (40, 1), (40, 5)])
def test_the_intervals_hold_the_truth_when_repeats_of_a_case_go_together(n, repeats):
    """A case is easy or hard for both variants. Pooling the repeats would hold the truth far less often."""
    chance, rounds, held = random.Random(n * repeats), 400, {"mean": 0, "difference": 0}
    kinds = [(0.98, 0.98), (0.02, 0.02), (0.9, 0.9), (0.1, 0.95)]
    truth = {"mean": statistics.fmean(a for a, _ in kinds), "difference": statistics.fmean(b - a for a, b in kinds)}
    for _ in range(rounds):
        cases = [
            [sum(chance.random() < rate for _ in range(repeats)) / repeats for rate in kind]
            for kind in chance.choices(kinds, k=n)
        ]
        found = {
            "mean": of_mean([a for a, _ in cases], "pass or fail"),
            "difference": of_difference([b - a for a, b in cases], "pass or fail"),
        }
        for key, estimate in found.items():
            held[key] += estimate.low <= truth[key] <= estimate.high
    assert 0.91 <= held["mean"] / rounds <= 0.985
    assert held["difference"] / rounds >= 0.91
    assert held["difference"] / rounds <= 0.985 or n < 10  # with few cases it errs on the wide side


@pytest.mark.parametrize("rates", [[0.97], [0.9], [0.05], [0.97] * 19 + [0.0]], ids=["0.97", "0.9", "0.05", "rare"])
@pytest.mark.parametrize(("n", "repeats"), [(20, 3), (50, 10)])
def test_the_interval_of_repeats_holds_a_truth_near_its_edge(rates, n, repeats):
    chance, truth, held = random.Random(n), statistics.fmean(rates), 0
    for _ in range(400):
        cases = [sum(chance.random() < rate for _ in range(repeats)) / repeats for rate in chance.choices(rates, k=n)]
        _, low, high = of_mean(cases, "pass or fail")
        held += low <= truth <= high
    assert held / 400 >= 0.93
