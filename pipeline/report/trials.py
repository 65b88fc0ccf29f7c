"""A result cut down to what reports need, so that 100,000 of them fit in little memory."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path
from sys import intern
from typing import NamedTuple, TypeVar

from probe_resume.pipeline.core.records import Outcome, Result, VerdictName

Key = TypeVar("Key")


class Claim(NamedTuple):
    verdict: VerdictName
    resolved: bool
    cost_usd: float | None
    seconds: float | None
    probe_cost_usd: float | None
    probe_seconds: float | None
    probe_commands: int | None


class Trial(NamedTuple):
    task: str
    model: str
    number: int
    tier: str
    outcome: Outcome
    reason: str | None
    detail: str | None
    cost_usd: float | None
    seconds: float | None
    claims: tuple[Claim, ...]
    submitted: int | None
    patch_resolved: bool | None
    stop: str | None
    strategy: str | None
    scripted: bool
    folder: str | None  # as the file gave it: not yet known to lie inside the run folder
    run: Path | None

    @property
    def scored(self) -> bool:
        return self.outcome in ("resolved", "unresolved")

    @property
    def resolved(self) -> bool:
        return self.outcome == "resolved"

    @property
    def first_resolved(self) -> bool:
        # With no claim a trial is unresolved. A file that says otherwise has left its claims out,
        # and that must not be read as a gain.
        return self.claims[0].resolved if self.claims else self.resolved


def trial_of(result: Result, run: Path | None = None) -> Trial:
    claims = tuple(
        Claim(
            c.verdict, c.resolved, c.cost_usd, c.seconds, c.probe_cost_usd, c.probe_seconds, c.probe_commands
        )
        for c in result.claims
    )
    return Trial(
        task=intern(result.instance_id),
        model=result.model,
        number=result.trial,
        tier=result.tier,
        outcome=result.outcome,
        reason=result.reason,
        detail=result.detail,
        cost_usd=result.cost_usd,
        seconds=result.seconds,
        claims=claims,
        submitted=result.submitted,
        patch_resolved=result.patch_resolved,
        stop=result.stop,
        strategy=result.strategy,
        scripted=result.scripted,
        folder=result.folder,
        run=run,
    )


def grouped(trials: Iterable[Trial], key: Callable[[Trial], Key]) -> dict[Key, list[Trial]]:
    groups = defaultdict(list)
    for trial in trials:
        groups[key(trial)].append(trial)
    return dict(groups)


class TaskCounter:
    """Counts by task without a list for each, which at 100,000 tasks is most of a report's time."""

    def __init__(self, trials: Iterable[Trial]) -> None:
        self.sizes = Counter(trial.task for trial in trials)

    def count(self, passing: Iterable[Trial]) -> list[tuple[int, int]]:
        """For each task, in a fixed order: how many of its trials are in `passing`, and how many it has."""
        passes = Counter(trial.task for trial in passing)
        return [(passes.get(task, 0), size) for task, size in self.sizes.items()]


def in_tier_order(tiers: Iterable[str]) -> list[str]:
    usual = ["easy", "medium", "hard"]
    return sorted(tiers, key=lambda tier: (usual.index(tier) if tier in usual else len(usual), tier))
