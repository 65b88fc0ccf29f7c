"""A transcript's exchanges with a model, each joined to the one whose conversation it continues."""

import json
from collections import defaultdict
from collections.abc import Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass

from pydantic import JsonValue
from pydantic_core import from_json

from probe_resume.pipeline.core.exchanges import ChatMessage, Exchange, Exchanges
from probe_resume.pipeline.core.records import Event


@dataclass(frozen=True, eq=False)
class Turn:
    exchange: Exchange
    parent: "Turn | None"  # its request and its reply begin this request, and it had the same tools
    is_repeat: bool  # the same request was made before, as by another branch of a search

    @property
    def added(self) -> Sequence[ChatMessage]:
        """What the request has after its parent's reply."""
        return self.exchange.request[len(self.parent.exchange.request) + 1 if self.parent else 0 :]

    def lineage(self) -> "list[Turn]":
        turns = [self]
        while parent := turns[-1].parent:
            turns.append(parent)
        return turns[::-1]


def turns_of(events: Sequence[Event]) -> dict[int, Turn]:
    """By the place of the reply's event. Raises IndexError where an exchange is missing."""
    exchanges, turns = Exchanges(), {}
    beginnings: dict[Hashable, int] = {}  # a number for each distinct beginning of a conversation
    ending_at: dict[int, list[Turn]] = defaultdict(list)
    asked: set[int] = set()

    def after(beginning: Hashable, message: ChatMessage) -> int:
        return beginnings.setdefault((beginning, _as_sent_back(message)), len(beginnings))

    for place, event in enumerate(events):
        if not event.exchange:
            continue
        exchange, parent = exchanges.add(event.exchange), None
        beginning = beginnings.setdefault((event.agent, json.dumps(exchange.tools)), len(beginnings))
        for message in exchange.request:
            if candidates := ending_at.get(beginning := after(beginning, message)):
                parent = _closest(candidates, message)
        turns[place] = Turn(exchange, parent, beginning in asked)
        asked.add(beginning)
        ending_at[after(beginning, exchange.reply)].append(turns[place])
    return turns


def json_object(text: str) -> dict[str, JsonValue] | None:
    with suppress(ValueError):
        if isinstance(value := from_json(text or "{}", allow_inf_nan=False), dict):
            return value
    return None


def _as_sent_back(message: ChatMessage) -> Hashable:
    """Agents send a reply back without its reasoning, or with its arguments spelt anew."""
    if message.role != "assistant":
        return message
    return frozenset(call.id for call in message.calls) or "".join(message.text.split())


def _closest(candidates: list[Turn], sent_back: ChatMessage) -> Turn:
    """Some servers give every call the same id, so replies to one request may differ only in content."""

    def content(message: ChatMessage) -> tuple[object, ...]:
        return message.text, message.reasoning, [json_object(call.arguments) for call in message.calls]

    def likeness(turn: Turn) -> int:
        return sum(a == b for a, b in zip(content(turn.exchange.reply), content(sent_back), strict=True))

    return max(reversed(candidates), key=likeness) if len(candidates) > 1 else candidates[0]
