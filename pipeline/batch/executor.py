"""Runs trials on threads or on a cluster, and follows them to their results."""

import logging
import re
import resource
from collections.abc import Callable, Collection, Generator, Sequence
from contextlib import closing, suppress
from importlib.util import find_spec

from probe_resume.pipeline.batch.budget import BatchBudget
from probe_resume.pipeline.batch.options import DEFAULT_WORKERS, BatchOptions
from probe_resume.pipeline.batch.progress import Progress
from probe_resume.pipeline.batch.schedule import Schedule, trial_order
from probe_resume.pipeline.batch.survey import Survey, announce
from probe_resume.pipeline.core.errors import BatchStopped, InputError
from probe_resume.pipeline.core.records import NOT_REGRADED, Result
from probe_resume.pipeline.core.text import brief
from probe_resume.pipeline.core.threads import on_threads
from probe_resume.pipeline.runs.folder import RunFolder
from probe_resume.pipeline.sandbox.images.backoff import watching_pauses
from probe_resume.pipeline.sandbox.interruption import interruptible
from probe_resume.pipeline.trial.plan import Trial, tasks_of
from probe_resume.pipeline.trial.prepare import PreparedTasks
from probe_resume.pipeline.trial.trial import run_trial

_log = logging.getLogger(__name__)
ERRORS_IN_A_ROW = 5
# Ids, names of images, paths and times differ between trials that fail for one cause.
_VARYING = re.compile(r"(?<!HTTP )(?<!\S)\S*(?:[\d/]|:\S)\S*")
# None once it is set up, then each result as it comes, and None now and then.
Results = Generator[Result | None]


def run_trials(
    trials: Sequence[Trial],
    last: Collection[str],
    folder: RunFolder,
    run_id: str,
    options: BatchOptions,
    budget: BatchBudget,
) -> Results:
    """The tasks in `last` go after all others."""
    if not options.scheduler:
        return _run_on_threads(trials, last, folder, options, budget)
    if not find_spec("distributed"):
        raise InputError("--scheduler needs Dask. Install probe-resume with its `cluster` extra.")
    from probe_resume.pipeline.batch.cluster.coordinator import run_on_cluster

    return run_on_cluster(trial_order(trials, last), folder, run_id, options, budget)


def follow(
    results: Results, budget: BatchBudget, progress: Progress, record: Callable[[Result], None]
) -> None:
    """Record each result until all have come or the batch stops. It stops when trials keep failing alike."""
    _allow_many_files()
    errors = _Errors(progress.tasks)
    with budget.stopping_on_signals(), closing(results):
        next(results)  # what is wrong with the set-up is said before any progress is drawn
        with progress:
            for result in results:
                try:
                    if result:
                        budget.running.pop(result.key, None)
                        record(result)
                        progress.finished(result)
                        errors.check(result)
                    progress.tick()
                except BatchStopped as stop:
                    budget.stop(stop)


class _Postponed(BatchStopped):
    """Ends a trial that is waiting for a pull limit. As for any stop, nothing is recorded."""


def _run_on_threads(
    trials: Sequence[Trial],
    last: Collection[str],
    folder: RunFolder,
    options: BatchOptions,
    budget: BatchBudget,
) -> Results:
    def work(trial: Trial) -> Result | None:
        def give_way(registry: str, resumes_at: float) -> None:
            if schedule.has_other_work(trial, registry, resumes_at):
                raise _Postponed

        try:
            with watching_pauses(give_way):
                result = run_trial(trial, folder.trial(trial.key), tasks, budget)
        except _Postponed:
            result = None
        finally:
            budget.running.pop(trial.key, None)
        if not result:
            schedule.put_back(trial)
            return None
        if schedule.finish(trial):
            tasks.drop(trial.loaded)  # so that its image can go
        return result

    def give_up(*_: object) -> None:
        raise _Postponed

    def check_wanted() -> None:
        if budget.stopped:
            raise BatchStopped

    def get_ready(trial: Trial) -> None:
        """While the models think. What goes wrong here goes wrong again in the trial, which records it."""
        if trial.agents:
            with (
                suppress(Exception),
                interruptible(check_wanted),
                watching_pauses(give_up),
                tasks.use(trial.loaded, trial.grading) as task,
            ):
                task.prepare()
                task.validate()

    with PreparedTasks(options.sandbox) as tasks:
        loaded = tasks_of(trials)
        tasks.require_a_backend(loaded)
        announce(survey := Survey(loaded, tasks.backends))
        ordered = trial_order(trials, last, survey)
        schedule = Schedule(ordered, survey, measure_first=options.max_image_gb is not None)
        yield None
        yield from on_threads(work, schedule, options.workers or DEFAULT_WORKERS, budget, get_ready)


class _Errors:
    """Says each cause when it first happens, and stops a batch in which one cause fails everything."""

    def __init__(self, tasks: int) -> None:
        self._said: set[str] = set()
        self._cause = ""
        self._in_a_row: list[str] = []  # the tasks of the latest trials, which all failed for that cause
        # One broken task must not stop the others. Once a trial has been scored, it takes more to show that.
        self._tasks_needed = min(2, tasks)

    def check(self, result: Result) -> None:
        if result.is_scored:
            self._in_a_row, self._tasks_needed = [], ERRORS_IN_A_ROW
        if result.outcome != "error" or result.reason == NOT_REGRADED:  # which says nothing of the others
            return
        detail = brief(result.detail or "")
        cause = _VARYING.sub("", detail.replace(result.instance_id, "0"))[:150]
        if cause not in self._said:
            self._said.add(cause)
            _log.warning("Error in %s, trial %d: %s", result.instance_id, result.trial, detail)
        if cause != self._cause:
            self._cause, self._in_a_row = cause, []
        self._in_a_row.append(result.instance_id)
        if len(self._in_a_row) >= ERRORS_IN_A_ROW and len(set(self._in_a_row)) >= self._tasks_needed:
            raise BatchStopped(f"{len(self._in_a_row)} trials in a row failed in the same way: {detail}")


def _allow_many_files() -> None:
    """Each sandbox and each model request holds a few, and the usual limit is 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 16_384)), hard))
