"""A study's figures, as a pure function of what it stored. Intervals are bootstraps over tasks."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from statistics import mean

from probe_resume.pipeline.report.bootstrap import Estimate, estimate, estimate_change
from probe_resume.pipeline.report.rates import mean_if_known
from probe_resume.pipeline.trial.states import DEPTHS


@dataclass(frozen=True)
class Opinion:
    accept: bool | None  # None: no verdict
    cost_usd: float | None = 0.0
    seconds: float = 0.0


@dataclass(frozen=True)
class ClaimedState:
    task: str
    resolved: bool
    opinions: Mapping[str, Sequence[Opinion]]  # two for each critic


@dataclass(frozen=True)
class EarlyState:
    task: str
    depth: int
    pass_rate: float  # of its continuations
    scores: Mapping[str, float | None]  # by critic


@dataclass(frozen=True)
class Ranking:
    pairs: int
    accuracy: Estimate


@dataclass(frozen=True)
class CriticFigures:
    """Of first verdicts. The second serves only `agreement`, and the means of cost and time."""

    judged: int
    no_verdict: int
    accuracy: Estimate
    accuracy_gain: Estimate  # over the first critic, on the states that both judged
    false_accept: Estimate  # of failing states
    false_reject: Estimate  # of passing states
    agreement: Estimate
    cost_usd: float | None  # for one verdict
    seconds: float | None
    ranking: dict[str, Ranking]  # by depth, and "all"


def critic_figures(
    critic: str, baseline: str, claimed: Sequence[ClaimedState], early: Sequence[EarlyState]
) -> CriticFigures:
    def accepts(state: ClaimedState, by: str = critic, turn: int = 0) -> bool | None:
        return state.opinions[by][turn].accept

    def is_right(state: ClaimedState, by: str = critic) -> bool:
        return accepts(state, by) == state.resolved

    judged = [state for state in claimed if accepts(state) is not None]
    paired = [state for state in judged if critic != baseline and accepts(state, baseline) is not None]
    twice = [state for state in judged if accepts(state, turn=1) is not None]
    opinions = [opinion for state in claimed for opinion in state.opinions[critic]]
    at_depth = {str(depth): [state for state in early if state.depth == depth] for depth in DEPTHS}
    return CriticFigures(
        judged=len(judged),
        no_verdict=len(claimed) - len(judged),
        accuracy=_over_tasks((state.task, is_right(state)) for state in judged),
        accuracy_gain=_over_tasks(
            ((state.task, is_right(state) - is_right(state, baseline)) for state in paired), estimate_change
        ),
        false_accept=_over_tasks((state.task, not is_right(state)) for state in judged if not state.resolved),
        false_reject=_over_tasks((state.task, not is_right(state)) for state in judged if state.resolved),
        agreement=_over_tasks((state.task, accepts(state) == accepts(state, turn=1)) for state in twice),
        cost_usd=mean_if_known([opinion.cost_usd for opinion in opinions]),
        seconds=mean(opinion.seconds for opinion in opinions) if opinions else None,
        ranking={name: _ranking(critic, states) for name, states in {**at_depth, "all": early}.items()},
    )


def _ranking(critic: str, states: Iterable[EarlyState]) -> Ranking:
    """Over pairs of one task and depth whose pass rates differ. Equal scores earn half, as a guess would."""
    groups: dict[tuple[str, int], list[tuple[float, float]]] = defaultdict(list)
    for state in states:
        if (score := state.scores[critic]) is not None:
            groups[state.task, state.depth].append((state.pass_rate, score))
    credits = [
        (task, 0.5 if score_a == score_b else float(score_a < score_b))
        for (task, _), group in groups.items()
        for (rate_a, score_a), (rate_b, score_b) in combinations(sorted(group), 2)
        if rate_a < rate_b
    ]
    return Ranking(len(credits), _over_tasks(credits))


def _over_tasks(
    values: Iterable[tuple[str, float]], mean_of: Callable[[Iterable[tuple[float, int]]], Estimate] = estimate
) -> Estimate:
    tasks: dict[str, list[float]] = defaultdict(list)
    for task, value in values:
        tasks[task].append(value)
    return mean_of((sum(each), len(each)) for each in tasks.values())
