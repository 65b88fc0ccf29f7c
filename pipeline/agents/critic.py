"""The model critic: it lists the task's requirements, checks each in forks, and gives a verdict."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack

from probe_resume.pipeline.agents.actor_interface import GaveUp
from probe_resume.pipeline.agents.console import Console, ForkName
from probe_resume.pipeline.agents.context import TrialContext
from probe_resume.pipeline.agents.conversation import Conversation
from probe_resume.pipeline.agents.critic_interface import Verdict
from probe_resume.pipeline.agents.forks import DisposableFork
from probe_resume.pipeline.agents.prompts import render
from probe_resume.pipeline.agents.terminal import type_and_look
from probe_resume.pipeline.agents.tool_loop import Action, ToolLoop, action
from probe_resume.pipeline.agents.tools import BadCall, ForkBash, ForkKeystrokes, Judgement, describe
from probe_resume.pipeline.agents.trajectory import as_data, views
from probe_resume.pipeline.core.records import Event, Requirement
from probe_resume.pipeline.core.text import clip
from probe_resume.pipeline.sandbox.interface import Snapshot, Wrecked

MAX_FEEDBACK = 24_000  # characters; a wordy critic must not push the actor out of its context
FORKS: Mapping[str, tuple[ForkName, ...]] = {
    "act+s0": ("candidate", "initial"),
    "act": ("candidate",),
    "read": ("candidate",),
    "traj": (),
}


class ModelCritic:
    def __init__(self, context: TrialContext, scored: bool = False) -> None:
        """With `scored`, it is also asked for the chance that the work, finished or not, ends well."""
        self._context = context
        self._access = context.settings.access
        self._scored = scored
        self._earlier: tuple[Requirement, ...] = ()

    def probe(self, candidate: Snapshot, initial: Snapshot, trajectory: Sequence[Event]) -> Verdict | None:
        states = {"candidate": candidate, "initial": initial}
        with ExitStack() as stack:
            consoles = {}
            for name in FORKS[self._access]:
                fork = stack.enter_context(DisposableFork(states[name], read_only=self._access == "read"))
                consoles[name] = Console(self._context, "critic", fork, name)
            conversation = self._brief(candidate, trajectory)
            ending = describe("verdict", scored=self._scored)
            try:
                call = ToolLoop(conversation, self._actions(consoles), ending, Judgement).run()
            except GaveUp as reason:
                self._context.transcript.add("critic", "note", f"The critic gave no verdict: {reason}.")
                return None
        self._earlier = tuple(Requirement(**finding.model_dump()) for finding in call.requirements)
        feedback = clip(render("feedback", feedback=call.feedback, requirements=self._earlier), MAX_FEEDBACK)
        score = float(call.accept) if call.score is None else call.score
        return Verdict(call.accept, self._earlier, call.feedback if call.accept else feedback, score)

    def _brief(self, candidate: Snapshot, trajectory: Sequence[Event]) -> Conversation:
        context = self._context
        system = render("critic_system", settings=context.settings, scored=self._scored)
        briefings = (
            render(
                "critic_task",
                statement=context.statement,
                workdir=context.workdir,
                trajectory=view,
                claimed=bool(trajectory) and trajectory[-1].kind == "claim",
                earlier=self._earlier,
                forks=FORKS[self._access],
                lost_processes=[as_data(command[:300]) for command in candidate.lost_processes],
                seconds_left=context.meter.seconds_left,
            )
            for view in views(trajectory)
        )
        return Conversation(context, "critic", system, briefings)

    def _actions(self, consoles: Mapping[ForkName, Console]) -> list[Action]:
        def within(fork: ForkName, use: Callable[[Console], str]) -> str:
            if fork not in consoles:
                raise BadCall(f"you have no fork of the {fork} state")
            try:
                return use(consoles[fork])
            except Wrecked as wreck:
                return render("fork_wrecked", fork=fork, wreck=wreck)

        def bash(call: ForkBash) -> str:
            return within(call.fork, lambda console: console.bash(call.command))

        def terminal(call: ForkKeystrokes) -> str:
            return within(call.fork, lambda console: type_and_look(console, call))

        if not consoles:
            return []
        actions = [action(describe("fork_bash", tuple(consoles)), ForkBash, bash)]
        if self._context.settings.terminal:
            actions.append(action(describe("fork_terminal", tuple(consoles)), ForkKeystrokes, terminal))
        return actions
