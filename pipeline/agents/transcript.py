"""The record of what the agents saw and did, written as it happens."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from probe_resume.pipeline.agents.meter import Meter
from probe_resume.pipeline.agents.models.interface import Message, Tool
from probe_resume.pipeline.core.exchanges import ChatCall, ChatMessage, Exchange, Exchanges
from probe_resume.pipeline.core.records import Agent, Event, Usage
from probe_resume.pipeline.core.text import storable

# For an agent that sends something new and long every time. It goes on, with its requests unrecorded.
MAX_EXCHANGE_CHARACTERS = 200_000_000


class Transcript:
    def __init__(self, path: Path, meter: Meter) -> None:
        self.events: list[Event] = []
        self.round = 1
        self.turn: Agent = "actor"  # the critic's during a probe
        self.characters = 0  # all that the trial has produced
        self._exchanges, self._exchange_characters = Exchanges(), 0
        self._path = path
        self._meter = meter
        path.write_bytes(b"")

    def note_traffic(self, reached: Sequence[str], refused: Sequence[str]) -> None:
        """Each host or refusal is noted once for each agent."""
        if not (reached or refused):
            return
        known = [event for event in self.events if event.agent == self.turn]
        hosts = sorted(set(reached).difference(*(event.hosts for event in known)))
        denied = sorted(set(refused).difference(*(event.refused for event in known)))
        told = [
            f"{words} {', '.join(names)}"
            for words, names in (("reached", hosts), ("was refused", denied))
            if names
        ]
        if told:
            self.add(self.turn, "note", f"The {self.turn} {' and '.join(told)}.", hosts=hosts, refused=denied)

    def add(self, agent: Agent, kind: str, text: str = "", **fields: Any) -> None:
        when = {"round": self.round, "seconds": round(self._meter.seconds, 3)}
        given = {"agent": agent, "kind": kind, "text": text, **when, **fields}
        event = Event.model_validate({k: storable(v) if isinstance(v, str) else v for k, v in given.items()})
        line = event.model_dump_json(exclude_defaults=True)
        self.events.append(event)
        size = (
            len(event.model_dump_json(exclude_defaults=True, exclude={"exchange"}))
            if event.exchange
            else len(line)
        )
        self.characters += size
        self._exchange_characters += len(line) - size
        if event.exchange:
            self._exchanges.add(event.exchange)
        with self._path.open("a", encoding="utf-8") as file:
            file.write(line + "\n")

    def add_reply(
        self, agent: Agent, request: Sequence[Message], tools: Sequence[Tool], said: Message, usage: Usage
    ) -> None:
        stored = None
        if request and self._exchange_characters < MAX_EXCHANGE_CHARACTERS:
            definitions = [tool.model_dump() for tool in tools]
            stored = self._exchanges.to_store(Exchange(list(map(_kept, request)), definitions, _kept(said)))
        self.add(agent, "reply", said.text, usage=usage, exchange=stored)


def _kept(message: Message) -> ChatMessage:
    """Without `native`, which is signed or encrypted for one provider."""
    return ChatMessage(
        role=message.role,
        text=storable(message.text),
        reasoning=storable(message.reasoning),
        calls=tuple(
            ChatCall(id=storable(x.id), name=storable(x.name), arguments=storable(x.arguments))
            for x in message.calls
        ),
        call_id=message.call_id and storable(message.call_id),
    )
