"""A model as agents see it, whichever API is behind it."""

from collections.abc import Sequence
from typing import Any, Literal, Protocol

from pydantic import JsonValue

from probe_resume.pipeline.agents.meter import Meter, OutOfTime
from probe_resume.pipeline.agents.models.settings import ApiName
from probe_resume.pipeline.core.errors import HarnessFault
from probe_resume.pipeline.core.plain import Plain
from probe_resume.pipeline.core.records import Agent, Usage


class ContextOverflow(Exception):
    """The conversation is longer than the model takes."""


class Rejected(HarnessFault):
    """The provider will not take this request, for a reason that is not the batch's."""


class Tool(Plain):
    name: str
    description: str
    parameters: dict[str, JsonValue]  # a JSON schema


class ToolCall(Plain):
    id: str
    name: str
    arguments: str  # as the model wrote them: not always JSON


class Message(Plain):
    role: Literal["system", "user", "assistant", "tool"]
    text: str = ""
    calls: tuple[ToolCall, ...] = ()
    call_id: str | None = None  # the call that a tool message answers
    reasoning: str = ""  # what can be read of it, for the record; the API gets `native` back instead
    native: tuple[dict[str, JsonValue], ...] = ()  # what the API wants back as it was, such as reasoning


class Reply(Plain):
    message: Message
    usage: Usage
    refused: bool = False
    cut_off: bool = False


class Answer(Plain):
    """A reply, with the response that it was read from, for an agent that speaks the API itself."""

    reply: Reply
    body: str = ""
    streamed: bool = False


class TooLate(OutOfTime):
    """The answer was paid for, but came after the trial's time limit."""

    def __init__(self, answer: Answer) -> None:
        super().__init__(answer)
        self.answer = answer


class Model(Protocol):
    def reply(self, messages: Sequence[Message], tools: Sequence[Tool], meter: Meter, agent: Agent) -> Reply:
        """Get the next reply within the meter's limits, and charge every billed reply to `agent`.

        Raises OutOfTime, OutOfMoney, ContextOverflow, HarnessFault or BatchStopped.
        """

    def forward(self, api: ApiName, body: dict[str, Any], meter: Meter, agent: Agent) -> Answer:
        """The same, for a request that an agent wrote itself. It must have been screened."""
