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

    def changed(self, **fields: object) -> "LoadedTask":
        """With these fields of the task replaced."""
        return LoadedTask(task=self.task.model_copy(update=fields), key=self.key)

    def in_environment(self, environment: Environment) -> "LoadedTask":
        return self.changed(environment=environment)
