"""What a strategy hands to grading."""

from dataclasses import dataclass, field

from probe_resume.pipeline.core.records import AuditedCheck, VerdictName
from probe_resume.pipeline.sandbox.interface import Resource, Snapshot


@dataclass
class Claim:
    state: Snapshot
    cost_usd: float | None  # the trial's totals when it was made
    seconds: float
    verdict: VerdictName = "none"
    probe_cost_usd: float | None = None
    probe_seconds: float | None = None
    probe_commands: int | None = None
    confidence: float | None = None
    checks: tuple[AuditedCheck, ...] = ()


@dataclass
class Episode(Resource):
    """The claims of one trial, in order. It owns their snapshots."""

    claims: list[Claim] = field(default_factory=list)
    # accepted, round_cap, no_verdict, out_of_time, out_of_money, refused, stalled, wrecked, ...
    stop: str = ""
    submitted: int | None = None  # index into claims; None: the last

    def close(self) -> None:
        for claim in self.claims:
            claim.state.close()
