"""The steps that strategies are made of, each of which keeps the result and the transcript in step."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, field, replace

from probe_resume.pipeline.agents.actors.choose import open_actor
from probe_resume.pipeline.agents.actors.interface import Actor, GaveUp
from probe_resume.pipeline.agents.context import TrialContext
from probe_resume.pipeline.agents.critics.choose import open_critic
from probe_resume.pipeline.agents.critics.interface import TrialCritic, Verdict
from probe_resume.pipeline.agents.critics.trajectory import trajectory_of
from probe_resume.pipeline.agents.meter import OutOfBudget, OutOfTime
from probe_resume.pipeline.core.phases import phase
from probe_resume.pipeline.core.records import AuditedCheck, ClaimResult, Event, VerdictName
from probe_resume.pipeline.sandbox.interface import CannotKeep, Resource, Sandbox, Snapshot, Wrecked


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

    def ungraded_result(self) -> ClaimResult:
        """It has each of these fields but the state."""
        return ClaimResult.model_validate(vars(self) | {"resolved": False})


@dataclass
class SearchResult(Resource):
    """The claims of one trial, in order. It owns their snapshots."""

    claims: list[Claim] = field(default_factory=list)
    # accepted, round_cap, no_verdict, out_of_time, out_of_money, refused, stalled, wrecked, ...
    stop: str = ""
    submitted: int | None = None  # index into claims; None: the last
    left: Snapshot | None = None  # the state in which the actor was stopped, if it made no claim

    def discard_left(self) -> None:
        if self.left:
            self.left.close()
        self.left = None

    def close(self) -> None:
        self.discard_left()
        for claim in self.claims:
            claim.state.close()


@dataclass(frozen=True)
class Search:
    """What a strategy is given. A strategy is a function of it that returns why it ended."""

    context: TrialContext
    initial: Snapshot
    result: SearchResult

    @contextmanager
    def open_actor(self, sandbox: Sandbox, statement: str | None = None) -> Iterator[Actor]:
        """A new actor, which is given `statement` in place of the task's."""
        context = self.context if statement is None else replace(self.context, statement=statement)
        with self.keeping_what_is_left(lambda: sandbox), open_actor(context, sandbox) as actor:
            yield actor

    @contextmanager
    def keeping_what_is_left(self, sandbox: Callable[[], Sandbox]) -> Iterator[None]:
        """If the actor is stopped in here before any claim, keep the state of the sandbox that it is then in.

        That state is graded for `verifier_passed`, and changes no outcome.
        """
        try:
            yield
        except (OutOfTime, OutOfBudget, GaveUp):
            if not self.result.claims:
                self.result.discard_left()
                with suppress(Wrecked, CannotKeep), self.context.meter.paused():
                    self.result.left = sandbox().snapshot()
            raise

    def open_critic(self) -> AbstractContextManager[TrialCritic | None]:
        return open_critic(self.context)

    def submit(self, claim: Claim) -> None:
        """Have this claim count, rather than the last."""
        self.result.submitted = next(n for n, each in enumerate(self.result.claims) if each is claim)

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
        self.result.claims.append(claim)
        self.context.transcript.add("actor", "claim", summary)
        return claim

    def trajectory(self, since: int = 0) -> list[Event]:
        return trajectory_of(self.context.transcript.events[since:])

    def probe(self, critic: TrialCritic, claim: Claim, trajectory: Sequence[Event]) -> Verdict | None:
        meter, transcript = self.context.meter, self.context.transcript
        began, spent, first = meter.seconds, meter.usage["critic"].cost_usd, len(transcript.events)
        transcript.turn = "critic"
        try:
            with phase(f"critic's round {transcript.round}"):
                verdict = critic.probe(claim.state, self.initial, trajectory)
        finally:  # a probe that the clock cuts short was still paid for
            transcript.turn = "actor"
            total = meter.usage["critic"].cost_usd
            claim.probe_cost_usd = None if total is None or spent is None else total - spent
            claim.probe_seconds = meter.seconds - began
            claim.probe_commands = sum(event.kind == "command" for event in transcript.events[first:])
        if verdict is None:
            transcript.add("critic", "verdict", verdict="none")
        else:
            claim.verdict = "accept" if verdict.accept else "reject"
            claim.confidence, claim.checks = verdict.confidence, verdict.checks
            found = verdict.requirements
            transcript.add("critic", "verdict", verdict.feedback, verdict=claim.verdict, requirements=found)
        return verdict
