"""A task with its answer. Only the stages around the agents hold one."""

from typing import Annotated

from pydantic import Field

from probe_resume.graders.answer_key import AnswerKey
from probe_resume.pipeline.core.plain import Plain
from probe_resume.pipeline.environments.spec import Environment
from probe_resume.pipeline.tasks.task import Task

UNTIERED = "untiered"


class LoadedTask(Plain):
    task: Task
    key: Annotated[AnswerKey, Field(discriminator="kind")]

    def in_tier(self, tier: str) -> "LoadedTask":
        return LoadedTask(task=self.task.model_copy(update={"tier": tier}), key=self.key)

    def in_environment(self, environment: Environment) -> "LoadedTask":
        return LoadedTask(task=self.task.model_copy(update={"environment": environment}), key=self.key)
