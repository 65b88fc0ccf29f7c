"""The steps that strategies are made of, each of which keeps the episode and the transcript in step."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from probe_resume.pipeline.agents.context import TrialContext
from probe_resume.pipeline.agents.critic_interface import Critic, Verdict
from probe_resume.pipeline.agents.trajectory import trajectory_of
from probe_resume.pipeline.core.phases import phase
from probe_resume.pipeline.core.records import Event
from probe_resume.pipeline.sandbox.interface import Sandbox, Snapshot
from probe_resume.pipeline.strategies.episode import Claim, Episode


@dataclass(frozen=True)
class Search:
    context: TrialContext
    initial: Snapshot
    episode: Episode

    def rounds(self) -> Iterator[int]:
        for number in range(1, self.context.settings.max_rounds + 1):
            self.context.transcript.round = number
            self.context.meter.check()
            yield number

    def claim(self, sandbox: Sandbox, summary: str) -> Claim:
        """Keep the state that the actor says is done."""
        meter = self.context.meter
        seconds = meter.seconds
        claim = Claim(sandbox.snapshot(), meter.cost_usd, seconds)
        self.episode.claims.append(claim)
        self.context.transcript.add("actor", "claim", summary)
        return claim

    def trajectory(self, since: int = 0) -> list[Event]:
        return trajectory_of(self.context.transcript.events[since:])

    def probe(self, critic: Critic, claim: Claim, trajectory: Sequence[Event]) -> Verdict | None:
        meter, transcript = self.context.meter, self.context.transcript
        began, spent, first = meter.seconds, meter.usage["critic"].cost_usd, len(transcript.events)
        try:
            with phase(f"critic's round {transcript.round}"):
                verdict = critic.probe(claim.state, self.initial, trajectory)
        finally:  # a probe that the clock cuts short was still paid for
            total = meter.usage["critic"].cost_usd
            claim.probe_cost_usd = None if total is None or spent is None else total - spent
            claim.probe_seconds = meter.seconds - began
            claim.probe_commands = sum(event.kind == "command" for event in transcript.events[first:])
        if verdict is None:
            transcript.add("critic", "verdict", verdict="none")
        else:
            claim.verdict = "accept" if verdict.accept else "reject"
            found = verdict.requirements
            transcript.add("critic", "verdict", verdict.feedback, verdict=claim.verdict, requirements=found)
        return verdict
