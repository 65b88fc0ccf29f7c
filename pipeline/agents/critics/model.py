"""The model critic: it lists the task's requirements, checks each in forks, and gives a verdict."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress

from probe_resume.pipeline.agents.actors.interface import GaveUp
from probe_resume.pipeline.agents.context import TrialContext
from probe_resume.pipeline.agents.conversation import Conversation
from probe_resume.pipeline.agents.critics.checks import ClaimChecks, earlier_verdicts, with_whole_feedback
from probe_resume.pipeline.agents.critics.interface import DisposableFork, Verdict
from probe_resume.pipeline.agents.critics.trajectory import as_data, views
from probe_resume.pipeline.agents.meter import OutOfBudget, OutOfTime
from probe_resume.pipeline.agents.tools.arguments import (
    BadCall,
    ForkBash,
    ForkKeystrokes,
    ForkName,
    Judgement,
)
from probe_resume.pipeline.agents.tools.console import Console
from probe_resume.pipeline.agents.tools.loop import Action, ToolLoop, action
from probe_resume.pipeline.agents.tools.terminal import type_and_look
from probe_resume.pipeline.core.records import AuditedCheck, Event, Requirement
from probe_resume.pipeline.sandbox.interface import Snapshot, Wrecked

FORKS: Mapping[str, tuple[ForkName, ...]] = {
    "act+s0": ("candidate", "initial"),
    "act": ("candidate",),
    "read": ("candidate",),
    "traj": (),
}


class ModelCritic:
    def __init__(self, context: TrialContext, scored: bool = False) -> None:
        """With `scored`, it judges one state by itself, for the chance that the work ends well."""
        self._context = context
        self._access = context.settings.access
        self._scored = scored
        # A check would let the weaker critics run code after all.
        self._gives_checks = self._access in ("act+s0", "act") and not scored

    def probe(self, candidate: Snapshot, initial: Snapshot, trajectory: Sequence[Event]) -> Verdict | None:
        context, states = self._context, {"candidate": candidate, "initial": initial}
        checks = ClaimChecks(context, candidate)
        rerun = checks.rerun_earlier()
        with ExitStack() as stack:
            consoles = {}
            for name in FORKS[self._access]:
                fork = stack.enter_context(DisposableFork(states[name], read_only=self._access == "read"))
                consoles[name] = Console(context, "critic", fork, name)
            conversation = self._brief(candidate, trajectory, rerun)

            def ask() -> Verdict:
                ending = context.tool("verdict", scored=self._scored, checks=self._gives_checks)
                call = ToolLoop(conversation, self._actions(consoles), ending, Judgement).run()
                return checks.run(self._verdict(call, rerun))

            try:
                verdict = ask()
            except GaveUp as reason:
                context.transcript.add("critic", "note", f"The critic gave no verdict: {reason}.")
                return None
            if passed := [each for each in verdict.checks if not each.fails_on_claim]:
                conversation.tell(context.render("checks_passed", checks=passed))
                with suppress(GaveUp, OutOfTime, OutOfBudget):  # then the first verdict stands
                    verdict = ask()
        return with_whole_feedback(context, verdict)

    def _verdict(self, call: Judgement, rerun: Sequence[AuditedCheck]) -> Verdict:
        still_failing = {each.requirement: each.script for each in rerun if each.fails_on_claim}
        found = []
        for each in call.requirements:
            check = each.check or still_failing.get(each.requirement)
            kept = check if self._gives_checks and not each.met else None
            found.append(Requirement(**each.model_dump(exclude={"check"}), check=kept))
        return Verdict(call.accept, call.feedback, tuple(found), call.confidence)

    def _brief(
        self, candidate: Snapshot, trajectory: Sequence[Event], rerun: Sequence[AuditedCheck]
    ) -> Conversation:
        context = self._context
        earlier = [] if self._scored else earlier_verdicts(context)
        system = context.render("critic_system", scored=self._scored, checks=self._gives_checks)
        results = [as_data(context.render("check_result", check=each)) for each in rerun]
        briefings = (
            context.render(
                "critic_task",
                trajectory=view,
                claimed=bool(trajectory) and trajectory[-1].kind == "claim",
                earlier=earlier[-1].requirements if earlier else (),
                check_results=results,
                forks=FORKS[self._access],
                lost_processes=[as_data(command[:300]) for command in candidate.lost_processes],
            )
            for view in views(trajectory)
        )
        return Conversation(context, "critic", system, briefings)

    def _actions(self, consoles: Mapping[ForkName, Console]) -> list[Action]:
        context = self._context

        def within(fork: ForkName, use: Callable[[Console], str]) -> str:
            if fork not in consoles:
                raise BadCall(f"you have no fork of the {fork} state")
            try:
                return use(consoles[fork])
            except Wrecked as wreck:
                return context.render("fork_wrecked", fork=fork, wreck=wreck)

        def bash(call: ForkBash) -> str:
            def run(console: Console) -> str:
                return console.bash(call.command)

            if call.fork != "both":
                return within(call.fork, run)
            if "initial" not in consoles:
                raise BadCall("you have no fork of the initial state")
            return context.render("both_forks", **{fork: within(fork, run) for fork in consoles})

        def terminal(call: ForkKeystrokes) -> str:
            return within(call.fork, lambda console: type_and_look(console, call))

        if not consoles:
            return []
        actions = [action(context.tool("fork_bash", forks=tuple(consoles)), ForkBash, bash)]
        if context.settings.terminal:
            tool = context.tool("fork_terminal", forks=tuple(consoles))
            actions.append(action(tool, ForkKeystrokes, terminal))
        return actions
