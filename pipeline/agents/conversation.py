"""An agent's messages. They only grow at the end, so that prompt caching works, until they overflow."""

import json
from collections.abc import Iterable, Sequence
from copy import copy
from typing import Self

from probe_resume.pipeline.agents.context import TrialContext
from probe_resume.pipeline.agents.models.interface import ContextOverflow, Message, Reply, Tool, ToolCall
from probe_resume.pipeline.agents.shortening import shorten, shorter_if_rejected, size
from probe_resume.pipeline.agents.tools.arguments import MAX_ARGUMENTS
from probe_resume.pipeline.core.errors import HarnessFault
from probe_resume.pipeline.core.records import Agent
from probe_resume.pipeline.core.text import storable

# More than any model takes. An endpoint that drops the excess in silence never reports an overflow.
MAX_CHARACTERS = 8_000_000


class Conversation:
    def __init__(self, context: TrialContext, agent: Agent, system: str, briefings: Iterable[str]) -> None:
        """`briefings` are ever shorter forms of the first user message; an overflow moves to the next."""
        self.context = context
        self.agent: Agent = agent
        self._briefings = iter(briefings)
        self._system = Message(role="system", text=system)
        self._briefing = Message(role="user", text=next(self._briefings))
        self._history: list[Message] = []
        context.transcript.add(agent, "prompt", system)
        context.transcript.add(agent, "prompt", self._briefing.text)

    def branch(self) -> Self:
        twin = copy(self)
        twin._history = list(self._history)
        return twin

    def remember(self, messages: Iterable[Message]) -> None:
        """Go on from turns that were taken, and recorded, elsewhere."""
        self._history += messages

    def tell(self, text: str) -> None:
        self._history.append(Message(role="user", text=text))
        self.context.transcript.add(self.agent, "prompt", text)

    def answer(self, call: ToolCall, text: str) -> None:
        self._history.append(Message(role="tool", text=text, call_id=call.id))

    def ask(self, tools: Sequence[Tool]) -> Reply:
        if news := self.context.news_for(self.agent):
            self.tell(news)
        while size(self._history) > MAX_CHARACTERS and self._make_room():
            pass
        reply = shorter_if_rejected(
            lambda: self._ask_within_context(tools), self._make_room, bool(self._history)
        )
        said = reply.message
        if said.text or said.calls:  # endpoints refuse an empty message
            sendable = {"text": storable(said.text), "calls": tuple(map(_sendable, said.calls))}
            self._history.append(said.model_copy(update=sendable))
        return reply

    def _ask_within_context(self, tools: Sequence[Tool]) -> Reply:
        while True:
            try:
                return self.context.ask(self.agent, [self._system, self._briefing, *self._history], tools)
            except ContextOverflow as overflow:
                if not self._make_room():  # nothing that the agent did is left in it
                    raise HarnessFault(f"The task alone is too long for the model. {overflow}") from None

    def _make_room(self) -> bool:
        ways = [self._shorten_history, self._shorten_briefing]
        if len(self._briefing.text) > size(self._history):
            ways.reverse()
        if not any(way() for way in ways):
            return False
        self.context.transcript.add(self.agent, "note", "The context overflowed; old output was shortened.")
        return True

    def _shorten_history(self) -> bool:
        before = size(self._history)
        self._history = shorten(self._history)
        return size(self._history) < before

    def _shorten_briefing(self) -> bool:
        if shorter := next(self._briefings, None):
            self._briefing = Message(role="user", text=shorter)
        return shorter is not None


def _sendable(call: ToolCall) -> ToolCall:
    """Some servers parse every earlier call, and would refuse the conversation for one that is broken."""
    try:
        value = json.loads(call.arguments, strict=False) if len(call.arguments) <= MAX_ARGUMENTS else {}
        arguments = json.dumps(value if isinstance(value, dict) else {}, ensure_ascii=False)
    except (ValueError, RecursionError):
        arguments = "{}"
    return ToolCall(id=call.id, name=storable(call.name), arguments=storable(arguments))
