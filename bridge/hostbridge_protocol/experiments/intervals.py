"""95% confidence intervals. The unit is a case: its repeats are not independent, so they enter as their mean."""

import functools
import math
import statistics
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

_LEVEL = 0.95
_Z = statistics.NormalDist().inv_cdf((1 + _LEVEL) / 2)

Scale = Literal["pass or fail", "zero to one", "any"]


class Estimate(NamedTuple):
    mean: float
    low: float
    high: float


def scale_of(scores: Iterable[float]) -> Scale:
    seen = set(scores)
    return "pass or fail" if seen <= {0, 1} else "zero to one" if min(seen) >= 0 and max(seen) <= 1 else "any"


def of_mean(cases: Sequence[float], scale: Scale) -> Estimate:
    """Wilson's interval where Student's would be too sure, for as many single trials as the cases are worth.

    That is more than their number if repeats have steadied their means. Their variance is taken with Wilson's added
    passes and failures, since a sample may have missed the rare case that always fails.
    """
    if not _is_coarse(cases, scale):
        return _student(cases)
    mean, added = statistics.fmean(cases), _Z**2
    padded, squares = ((math.fsum(one**power for one in cases) + added / 2) / (len(cases) + added) for power in (1, 2))
    n = len(cases) * padded * (1 - padded) / (squares - padded**2)
    shrink = 1 + _Z**2 / n
    centre = (mean + _Z**2 / (2 * n)) / shrink
    reach = _Z * math.sqrt(mean * (1 - mean) / n + _Z**2 / (4 * n**2)) / shrink
    return _within(0, mean, centre, reach)


def of_difference(cases: Sequence[float], scale: Scale) -> Estimate:
    """`cases` are paired differences. Where Student's would be too sure, Bonett and Price add a win and a loss."""
    if not _is_coarse(cases, scale):
        return _student(cases)
    padded = [*cases, 1.0, -1.0]
    reach = _Z * math.sqrt(statistics.pvariance(padded) / len(padded))
    return _within(-1, statistics.fmean(cases), statistics.fmean(padded), reach)


def _is_coarse(cases: Sequence[float], scale: Scale) -> bool:
    return scale == "pass or fail" or (scale == "zero to one" and _are_alike(cases))


def _are_alike(cases: Sequence[float]) -> bool:
    return math.isclose(min(cases), max(cases), abs_tol=1e-12)


def _within(least: float, mean: float, centre: float, reach: float) -> Estimate:
    return Estimate(mean, min(mean, max(least, centre - reach)), max(mean, min(1.0, centre + reach)))


def _student(cases: Sequence[float]) -> Estimate:
    """Cases that do not differ say nothing of how far another might."""
    mean = statistics.fmean(cases)
    if _are_alike(cases):
        return Estimate(mean, -math.inf, math.inf)
    reach = _t_quantile(len(cases) - 1) * statistics.stdev(cases) / math.sqrt(len(cases))
    return Estimate(mean, mean - reach, mean + reach)


@functools.cache
def _t_quantile(freedom: int) -> float:
    low, high = 0.0, math.pi / 2
    while high - low > 1e-13:
        angle = (low + high) / 2
        low, high = (angle, high) if _t_mass(angle, freedom) < _LEVEL else (low, angle)
    return math.sqrt(freedom) * math.tan(low)


def _t_mass(angle: float, freedom: int) -> float:
    """P(|T| < sqrt(freedom) * tan(angle)), which is a finite series for whole degrees of freedom."""
    odd, cosine = freedom % 2, math.cos(angle)
    term, total = cosine if odd else 1.0, 0.0
    for power in range(odd, freedom - 1, 2):
        total += term
        term *= cosine**2 * (power + 1) / (power + 2)
    return 2 / math.pi * (angle + math.sin(angle) * total) if odd else math.sin(angle) * total
