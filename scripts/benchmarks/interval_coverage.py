"""How often the report's 95% intervals hold the truth, on simulated batches. Exits 1 if one falls short."""

import sys
from collections.abc import Callable
from functools import partial

import numpy as np

from probe_resume.pipeline.report.bootstrap import estimate, estimate_change

BATCHES = 400
LEAST = 0.95 - 3 * (0.95 * 0.05 / BATCHES) ** 0.5  # allowing for the simulation's own error
TASKS = (2, 5, 10, 20, 45, 89)
RATES = (0.02, 0.1, 0.5, 0.9, 0.98)
chance = np.random.default_rng(0)

Simulated = tuple[np.ndarray, float]  # each task's total in each batch, and the true mean


def difficulties(tasks: int, rate: float) -> np.ndarray:
    """Most tasks are nearly always solved or nearly never, as in real runs."""
    return chance.beta(rate, 1 - rate, (BATCHES, tasks))


def passes(tasks: int, trials: int, rate: float) -> Simulated:
    return chance.binomial(trials, difficulties(tasks, rate)), rate


def gains(tasks: int, trials: int, rate: float) -> Simulated:
    """A critic rescues 30% of failing first claims, and loses 2% of passing ones."""
    first, _ = passes(tasks, trials, rate)
    return chance.binomial(trials - first, 0.3) - chance.binomial(first, 0.02), 0.3 * (1 - rate) - 0.02 * rate


def differences(tasks: int, trials: int, rate: float) -> Simulated:
    """B always solves a tenth of the tasks, never solves a twentieth, and is like A on the others."""
    a, kind = difficulties(tasks, rate), chance.random((BATCHES, tasks))
    b = np.where(kind < 0.1, 1, np.where(kind < 0.15, 0, a))
    return chance.binomial(trials, b) - chance.binomial(trials, a), 0.1 - 0.15 * rate


def coverage(simulate: Callable[[float], Simulated], interval: Callable, trials: int, rate: float) -> float:
    batches, truth = simulate(rate)
    found = [interval((total, trials) for total in batch) for batch in batches.tolist()]
    return sum(each.low <= truth <= each.high for each in found) / BATCHES


if __name__ == "__main__":
    print(f"The lowest coverage over the rates {RATES}, with {TASKS} tasks")
    worst = 1.0
    for model, interval in ((passes, estimate), (gains, estimate_change), (differences, estimate_change)):
        for trials in (1, 5):
            row = [
                min(coverage(partial(model, tasks, trials), interval, trials, rate) for rate in RATES)
                for tasks in TASKS
            ]
            print(f"{model.__name__:12} x {trials}:", *(f"{each:7.1%}" for each in row), flush=True)
            worst = min(worst, *row)
    sys.exit(worst < LEAST)
