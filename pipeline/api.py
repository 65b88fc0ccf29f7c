"""The pipeline as functions. Keywords are named like the command's flags; bad input raises InputError."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, ParamSpec, Protocol, TypeVar

from probe_resume.pipeline.batch import commands
from probe_resume.pipeline.batch.batch import Batch
from probe_resume.pipeline.batch.loading import keep_out_of_sandboxes, load_one
from probe_resume.pipeline.batch.options import (
    BatchOptions,
    GradeOptions,
    OpenOptions,
    RegradeOptions,
    ReviewOptions,
    RunOptions,
)
from probe_resume.pipeline.core.errors import InputError
from probe_resume.pipeline.core.options import Options
from probe_resume.pipeline.core.paths import user_path
from probe_resume.pipeline.core.records import Grade
from probe_resume.pipeline.sandbox.interface import Snapshot
from probe_resume.pipeline.sandbox.network.connected import Network
from probe_resume.pipeline.tasks import files
from probe_resume.pipeline.tasks.load import list_tasks
from probe_resume.pipeline.tasks.manifest import relabel
from probe_resume.pipeline.tasks.selection import TaskOptions
from probe_resume.pipeline.tasks.task import Task
from probe_resume.pipeline.trial.options import GradingOptions
from probe_resume.pipeline.trial.prepare import PreparedTask, PreparedTasks

if TYPE_CHECKING:
    from contextlib import AbstractContextManager

    from probe_resume.pipeline.report.summary import Report

SCRIPTED_MODEL = "scripted"
Keywords = ParamSpec("Keywords")
Function = TypeVar("Function", bound=Callable[..., object])
Place = str | Path


class OpenTask:
    """A validated task to work in step by step, from any number of threads."""

    def __init__(self, task: Task, prepared: PreparedTask) -> None:
        self.instance_id = task.instance_id
        self.statement = task.statement
        self.initial = Network(prepared.network).attach(prepared.initial)
        self._grader = prepared.grader

    def grade(self, state: Snapshot) -> Grade:
        """Run the hidden tests in a fork of `state`. The grade names them, so keep it from a policy."""
        if state.identity != self.initial.identity:
            raise InputError(f"That snapshot does not descend from the start of task {self.instance_id!r}.")
        return self._grader.grade_state(state).grade


# To a type checker, a function's keywords are the fields of its class of options.
class _OnTasks(Protocol[Keywords]):
    def __call__(self, tasks: Place, out: Place, *_: Keywords.args, **options: Keywords.kwargs) -> Batch: ...


class _OnPredictions(Protocol[Keywords]):
    def __call__(
        self, tasks: Place, predictions: Place, out: Place, *_: Keywords.args, **options: Keywords.kwargs
    ) -> Batch: ...


class _OnRun(Protocol[Keywords]):
    def __call__(self, run: Place, out: Place, *_: Keywords.args, **options: Keywords.kwargs) -> Batch: ...


class _OnTask(Protocol[Keywords]):
    def __call__(
        self, tasks: Place, instance_id: str, *_: Keywords.args, **options: Keywords.kwargs
    ) -> "AbstractContextManager[OpenTask]": ...


def _on_tasks(kind: Callable[Keywords, Options]) -> Callable[[Any], _OnTasks[Keywords]]:
    return _with_keywords(kind)


def _on_predictions(kind: Callable[Keywords, Options]) -> Callable[[Any], _OnPredictions[Keywords]]:
    return _with_keywords(kind)


def _on_run(kind: Callable[Keywords, Options]) -> Callable[[Any], _OnRun[Keywords]]:
    return _with_keywords(kind)


def _on_task(kind: Callable[Keywords, Options]) -> Callable[[Any], _OnTask[Keywords]]:
    return _with_keywords(kind)


def _with_keywords(kind: Any) -> Callable[[Function], Function]:
    """Lists them in the function's signature, for help() and notebooks."""

    def extend(function: Function) -> Function:
        signature = inspect.signature(function)
        *own, _ = signature.parameters.values()
        added = [
            inspect.Parameter(
                name,
                inspect.Parameter.KEYWORD_ONLY,
                default=None if field.default_factory else field.default,
                annotation=field.annotation,
            )
            for name, field in kind.model_fields.items()
        ]
        vars(function)["__signature__"] = signature.replace(parameters=own + added)
        return function

    return extend


def load(tasks: Place, only: Sequence[str] = (), tiers: Place | None = None, **options: Any) -> list[Task]:
    """The tasks, without their answer keys. It takes `run`'s keywords for reading and choosing them."""
    chosen = TaskOptions.read({"only": only, "tiers": tiers, **options})
    return [loaded.task for loaded in list_tasks(str(tasks), chosen)]


def read_rows(path: Place) -> Iterator[dict[str, Any]]:
    """For loaders: the rows of a file that is saved in any of the ways that TASKS can be."""
    return (row for _, row in files.read_rows(user_path(path)))


@_on_tasks(BatchOptions)
def validate(tasks: Place, out: Place, **options: Any) -> Batch:
    """Find the tasks that can be graded with no network, and write them to `out`/tasks.jsonl."""
    return commands.validate(str(tasks), user_path(out), BatchOptions.gather(options))


@_on_tasks(RunOptions)
def run(tasks: Place, out: Place, **options: Any) -> Batch:
    """Have `model` solve the tasks under a critic, then grade every claim."""
    return commands.run(str(tasks), user_path(out), RunOptions.gather(options))


@_on_predictions(GradeOptions)
def grade(tasks: Place, predictions: Place, out: Place, **options: Any) -> Batch:
    """Grade the patches in a file, or with "gold", the reference patches."""
    return commands.grade(str(tasks), str(predictions), user_path(out), GradeOptions.gather(options))


@_on_predictions(ReviewOptions)
def review(tasks: Place, predictions: Place, out: Place, **options: Any) -> Batch:
    """Have `model`, as the critic, judge the patches in a file. Then grade them, and audit its rejections."""
    return commands.review(str(tasks), str(predictions), user_path(out), ReviewOptions.gather(options))


@_on_run(RegradeOptions)
def regrade(run: Place, out: Place, **options: Any) -> Batch:
    """Grade every stored claim of `run` again, into `out`. No model is called."""
    from probe_resume.pipeline.batch.regrade import regrade_run

    return regrade_run(user_path(run), user_path(out), RegradeOptions.gather(options))


@_on_task(OpenOptions)
@contextmanager
def open_task(tasks: Place, instance_id: str, **options: Any) -> Iterator[OpenTask]:
    """Build and validate one task. Raises Ungradable where `run` would exclude it."""
    chosen = OpenOptions.gather(options)
    loaded = load_one(str(tasks), instance_id, chosen)
    keep_out_of_sandboxes([loaded], {"The cache": chosen.cache})
    with PreparedTasks(chosen.sandbox) as prepared, prepared.use(loaded, chosen.part(GradingOptions)) as task:
        task.prepare()
        task.validate()
        yield OpenTask(loaded.task, task)


def report(*runs: Place, tiers: Place | None = None, by: Sequence[str] = ()) -> "Report":
    """The figures that `probe-resume report` shows."""
    from probe_resume.pipeline.report.summary import report_on

    return report_on(
        [user_path(each) for each in runs], partial(relabel, user_path(tiers)) if tiers else None, by
    )


def demo(out: Place, **options: Any) -> Batch:
    """Run the starter set. Without a `model`, the replies are scripted, and measure none."""
    from probe_resume.pipeline.agents.models.scripted import ScriptedServer
    from probe_resume.pipeline.demo import starter_script

    if RunOptions.gather(options, model=SCRIPTED_MODEL).model != SCRIPTED_MODEL:
        return run("starter", out, **options)
    with ScriptedServer(starter_script(), keep_requests=False) as server:
        chosen = RunOptions.gather(options, model=SCRIPTED_MODEL, base_url=server.base_url, price="0,0")
        if chosen.base_url != server.base_url or chosen.critic_model or chosen.critic_base_url:
            raise InputError("To use an endpoint or a critic's model in the demo, give --model too.")
        return commands.run("starter", user_path(out), chosen, scripted=True)
