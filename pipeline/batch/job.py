"""One trial as plain data: all that a thread or a cluster's worker is told."""

import re
from dataclasses import dataclass
from typing import Any

from probe_resume.pipeline.agents.models.settings import ModelSettings
from probe_resume.pipeline.agents.settings import AgentSettings
from probe_resume.pipeline.core.plain import Plain, digest
from probe_resume.pipeline.core.records import Agent, Outcome, Result
from probe_resume.pipeline.tasks.loaded import LoadedTask

GOLD = "gold"
DEFAULT_TIME_LIMIT = 3000.0
JOURNALS = "*.replies.jsonl"

TrialKey = tuple[str, str, int]  # task, model and trial


class Solver(Plain):
    search: AgentSettings
    time_limit: float | None = None  # None: each task's own
    max_trial_cost: float | None = None
    prompts: str  # a hash
    agent_content: str | None = None  # a hash of the agent's commands and files
    scripted: bool = False

    @property
    def models(self) -> dict[Agent, ModelSettings]:
        """Those that this arm calls."""
        if self.search.access in ("none", "tests"):
            return {"actor": self.search.actor_model}
        return {"actor": self.search.actor_model, "critic": self.search.critic_model}


class Grading(Plain):
    repeats: int  # of the reference patch in validation; 0: no validation
    test_timeout: float | None = None


@dataclass(frozen=True, slots=True)
class Job:
    loaded: LoadedTask
    grading: Grading
    model: str
    trial: int = 0
    # What is graded: a solver's claims, a patch, or with neither, the reference patch.
    solver: Solver | None = None
    patch: bytes | None = None
    validate_only: bool = False

    @property
    def key(self) -> TrialKey:
        return self.loaded.task.instance_id, self.model, self.trial

    @property
    def folder(self) -> str:
        return f"{task_folder(self.loaded.task.instance_id)}/{_file_name(self.model)}/{self.trial}"

    def result(self, outcome: Outcome, **fields: Any) -> Result:
        return Result(
            instance_id=self.loaded.task.instance_id,
            model=self.model,
            trial=self.trial,
            tier=self.loaded.task.tier,
            outcome=outcome,
            strategy=self.solver.search.strategy if self.solver else None,
            scripted=bool(self.solver and self.solver.scripted),
            **fields,
        )


def key_of(result: Result) -> TrialKey:
    return result.instance_id, result.model, result.trial


def task_folder(instance_id: str) -> str:
    return f"trials/{_file_name(instance_id)}"


def _file_name(name: str) -> str:
    """One harmless path component. Different names never share one, even where case is ignored."""
    safe = re.sub(r"^[.-]|[^A-Za-z0-9._-]", "_", name)[:120]
    return safe if safe == name.lower() == name else f"{safe}~{digest(name)[:10]}"
