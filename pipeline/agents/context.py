"""What the agents of one trial share."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from probe_resume.pipeline.agents.actor_interface import GaveUp
from probe_resume.pipeline.agents.checkpoints.interface import Checkpoints, Losses, step_key
from probe_resume.pipeline.agents.meter import Meter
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
    checkpoints: Checkpoints = field(default_factory=Checkpoints)

    def render(self, template: str, /, **values: object) -> str:
        return self._prompts.render(template, **{"seconds_left": self.meter.seconds_to_tell, **values})

    def tool(self, key: str, /, **values: object) -> Tool:
        return self._prompts.tool(key, **values)

    @cached_property
    def _prompts(self) -> Prompts:
        return Prompts(self.settings, self.statement, self.workdir, self.ways_to_test)

    def check_clock(self) -> None:
        """Guard work that costs time and no money: a reply that is paid for is still carried out."""
        self.meter.check_clock()

    def news_for(self, agent: Agent) -> str | None:
        """What the agent must be told before its next reply, where an interruption changed its sandbox."""
        losses = self.checkpoints.losses(agent)
        return self.describe(losses) if losses else None

    def describe(self, losses: Losses) -> str:
        return self.render("interrupted", lost_processes=losses.processes, repeated=losses.repeated)

    def ask(
        self, agent: Agent, messages: Sequence[Message], tools: Sequence[Tool], question: str = ""
    ) -> Reply:
        """One reply from the agent's model, within the trial's limits and on the record.

        A continued trial gets its earlier reply only if `question` is the same.
        """
        self.meter.check()
        if agent not in self.models:
            raise InputError("The critic asked a model, and has none. Name one, and its endpoint.")
        if self.transcript.characters > MAX_TRIAL_CHARACTERS:
            raise GaveUp("size_cap")
        model, key = self.models[agent], step_key(f"reply to {agent}", question)
        reply = self.checkpoints.step(key, lambda: model.reply(messages, tools, self.meter, agent), Reply)
        self.transcript.add(agent, "reply", reply.message.text, usage=reply.usage)
        self.transcript.characters += sum(
            len(call.name) + len(call.arguments) for call in reply.message.calls
        )
        return reply
