"""Ask a model, carry out its calls, and go on until it calls the tool that ends its work."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic

from probe_resume.pipeline.agents.actors.interface import GaveUp
from probe_resume.pipeline.agents.conversation import Conversation
from probe_resume.pipeline.agents.models.interface import Tool, ToolCall
from probe_resume.pipeline.agents.tools.arguments import A, BadCall, parse
from probe_resume.pipeline.core.text import clip

MAX_IDLE_REPLIES = 8  # in a row, with no call that could be carried out
MAX_CALLS = 2_000  # towards one claim or verdict; it bounds the memory that an endless cheap loop takes


@dataclass(frozen=True)
class Action:
    tool: Tool
    perform: Callable[[str], str]  # from the arguments as written to the answer; may raise BadCall


def action(tool: Tool, kind: type[A], perform: Callable[[A], str]) -> Action:
    return Action(tool, lambda written: perform(parse(kind, written)))


class ToolLoop(Generic[A]):
    def __init__(
        self, conversation: Conversation, actions: Sequence[Action], ending: Tool, kind: type[A]
    ) -> None:
        self._conversation = conversation
        self._actions = {each.tool.name: each for each in (*actions, action(ending, kind, self._end))}
        self._ending = ending
        self._result: A | None = None
        self._idle_replies = 0
        self._calls = 0

    def run(self) -> A:
        """The arguments of the ending call. Raises GaveUp where the model refuses or gets nowhere."""
        while (result := self.turn()) is None:
            pass
        return result

    def turn(self) -> A | None:
        """One reply, with an answer to each of its calls."""
        if self._idle_replies >= MAX_IDLE_REPLIES:
            raise GaveUp("stalled")
        reply = self._conversation.ask([each.tool for each in self._actions.values()])
        if reply.refused:
            raise GaveUp("refused")
        self._idle_replies += 1
        calls = reply.message.calls
        for call in calls:
            # A server may close the JSON of a call that was cut off, and half a command can do harm.
            self._conversation.answer(call, self._answer(call, cut_off=reply.cut_off and call is calls[-1]))
        if not calls:
            nudge = self._conversation.context.render(
                "nudge", ending=self._ending.name, cut_off=reply.cut_off
            )
            self._conversation.tell(nudge)
        return self._result

    def _answer(self, call: ToolCall, cut_off: bool) -> str:
        self._calls += 1
        if self._calls > MAX_CALLS:
            raise GaveUp("call_cap")
        context = self._conversation.context
        context.check_clock()
        try:
            if self._result is not None:
                raise BadCall(f"it came after {self._ending.name}")
            if cut_off:
                raise BadCall("the reply was cut off at the length limit; do the work in smaller pieces")
            if call.name not in self._actions:
                raise BadCall(f"there is no such tool; the tools are {', '.join(self._actions)}")
            answer = self._actions[call.name].perform(call.arguments)
        except BadCall as fault:
            answer = context.render("bad_call", fault=fault)
            written = clip(f"{call.name} {call.arguments}", 2000)
            context.transcript.add(self._conversation.agent, "note", f"{written}\n{answer}")
        else:
            self._idle_replies = 0
        return answer

    def _end(self, arguments: A) -> str:
        self._result = arguments
        return "Received."
