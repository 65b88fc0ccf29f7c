"""Each request to a model, and its reply, stored so that a trial's record grows only with what is new.

A request mostly repeats an earlier one, so it refers to that one's messages. Exchanges are numbered from 0,
in the order of their transcript.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from os.path import commonprefix
from typing import Literal

from pydantic import JsonValue, NonNegativeInt

from probe_resume.pipeline.core.plain import Plain

ToolDefinition = dict[str, JsonValue]  # name, description and parameters
_SHORTEST_SHARED_TEXT = 100


class ChatCall(Plain):
    id: str
    name: str
    arguments: str  # as the model wrote them: not always JSON


class ChatMessage(Plain):
    """In one form for every API."""

    role: Literal["system", "user", "assistant", "tool"]
    text: str = ""
    reasoning: str = ""
    calls: tuple[ChatCall, ...] = ()
    call_id: str | None = None  # the call that a tool message answers


class _Repeated(Plain):
    """Messages of an earlier request."""

    exchange: NonNegativeInt
    start: NonNegativeInt
    stop: NonNegativeInt


class _Continued(Plain):
    """A message whose text begins as that of an earlier one does. Some agents keep their history in one."""

    exchange: NonNegativeInt
    place: NonNegativeInt
    characters: NonNegativeInt
    rest: ChatMessage


class StoredExchange(Plain):
    request: tuple[ChatMessage | _Repeated | _Continued, ...]
    tools: tuple[ToolDefinition, ...] | NonNegativeInt = ()  # or an earlier exchange that had the same
    reply: ChatMessage


@dataclass(frozen=True)
class Exchange:
    request: Sequence[ChatMessage]
    tools: Sequence[ToolDefinition]
    reply: ChatMessage


class Exchanges:
    """Those of one transcript so far."""

    def __init__(self) -> None:
        self._all: list[Exchange] = []
        self._latest: dict[ChatMessage, tuple[int, int]] = {}  # an exchange, and the place in its request
        self._with_tools: dict[str, int] = {}

    def to_store(self, exchange: Exchange) -> StoredExchange:
        parts: list[ChatMessage | _Repeated | _Continued] = []
        request, place = exchange.request, 0
        while place < len(request):
            if not (found := self._latest.get(request[place])):
                parts.append(self._as_continued(request[place], place))
                place += 1
                continue
            number, start = found
            earlier, stop = self._all[number].request, start
            while place < len(request) and stop < len(earlier) and request[place] == earlier[stop]:
                place, stop = place + 1, stop + 1
            parts.append(_Repeated(exchange=number, start=start, stop=stop))
        tools = tuple(exchange.tools)
        return StoredExchange(
            request=tuple(parts),
            tools=self._with_tools.get(json.dumps(tools), tools) if tools else (),
            reply=exchange.reply,
        )

    def add(self, stored: StoredExchange) -> Exchange:
        """The whole exchange. Raises IndexError where it refers to one that is missing."""
        request: list[ChatMessage] = []
        for part in stored.request:
            if isinstance(part, _Repeated):
                request += self._all[part.exchange].request[part.start : part.stop]
            elif isinstance(part, _Continued):
                start = self._all[part.exchange].request[part.place].text[: part.characters]
                request.append(part.rest.model_copy(update={"text": start + part.rest.text}))
            else:
                request.append(part)
        number = len(self._all)
        self._latest.update((request[place], (number, place)) for place in reversed(range(len(request))))
        if isinstance(stored.tools, int):
            tools = self._all[stored.tools].tools
        else:
            tools = stored.tools
            self._with_tools[json.dumps(tools)] = number
        self._all.append(Exchange(request, tools, stored.reply))
        return self._all[-1]

    def _as_continued(self, message: ChatMessage, place: int) -> ChatMessage | _Continued:
        last = self._all[-1].request if self._all else ()
        earlier = last[place].text if place < len(last) else ""
        shared = len(commonprefix([earlier, message.text]))  # noqa: RUF071 (these are no paths)
        if shared < _SHORTEST_SHARED_TEXT:
            return message
        rest = message.model_copy(update={"text": message.text[shared:]})
        return _Continued(exchange=len(self._all) - 1, place=place, characters=shared, rest=rest)
