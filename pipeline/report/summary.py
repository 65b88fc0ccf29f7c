"""From results to a report. Pure: the same results in any order give the same report."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from math import fsum

from probe_resume.pipeline.core.errors import InputError
from probe_resume.pipeline.core.records import Result
from probe_resume.pipeline.report.critic import CriticFigures, RoundCap, critic_figures, round_caps
from probe_resume.pipeline.report.figures import SCRIPTED, count
from probe_resume.pipeline.report.rates import Rates, rates_of, tally
from probe_resume.pipeline.report.trials import Trial, grouped, in_tier_order, trial_of


@dataclass(frozen=True)
class Disagreement:
    """A trial whose whole state and whose patch alone were graded differently."""

    instance_id: str
    trial: int
    fork_resolved: bool
    patch_resolved: bool


@dataclass(frozen=True)
class Summary:
    """The figures of one model under one set of settings."""

    scripted: bool
    overall: Rates
    tiers: dict[str, Rates]
    excluded: dict[str, int]
    error_reasons: dict[str, int]
    unscored_cost_usd: float  # what errors and exclusions are known to have cost
    critic: CriticFigures
    round_caps: list[RoundCap]
    patch_disagreements: list[Disagreement]
    notes: list[str]

    @property
    def can_gain(self) -> bool:
        return _can_gain(self.critic)


@dataclass(frozen=True)
class Report:
    models: dict[str, Summary]
    trials: Mapping[str, Sequence[Trial]]  # under the same names
    notes: list[str]

    @property
    def scripted(self) -> bool:
        return any(summary.scripted for summary in self.models.values())


def summarize(results: Iterable[Result]) -> Report:
    return report_of(split_arms(trial_of(result) for result in results))


def split_arms(trials: Iterable[Trial]) -> dict[str, list[Trial]]:
    """Trials by model, and apart again where one name covers several strategies or scripted replies."""
    arms = {}
    for model, own in grouped(trials, lambda trial: trial.model).items():
        # Errors and exclusions may not say how they would have run, so they split nothing.
        kinds = sorted({kind_of(trial) for trial in own if trial.scored})
        if len(kinds) <= 1:
            arms[model] = own
            continue
        for trial in own:
            kind = kind_of(trial) if kind_of(trial) in kinds else kinds[0]
            arms.setdefault(f"{model} ({kind})", []).append(trial)
    return arms


def report_of(arms: Mapping[str, Sequence[Trial]], notes: Sequence[str] = ()) -> Report:
    models = {name: _summary(arms[name]) for name in sorted(arms)}
    task_sets = {frozenset(trial.task for trial in arm if trial.scored) for arm in arms.values()}
    if len(task_sets) > 1:
        notes = [*notes, "These were not scored on the same tasks. `compare` pairs two on those they share."]
    return Report(models, arms, list(notes))


def tier_by_task(trials: Iterable[Trial]) -> dict[str, str]:
    tiers: dict[str, str] = {}
    for trial in trials:
        if (tier := tiers.setdefault(trial.task, trial.tier)) != trial.tier:
            raise InputError(
                f"Task {trial.task!r} is in tier {tier!r} in one trial and {trial.tier!r} in another. "
                "Give each task one tier, or pass --tiers."
            )
    return tiers


def kind_of(trial: Trial) -> str:
    return (trial.strategy or "no strategy") + (", scripted" if trial.scripted else "")


def _can_gain(critic: CriticFigures) -> bool:
    return bool(critic.probes or critic.rescued or critic.lost)


def _summary(trials: Sequence[Trial]) -> Summary:
    names = in_tier_order(set(tier_by_task(trials).values()))
    by_tier = grouped(trials, lambda trial: trial.tier)
    scored = [trial for trial in trials if trial.scored]
    critic = critic_figures(scored)
    overall = rates_of(trials, _can_gain(critic))
    disagreements = sorted(
        (t.task, t.number, t.resolved) for t in scored if t.patch_resolved not in (None, t.resolved)
    )
    scripted = any(trial.scripted for trial in trials)
    return Summary(
        scripted=scripted,
        overall=overall,
        tiers={n: overall if len(names) == 1 else rates_of(by_tier[n], _can_gain(critic)) for n in names},
        excluded=overall.excluded,
        error_reasons=tally(trial.reason or "unknown" for trial in trials if trial.outcome == "error"),
        unscored_cost_usd=fsum(trial.cost_usd or 0 for trial in trials if not trial.scored),
        critic=critic,
        round_caps=round_caps(scored),
        patch_disagreements=[Disagreement(task, n, fork, not fork) for task, n, fork in disagreements],
        notes=[SCRIPTED] * scripted + _oddities(trials, scored),
    )


def _oddities(trials: Sequence[Trial], scored: Sequence[Trial]) -> list[str]:
    notes = []
    if bare := sum(trial.resolved and not trial.claims for trial in scored):
        notes.append(
            f"Resolved with no claim listed, so counted as passing at first claim: {count(bare, 'trial')}."
        )
    if both := {t.task for t in trials if t.outcome == "excluded"} & {t.task for t in scored}:
        notes.append(f"Excluded in some trials and scored in others: {count(len(both), 'task')}.")
    return notes
