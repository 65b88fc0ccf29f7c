"""The record of what the agents saw and did, written as it happens."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from probe_resume.pipeline.agents.meter import Meter
from probe_resume.pipeline.core.records import Agent, Event
from probe_resume.pipeline.core.text import storable


class Transcript:
    def __init__(self, path: Path, meter: Meter) -> None:
        self.events: list[Event] = []
        self.round = 1
        self.turn: Agent = "actor"  # the critic's during a probe
        self.characters = 0  # all that the trial has produced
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
        self.characters += len(line)
        with self._path.open("a", encoding="utf-8") as file:
            file.write(line + "\n")
