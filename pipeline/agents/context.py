"""What the agents of one trial share."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

from probe_resume.pipeline.agents.actor_interface import GaveUp
from probe_resume.pipeline.agents.meter import Meter, OutOfMoney
from probe_resume.pipeline.agents.models.interface import Message, Model, Reply, Tool
from probe_resume.pipeline.agents.prompts import Prompts
from probe_resume.pipeline.agents.settings import AgentSettings
from probe_resume.pipeline.agents.transcript import Transcript
from probe_resume.pipeline.core.errors import InputError
from probe_resume.pipeline.core.records import Agent

# A cheap model in a loop must not fill the memory or the disk before the clock runs out.
MAX_TRIAL_CHARACTERS = 100_000_000


@dataclass(frozen=True)
class TrialContext:
    statement: str
    workdir: str
    settings: AgentSettings
    models: Mapping[Agent, Model]
    meter: Meter
    transcript: Transcript
    ways_to_test: tuple[str, ...] = ()

    def render(self, template: str, /, **values: object) -> str:
        return self._prompts.render(template, **{"seconds_left": self.meter.seconds_left, **values})

    def tool(self, key: str, /, **values: object) -> Tool:
        return self._prompts.tool(key, **values)

    @cached_property
    def _prompts(self) -> Prompts:
        return Prompts(self.settings, self.statement, self.workdir, self.ways_to_test)

    def check_clock(self) -> None:
        """Guard work that costs time and no money: a reply that is paid for is still carried out."""
        with suppress(OutOfMoney):
            self.meter.check()

    def ask(self, agent: Agent, messages: Sequence[Message], tools: Sequence[Tool]) -> Reply:
        """One reply from the agent's model, within the trial's limits and on the record."""
        self.meter.check()
        if agent not in self.models:
            raise InputError("The critic asked a model, and has none. Name one, and its endpoint.")
        if self.transcript.characters > MAX_TRIAL_CHARACTERS:
            raise GaveUp("size_cap")
        reply = self.models[agent].reply(messages, tools, self.meter, agent)
        self.transcript.add(agent, "reply", reply.message.text, usage=reply.usage)
        self.transcript.characters += sum(
            len(call.name) + len(call.arguments) for call in reply.message.calls
        )
        return reply
