"""Someone's own critic, written in Python and named as module:attribute."""

from collections.abc import Sequence
from dataclasses import dataclass

from probe_resume.pipeline.agents.actors.interface import GaveUp
from probe_resume.pipeline.agents.context import TrialContext
from probe_resume.pipeline.agents.critics.checks import ClaimChecks, with_whole_feedback
from probe_resume.pipeline.agents.critics.interface import Critic, DisposableFork, Verdict
from probe_resume.pipeline.agents.tools.console import Console
from probe_resume.pipeline.agents.user_code.job import MAX_STEPS, Job, UserShell, import_agent
from probe_resume.pipeline.agents.user_code.thread import UserThread
from probe_resume.pipeline.core.records import Event
from probe_resume.pipeline.sandbox.interface import (
    MAX_OUTPUT_BYTES,
    CommandResult,
    Resource,
    Snapshot,
    Wrecked,
)


class PythonCritic(Resource):
    def __init__(self, name: str, context: TrialContext) -> None:
        self._create = import_agent(name, "critic")
        self._context = context
        self._critic: Critic | None = None
        self._thread = UserThread(context.check_clock, MAX_STEPS, "critic")
        self._job = Job(context, self._thread, "critic")

    def probe(self, candidate: Snapshot, initial: Snapshot, trajectory: Sequence[Event]) -> Verdict | None:
        context, checks = self._context, ClaimChecks(self._context, candidate)
        self._job.trajectory = tuple(trajectory)
        self._job.earlier_checks = tuple(checks.rerun_earlier())

        def judge() -> Verdict:
            if self._critic is None:
                self._critic = self._create(self._job)
            verdict = self._critic.judge(
                UserShell(_ForkConsole(context, "critic", now, "candidate"), self._thread),
                UserShell(_ForkConsole(context, "critic", before, "initial"), self._thread),
            )
            if not isinstance(verdict, Verdict):
                raise TypeError(f"judge() must return a Verdict, not {type(verdict).__name__}")
            return verdict

        with DisposableFork(candidate) as now, DisposableFork(initial) as before:
            try:
                verdict = self._thread.run(judge)
            except GaveUp as reason:
                context.transcript.add("critic", "note", f"The critic gave no verdict: {reason}.")
                return None
        return with_whole_feedback(context, checks.run(verdict))

    def close(self) -> None:
        self._thread.close()


@dataclass(frozen=True)
class _ForkConsole(Console):
    """A critic may wreck its fork. That is a failed command, and not the end of the trial."""

    def run(self, command: str, timeout: float, max_output: int = MAX_OUTPUT_BYTES) -> CommandResult:
        try:
            return super().run(command, timeout, max_output)
        except Wrecked as wreck:
            return CommandResult(self.context.render("fork_wrecked", fork=self.fork, wreck=wreck), 126)
