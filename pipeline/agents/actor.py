"""The built-in actor: a model with a shell, which works until it claims to be done."""

from collections.abc import Sequence

from probe_resume.pipeline.agents.console import Console
from probe_resume.pipeline.agents.context import TrialContext
from probe_resume.pipeline.agents.conversation import Conversation
from probe_resume.pipeline.agents.prompts import render
from probe_resume.pipeline.agents.terminal import type_and_look
from probe_resume.pipeline.agents.tool_loop import Action, ToolLoop, action
from probe_resume.pipeline.agents.tools import Bash, Keystrokes, Submit, describe
from probe_resume.pipeline.sandbox.interface import Shell


class ModelActor:
    def __init__(self, context: TrialContext) -> None:
        self._conversation = brief_actor(context)

    def work(self, shell: Shell, feedback: str | None) -> str:
        if feedback is not None:
            seconds_left = self._conversation.context.meter.seconds_left
            self._conversation.tell(render("actor_resume", feedback=feedback, seconds_left=seconds_left))
        return actor_loop(self._conversation, shell).run().summary


def brief_actor(context: TrialContext) -> Conversation:
    system = render("actor_system", settings=context.settings)
    task = render(
        "actor_task",
        statement=context.statement,
        workdir=context.workdir,
        seconds_left=context.meter.seconds_left,
    )
    return Conversation(context, "actor", system, [task])


def actor_loop(conversation: Conversation, shell: Shell, more: Sequence[Action] = ()) -> ToolLoop[Submit]:
    console = Console(conversation.context, "actor", shell)
    actions = [action(describe("bash"), Bash, lambda call: console.bash(call.command))]
    if conversation.context.settings.terminal:
        actions.append(action(describe("terminal"), Keystrokes, lambda call: type_and_look(console, call)))
    return ToolLoop(conversation, [*actions, *more], describe("submit"), Submit)
