"""Paired differences between two runs, on the tasks that both scored."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path

from probe_resume.pipeline.core.errors import InputError
from probe_resume.pipeline.report.bootstrap import Estimate, estimate_change
from probe_resume.pipeline.report.figures import SCRIPTED, count
from probe_resume.pipeline.report.provenance import differences, manifest_of, unfinished
from probe_resume.pipeline.report.rates import about_change, mean_if_known
from probe_resume.pipeline.report.runs import read_trials
from probe_resume.pipeline.report.summary import split_arms, tier_by_task
from probe_resume.pipeline.report.trials import Trial, grouped, in_tier_order

Pair = tuple[Sequence[Trial], Sequence[Trial]]  # one task's scored trials in A and in B


@dataclass(frozen=True)
class Side:
    path: str
    model: str
    scripted: bool
    unshared_tasks: int  # scored here but not in the other run
    errors: int
    excluded_tasks: int


@dataclass(frozen=True)
class Paired:
    a: float
    b: float
    difference: Estimate  # b - a


@dataclass(frozen=True)
class Differences:
    tasks: int
    first_claim: Paired
    submitted: Paired
    cost_usd_a: float | None  # of a trial
    cost_usd_b: float | None
    notes: list[str]


@dataclass(frozen=True)
class Moved:
    instance_id: str
    a: float
    b: float


@dataclass(frozen=True)
class Comparison:
    a: Side
    b: Side
    overall: Differences
    tiers: dict[str, Differences]
    up: list[Moved]
    down: list[Moved]
    notes: list[str]


def compare_runs(
    run_a: Path,
    run_b: Path,
    model_a: str | None = None,
    model_b: str | None = None,
    tiers: Path | None = None,
) -> Comparison:
    all_a, all_b = read_trials(run_a, tiers), read_trials(run_b, tiers)
    name_a, a = _choose(run_a, all_a, model_a, "--model-a")
    name_b, b = _choose(run_b, all_b, model_b, "--model-b")
    tasks_a, tasks_b = (grouped((t for t in run if t.scored), lambda t: t.task) for run in (a, b))
    pairs = {task: (tasks_a[task], tasks_b[task]) for task in sorted(tasks_a.keys() & tasks_b.keys())}
    if not pairs:
        raise InputError(f"No task was scored in both {run_a} and {run_b}, so nothing can be paired.")

    tier_a, tier_b = tier_by_task(a), tier_by_task(b)
    by_tier: dict[str, list[Pair]] = {}
    for task, pair in pairs.items():
        by_tier.setdefault(tier_a[task], []).append(pair)
    moves = [Moved(task, *(float(_rate(side, _submitted)) for side in pair)) for task, pair in pairs.items()]
    notes = [SCRIPTED] * any(trial.scripted for trial in (*a, *b))
    manifest_a, manifest_b = manifest_of(run_a), manifest_of(run_b)
    notes += dict.fromkeys(unfinished(run_a, manifest_a, all_a) + unfinished(run_b, manifest_b, all_b))
    if changes := differences(manifest_a, manifest_b):
        notes.append(f"From A to B: {'; '.join(changes)}.")
    if retiered := sum(tier_a[task] != tier_b[task] for task in pairs):
        notes.append(f"Tiers are those of A. In B they differ for {count(retiered, 'task')}.")
    return Comparison(
        a=_side(run_a, name_a, a, len(tasks_a) - len(pairs)),
        b=_side(run_b, name_b, b, len(tasks_b) - len(pairs)),
        overall=_differences(list(pairs.values())),
        tiers={tier: _differences(by_tier[tier]) for tier in in_tier_order(by_tier)},
        up=sorted((move for move in moves if move.b > move.a), key=lambda move: move.a - move.b),
        down=sorted((move for move in moves if move.b < move.a), key=lambda move: move.b - move.a),
        notes=notes,
    )


def _choose(run: Path, trials: list[Trial], model: str | None, option: str) -> tuple[str, list[Trial]]:
    arms = split_arms(trials)
    if model is None and len(arms) == 1:
        return arms.popitem()
    if model is None or model not in arms:
        raise InputError(f"{run} holds {', '.join(map(repr, sorted(arms)))}. Choose one with {option}.")
    return model, arms[model]


def _side(run: Path, model: str, trials: Sequence[Trial], unshared_tasks: int) -> Side:
    return Side(
        path=str(run),
        model=model,
        scripted=any(trial.scripted for trial in trials),
        unshared_tasks=unshared_tasks,
        errors=sum(trial.outcome == "error" for trial in trials),
        excluded_tasks=len({trial.task for trial in trials if trial.outcome == "excluded"}),
    )


def _submitted(trial: Trial) -> bool:
    return trial.resolved


def _rate(trials: Sequence[Trial], passed: Callable[[Trial], bool]) -> Fraction:
    return Fraction(sum(map(passed, trials)), len(trials))


def _paired(pairs: Sequence[Pair], passed: Callable[[Trial], bool]) -> Paired:
    # Each task counts once, or unequal trial counts could make a difference where no task has one.
    before, after = ([_rate(pair[side], passed) for pair in pairs] for side in (0, 1))
    difference = estimate_change((float(b - a), 1) for a, b in zip(before, after, strict=True))
    return Paired(float(sum(before) / len(pairs)), float(sum(after) / len(pairs)), difference)


def _differences(pairs: Sequence[Pair]) -> Differences:
    submitted = _paired(pairs, _submitted)
    cost_a, cost_b = (
        mean_if_known([mean_if_known([trial.cost_usd for trial in pair[side]]) for pair in pairs])
        for side in (0, 1)
    )
    notes = about_change("difference", submitted.difference)
    first_claim = _paired(pairs, lambda trial: trial.first_resolved)
    return Differences(len(pairs), first_claim, submitted, cost_a, cost_b, notes)
