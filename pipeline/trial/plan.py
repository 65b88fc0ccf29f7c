"""One trial as plain data: all that a thread or a cluster's worker is told."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from probe_resume.pipeline.agents.settings import AgentSettings
from probe_resume.pipeline.core.records import Outcome, Result, TrialKey, Usage
from probe_resume.pipeline.runs.trial_folder import trial_folder_name
from probe_resume.pipeline.tasks.loaded import LoadedTask
from probe_resume.pipeline.trial.options import GradingOptions

GOLD = "gold"


@dataclass(frozen=True, slots=True)
class Trial:
    loaded: LoadedTask
    grading: GradingOptions
    model: str
    number: int = 0
    # What is graded: the agents' claims, a patch, or with neither, the reference patch.
    agents: AgentSettings | None = None
    patch: bytes | None = None
    scripted: bool = False
    validate_only: bool = False
    regrade_only: bool = False  # no model is called, even where no claim is stored
    earlier: Result | None = None  # from an earlier grader

    @property
    def key(self) -> TrialKey:
        return self.loaded.task.instance_id, self.model, self.number

    @property
    def calls_models(self) -> bool:
        return self.agents is not None and not self.regrade_only

    def result(self, outcome: Outcome, **fields: Any) -> Result:
        task = self.loaded.task
        known = {
            "instance_id": task.instance_id,
            "model": self.model,
            "trial": self.number,
            "tier": task.tier,
            "repo": task.repo,
            "labels": task.labels,
            "strategy": self.agents.strategy if self.agents else None,
            "scripted": self.scripted,
            "folder": trial_folder_name(self.key),
        }
        for agent, model in self.agents.models.items() if self.agents else ():
            reported = Usage.model_validate(fields.get(f"{agent}_usage") or {}).effort
            known["effort" if agent == "actor" else "critic_effort"] = model.effort or reported
        return Result.model_validate(known | fields | {"outcome": outcome})


def tasks_of(trials: Iterable[Trial]) -> list[LoadedTask]:
    """Each once, in order."""
    return list({trial.loaded.task.instance_id: trial.loaded for trial in trials}.values())
