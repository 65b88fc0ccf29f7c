"""Pass rates, cost and time of one tier, or of all tasks."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from math import comb, fsum

from probe_resume.pipeline.report.bootstrap import Estimate, estimate, estimate_change
from probe_resume.pipeline.report.figures import count, percent
from probe_resume.pipeline.report.trials import TaskCounter, Trial


@dataclass(frozen=True)
class Spend:
    """Dollars or seconds of the scored trials. One unknown amount makes the totals unknown."""

    total: float | None
    per_trial: float | None
    per_resolved: float | None  # the total, failures included, over the resolved trials
    known_total: float | None
    unknown_trials: int


@dataclass(frozen=True)
class PassAtK:
    k: int
    rate: float
    tasks: int  # those with at least k scored trials


@dataclass(frozen=True)
class Rates:
    tasks: int  # with a scored trial
    trials: int  # scored: resolved or unresolved
    errors: int
    first_claim: Estimate
    submitted: Estimate
    gain: Estimate
    resolved: int
    no_claim: int
    excluded: dict[str, int]  # trials, by reason
    excluded_tasks: dict[str, int]
    submitted_if_errors_failed: float | None
    patch_only: Estimate | None  # None unless every scored trial with a claim was regraded
    pass_at_k: list[PassAtK]
    cost_usd: Spend
    seconds: Spend
    notes: list[str]


def rates_of(trials: Sequence[Trial], can_gain: bool) -> Rates:
    scored = [trial for trial in trials if trial.scored]
    tasks = TaskCounter(scored)
    first = tasks.count(trial for trial in scored if trial.first_resolved)
    last = tasks.count(trial for trial in scored if trial.resolved)
    gains = [(after - before, n) for (before, n), (after, _) in zip(first, last, strict=True)]
    submitted, pass_at_k = estimate(last), _pass_at_k(last)
    gain = estimate_change(gains) if can_gain or not scored else Estimate(0.0, 0.0, 0.0)
    resolved = sum(passes for passes, _ in last)
    errors = sum(trial.outcome == "error" for trial in trials)
    excluded = [(t.reason or "unknown", t.task) for t in trials if t.outcome == "excluded"]

    notes = [] if scored else ["No trial was scored, so there is no rate."]
    if can_gain:
        notes += about_change("gain", gain)
    if len(sizes := set(tasks.sizes.values())) > 1:
        notes.append(
            f"Tasks have {min(sizes)} to {count(max(sizes), 'scored trial')}, and each trial counts once. "
            f"With each task counting once, the submitted rate is {percent(pass_at_k[0].rate)}."
        )
    return Rates(
        tasks=len(last),
        trials=len(scored),
        errors=errors,
        first_claim=estimate(first),
        submitted=submitted,
        gain=gain,
        resolved=resolved,
        no_claim=sum(not trial.claims and not trial.resolved for trial in scored),
        excluded=tally(reason for reason, _ in excluded),
        excluded_tasks=tally(reason for reason, _ in set(excluded)),
        submitted_if_errors_failed=share(resolved, len(scored) + errors),
        patch_only=_patch_only(scored, tasks),
        pass_at_k=pass_at_k,
        cost_usd=_spend([trial.cost_usd for trial in scored], resolved),
        seconds=_spend([trial.seconds for trial in scored], resolved),
        notes=notes,
    )


def about_change(name: str, change: Estimate) -> list[str]:
    spans_zero = change.low is not None and change.high is not None and change.low <= 0 <= change.high
    return [f"The {name} cannot be told from zero: its interval spans zero."] * spans_zero


def share(part: float, whole: int) -> float | None:
    return part / whole if whole else None


def tally(names: Iterable[str]) -> dict[str, int]:
    return dict(sorted(Counter(names).items()))


def mean_if_known(amounts: Sequence[float | None]) -> float | None:
    known = [amount for amount in amounts if amount is not None]
    return share(fsum(known), len(known)) if len(known) == len(amounts) else None


def _spend(amounts: Sequence[float | None], resolved: int) -> Spend:
    known = [amount for amount in amounts if amount is not None]
    unknown = len(amounts) - len(known)
    total = fsum(known)
    if unknown or not known:
        return Spend(None, None, None, total if known else None, unknown)
    return Spend(total, total / len(known), share(total, resolved), total, 0)


def _pass_at_k(tasks: Sequence[tuple[int, int]]) -> list[PassAtK]:
    """The chance that k of a task's trials, drawn without replacement, hold a pass."""
    kinds = Counter(tasks)
    most = max((trials for _, trials in kinds), default=0)
    rows = []
    for k in sorted({*range(1, 11), 20, 50, 100, most}):
        if 1 <= k <= most:
            enough = [(passes, n, times) for (passes, n), times in kinds.items() if n >= k]
            total = fsum(times * (1 - comb(n - passes, k) / comb(n, k)) for passes, n, times in enough)
            size = sum(times for _, _, times in enough)
            rows.append(PassAtK(k, total / size, size))
    return rows


def _patch_only(scored: Sequence[Trial], tasks: TaskCounter) -> Estimate | None:
    # A trial with no claim has no patch: it fails here too, so that both rates share a denominator.
    regraded = [t.patch_resolved is not None for t in scored if t.claims or t.resolved]
    if not regraded or not all(regraded):
        return None
    return estimate(tasks.count(trial for trial in scored if trial.patch_resolved))
