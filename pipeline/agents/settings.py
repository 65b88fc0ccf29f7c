"""Which arm of the method to run, and within what limits."""

from typing import Annotated, Literal

from pydantic import PositiveFloat, PositiveInt

from probe_resume.pipeline.agents.models.settings import ModelSettings
from probe_resume.pipeline.core.options import Option, Options
from probe_resume.pipeline.core.records import Agent

CriticAccess = Literal["act+s0", "act", "read", "traj", "tests", "none"]
CriticPrompt = Literal["plain", "ledger", "checklist"]
Strategy = Literal["resume", "restart", "mcts", "branching"]
DEFAULT_TIME_LIMIT = 3000.0


class MethodOptions(Options):
    strategy: Annotated[Strategy, Option(None, "What follows a rejection.")] = "resume"
    critic: Annotated[
        CriticAccess | None, Option(None, "What it may do. Default: act+s0, or the strategy's own.")
    ] = None
    critic_prompt: Annotated[CriticPrompt, Option(None, "For --critic traj.")] = "plain"
    check: Annotated[str | None, Option("COMMAND", "What --critic tests runs in both forks.")] = None
    # Its content binds a run, and its place does not.
    agent: Annotated[
        str | None, Option("NAME", "Another actor: mini-swe-agent, FILE.toml or module:attribute.", "noted")
    ] = None
    terminal: Annotated[bool, Option(None, "Also give the agents a tool for interactive programs.")] = False
    max_rounds: Annotated[PositiveInt, Option("N", "Claims in one trial.")] = 6
    time_limit: Annotated[
        PositiveFloat | None,
        Option("SECONDS", f"For one trial. Default: the task's own, or {DEFAULT_TIME_LIMIT:g}."),
    ] = None
    command_timeout: Annotated[PositiveFloat, Option("SECONDS", "For one of an agent's commands.")] = 300.0
    max_trial_cost: Annotated[
        PositiveFloat | None, Option("DOLLARS", "End a trial once it has spent this much.")
    ] = None

    @property
    def access(self) -> CriticAccess:
        """The critic that runs: the one named, or else the strategy's own."""
        own: dict[Strategy, CriticAccess] = {"mcts": "traj", "branching": "none"}
        return self.critic or own.get(self.strategy, "act+s0")


class AgentSettings(MethodOptions):
    actor_model: ModelSettings
    critic_model: ModelSettings

    @property
    def models(self) -> dict[Agent, ModelSettings]:
        """Those that this arm calls."""
        if self.access in ("none", "tests"):
            return {"actor": self.actor_model}
        return {"actor": self.actor_model, "critic": self.critic_model}
