"""The built-in actor: a model with a shell, which works until it claims to be done."""

from collections.abc import Sequence

from probe_resume.pipeline.agents.context import TrialContext
from probe_resume.pipeline.agents.conversation import Conversation
from probe_resume.pipeline.agents.tools.arguments import Bash, Keystrokes, Submit
from probe_resume.pipeline.agents.tools.console import Console
from probe_resume.pipeline.agents.tools.loop import Action, ToolLoop, action
from probe_resume.pipeline.agents.tools.terminal import type_and_look
from probe_resume.pipeline.sandbox.interface import Shell


class ModelActor:
    def __init__(self, context: TrialContext) -> None:
        self._conversation = brief_actor(context)

    def work(self, shell: Shell, feedback: str | None) -> str:
        if feedback is not None:
            self._conversation.tell(self._conversation.context.render("actor_resume", feedback=feedback))
        return actor_loop(self._conversation, shell).run().summary


def brief_actor(context: TrialContext) -> Conversation:
    return Conversation(context, "actor", context.render("actor_system"), [context.render("actor_task")])


def actor_loop(conversation: Conversation, shell: Shell, more: Sequence[Action] = ()) -> ToolLoop[Submit]:
    context = conversation.context
    console = Console(context, "actor", shell)
    actions = [action(context.tool("bash"), Bash, lambda call: console.bash(call.command))]
    if context.settings.terminal:
        actions.append(
            action(context.tool("terminal"), Keystrokes, lambda call: type_and_look(console, call))
        )
    return ToolLoop(conversation, [*actions, *more], context.tool("submit"), Submit)
