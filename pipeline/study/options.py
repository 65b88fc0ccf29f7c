"""What `study` takes. What is not given is as in the run."""

from collections.abc import Sequence
from typing import Annotated

from pydantic import Field, PositiveFloat

from probe_resume.pipeline.agents.models.options import ModelOptions
from probe_resume.pipeline.agents.settings import CheckCommand, PromptOptions
from probe_resume.pipeline.batch.options import MovedTasksOptions, WorkerOptions
from probe_resume.pipeline.core.options import Option
from probe_resume.pipeline.report.options import GroupOptions
from probe_resume.pipeline.tasks.selection import Selection


class StudyOptions(WorkerOptions, Selection, ModelOptions, PromptOptions, MovedTasksOptions, GroupOptions):
    critic: Annotated[
        Sequence[str],
        Option(
            "NAME",
            "act+s0, act, read, traj, traj:ledger, traj:checklist, tests or module:attribute; repeatable. "
            "Default: the run's.",
        ),
    ] = ()
    check: CheckCommand = None
    continuations: Annotated[
        int,
        Field(ge=0, le=100),
        Option("N", "Also rank unfinished states, paying for N continuations of the actor from each."),
    ] = 0
    max_cost: Annotated[
        PositiveFloat | None, Option("DOLLARS", "Pause once the studies of this run have spent this much.")
    ] = None


# The actor and the sandboxes' limits are always the run's.
STUDY_FLAGS = (
    StudyOptions.model_fields.keys()
    - WorkerOptions.model_fields.keys()
    - {name for name in ModelOptions.model_fields if not name.startswith("critic_")}
) | {"base_url", "workers", "backend", "cache"}
