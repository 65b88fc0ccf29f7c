"""What a strategy needs from a critic."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from probe_resume.pipeline.core.records import Event, Requirement
from probe_resume.pipeline.sandbox.interface import Snapshot


@dataclass(frozen=True)
class Verdict:
    accept: bool
    requirements: tuple[Requirement, ...]
    feedback: str  # all that the actor learns: what failed, why, and how it was checked
    score: float  # the chance of passing in the end; 0 or 1 from a critic that gave none


class Critic(Protocol):
    def probe(self, candidate: Snapshot, initial: Snapshot, trajectory: Sequence[Event]) -> Verdict | None:
        """Judge a state in forks that are gone when this returns. None: the critic gave no verdict."""
