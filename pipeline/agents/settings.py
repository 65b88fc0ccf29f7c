"""Which arm of the method to run."""

from typing import Literal

from pydantic import PositiveFloat, PositiveInt

from probe_resume.pipeline.agents.models.settings import ModelSettings
from probe_resume.pipeline.core.plain import Plain

CriticAccess = Literal["act+s0", "act", "read", "traj", "tests", "none"]
CriticPrompt = Literal["plain", "ledger", "checklist"]
Strategy = Literal["resume", "restart", "mcts", "branching"]


class AgentSettings(Plain):
    actor_model: ModelSettings
    critic_model: ModelSettings
    strategy: Strategy = "resume"
    critic: CriticAccess | None = None  # None: the strategy's own, which for resume is act+s0
    critic_prompt: CriticPrompt = "plain"  # for traj
    check: str | None = None  # the command that the `tests` critic runs
    max_rounds: PositiveInt = 6
    command_timeout: PositiveFloat = 300
    terminal: bool = False  # also offer the keystroke tool
    agent: str | None = None  # another actor: a preset, a TOML file of commands, or module:attribute

    @property
    def access(self) -> CriticAccess:
        """The critic that runs: the one named, or else the strategy's own."""
        own: dict[Strategy, CriticAccess] = {"mcts": "traj", "branching": "none"}
        return self.critic or own.get(self.strategy, "act+s0")
