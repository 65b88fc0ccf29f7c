"""95% intervals over tasks: a percentile bootstrap, widened where tasks are too few or too alike for it.

A bootstrap can only draw the tasks that it was given, so after two passes of two it is sure of 100%. The
widened interval adds one imagined task at the bad end for the lower bound and one at the good end for the
upper, and weighs the tasks at random (the Bayesian bootstrap). With one trial a task, that is the exact
Clopper-Pearson interval. scripts/benchmarks/interval_coverage.py measures how often it holds the truth.
"""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from math import fsum

DRAWS = 5000
WIDENING_DRAWS = 20_000
SEED = 0
# The widening is whole up to the first number and gone from the second, for each of these counts.
TASKS = (45, 80)
VARIED_TASKS = (10, 25)  # those that do not have the commonest score
# With more varied tasks than this, the imagined task moves from the end of the scale towards those seen.
ALIKE = 6

Kinds = tuple[tuple[tuple[float, int], int], ...]  # (total, trials), and how many tasks have them


@dataclass(frozen=True)
class Estimate:
    """Fractions. All are None where nothing was scored."""

    rate: float | None = None
    low: float | None = None
    high: float | None = None


def estimate(tasks: Iterable[tuple[float, int]]) -> Estimate:
    """The mean over trials that score from 0 to 1, from each task's (total, number of trials).

    Names and order play no part, so the same outcomes always give the same interval.
    """
    return _estimate(tuple(sorted(Counter(tasks).items())), 0)


def estimate_change(tasks: Iterable[tuple[float, int]]) -> Estimate:
    """The same for paired differences, which score from -1 to 1."""
    return _estimate(tuple(sorted(Counter(tasks).items())), -1)


@lru_cache(maxsize=4096)
def _estimate(kinds: Kinds, least: int) -> Estimate:
    if not kinds:
        return Estimate()
    import numpy as np

    rate = fsum(total * n for (total, _), n in kinds) / sum(trials * n for (_, trials), n in kinds)
    totals, trials = np.array([kind for kind, _ in kinds], dtype=float).T
    counts = np.array([n for _, n in kinds])
    scores, sizes, tasks = totals / trials, trials / trials.max(), int(counts.sum())

    # Drawing tasks with replacement is drawing how many of each kind, which costs the same for any
    # number of tasks. RandomState's stream, unlike Generator's, is the same in every NumPy release.
    random = np.random.RandomState(SEED)
    drawn = random.multinomial(tasks, counts / tasks, DRAWS) * sizes
    low, high = np.quantile((drawn * scores).sum(axis=1) / drawn.sum(axis=1), [0.025, 0.975])

    varied = tasks - int(max(counts[scores == score].sum() for score in scores))
    if widening := max(np.interp(tasks, TASKS, (1, 0)), np.interp(varied, VARIED_TASKS, (1, 0))):
        weights = random.standard_gamma(counts, (WIDENING_DRAWS, len(kinds))) * sizes
        # Exponential, like each task's weight, but evenly spaced, since its tail decides the bounds.
        imagined = -np.log((np.arange(WIDENING_DRAWS) + 0.5) / WIDENING_DRAWS)
        total, weight = (weights * scores).sum(axis=1), weights.sum(axis=1) + imagined
        reach = ALIKE / max(varied, ALIKE)
        worst, best = (
            seen + reach * (end - seen) for seen, end in ((scores.min(), least), (scores.max(), 1))
        )
        low -= widening * max(0, low - np.quantile((total + imagined * worst) / weight, 0.025))
        high += widening * max(0, np.quantile((total + imagined * best) / weight, 0.975) - high)
    # Rounded, so that a bound of zero is not left a hair above or below it.
    return Estimate(rate, min(rate, round(float(low), 12)) + 0.0, max(rate, round(float(high), 12)) + 0.0)
