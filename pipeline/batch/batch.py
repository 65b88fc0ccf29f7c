"""Carries out a command's trials in a run folder, leaving out those that are done."""

import logging
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from probe_resume.pipeline.batch.budget import BatchBudget
from probe_resume.pipeline.batch.executor import follow, run_trials
from probe_resume.pipeline.batch.options import BatchOptions
from probe_resume.pipeline.batch.outdated import stored_results, with_regrading
from probe_resume.pipeline.batch.progress import Progress
from probe_resume.pipeline.batch.survey import Plan, plan_of, require_graders
from probe_resume.pipeline.core.errors import BatchStopped, InputError
from probe_resume.pipeline.core.paths import user_path
from probe_resume.pipeline.core.records import NO_PREDICTION, Outcome, Result
from probe_resume.pipeline.runs.folder import RunFolder
from probe_resume.pipeline.runs.manifest import RunManifest
from probe_resume.pipeline.runs.results import RESULTS, read_results
from probe_resume.pipeline.trial.plan import Trial, tasks_of
from probe_resume.pipeline.trial.prepare import PreparedTasks

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Batch:
    """How a command ended. The results are in `folder`."""

    folder: Path
    outcomes: Counter[Outcome]  # of every trial in the folder
    pending: int = 0  # trials that were not finished, because the batch stopped
    stopped: BatchStopped | None = None
    spent_usd: float | None = 0.0  # interrupted tries included; None: the price is unknown
    regraded: bool = False  # this command graded again what an earlier grader had scored
    plan: Plan | None = None  # with `dry_run`, which leaves the folder as it is


def carry_out(
    folder: RunFolder,
    manifest: RunManifest,
    trials: Sequence[Trial],
    options: BatchOptions,
    missing: Sequence[Result] = (),
    cap: float | None = None,
    only_predicted: bool = False,
) -> Batch:
    """`manifest` is the folder's from now on. `missing` are the results of tasks with no prediction."""
    try:
        has_new_grader = (old := folder.manifest()) is not None and not old.has_grader_of(manifest)
        stored = stored_results(folder, has_new_grader)
        unfinished = [trial for trial in trials if trial.key not in stored.final]
        pending, regraded = with_regrading(unfinished, stored, folder, manifest, options)
        again = {trial.key for trial in pending}
        # An earlier file gave these a patch, which our fault kept from being graded.
        errors = {key for key, each in stored.to_repeat.items() if each.outcome == "error"}
        missing = [each for each in missing if each.key not in errors]
        known = {
            each.key: each
            for each in (regraded if only_predicted else (*missing, *regraded))
            if each.key not in again and each.key not in stored.final
        }
        if only_predicted:  # an earlier command, without the flag, may have counted them
            counted = {key for key, each in stored.to_repeat.items() if each.reason == NO_PREDICTION}
            again |= counted.intersection(each.key for each in missing)

        # The checks come first, so that a command that is refused leaves the results in place.
        if not options.scheduler:  # on a cluster, the workers grade
            require_graders(tasks_of(pending))
            if has_new_grader:
                _open_a_backend(pending, options)
        if first := next((trial for trial in pending if trial.calls_models), None):
            _check_agents(first, manifest.source, folder.path, options, capped=cap is not None)
        folder.upgrade()
        if trials and trials[0].agents:
            folder.keep_prompts(trials[0].agents.templates)

        if has_new_grader:
            folder.set_results_aside()
        tiers = {each.task.instance_id: each.task.tier for each in tasks_of(trials)}
        folder.begin(manifest, again | known.keys(), tiers)
        for result in known.values():
            folder.record(result)
    except OSError as error:
        raise InputError(f"Cannot write to {folder.path}: {error.strerror}.") from None
    except BatchStopped as stop:
        raise InputError(str(stop)) from None

    budget = BatchBudget(folder.path, cap)
    outcomes = Counter(result.outcome for result in folder.results())
    label = "Scripted" if manifest.scripted else "Trials"
    progress = Progress(label, [trial.key for trial in pending], outcomes, budget, folder.path)
    if to_regrade := sum(trial.earlier is not None for trial in pending):
        _log.warning("Trials to grade again with today's grader, which calls no model: %d.", to_regrade)
    if pending:
        # Tasks that failed before go last, so that they cannot stop the batch before the others get a turn.
        failed = {instance_id for instance_id, _, _ in stored.to_repeat}
        results = run_trials(pending, failed, folder, manifest.run_id, options, budget)
        follow(results, budget, progress, folder.record)
    elif not options.scheduler:
        # A command may have been killed after its last trial. Opening its backend sweeps up after it.
        with suppress(InputError):
            _open_a_backend(trials, options)
    stopped = budget.stopped if progress.pending else None
    return Batch(
        folder.path, outcomes, progress.pending, stopped, budget.spent.cost_usd, bool(to_regrade or regraded)
    )


def dry_run(out: Path, trials: Sequence[Trial], options: BatchOptions, cap: float | None) -> Batch:
    """What `carry_out` would need."""
    results = list(read_results(out)) if (out / RESULTS).is_file() else []
    finished = {result.key for result in results if result.is_final}
    pending = [trial for trial in trials if trial.key not in finished]
    tasks = tasks_of(pending)
    plan = Plan(len(tasks)) if options.scheduler else plan_of(tasks, options.sandbox)
    missing = plan.missing
    if not options.scheduler and (agents := next((x.agents for x in pending if x.calls_models), None)):
        from probe_resume.pipeline.trial.agents import check_models

        try:
            check_models(agents, cap is not None)
        except InputError as problem:
            missing = missing | {str(problem): []}
    plan = replace(
        plan,
        tasks=len(tasks_of(trials)),
        trials=len(trials),
        finished=len(trials) - len(pending),
        missing=missing,
    )
    return Batch(out, Counter(result.outcome for result in results), len(pending), plan=plan)


def _open_a_backend(trials: Sequence[Trial], options: BatchOptions) -> None:
    """Raises InputError where none of the trials can run here."""
    with PreparedTasks(options.sandbox) as tasks:
        tasks.require_a_backend(tasks_of(trials))


def _check_agents(trial: Trial, source: str, out: Path, options: BatchOptions, capped: bool) -> None:
    """So that what is wrong is one message, rather than each trial's error."""
    # Imported here, since grading a patch needs no model.
    from probe_resume.pipeline.agents.actors.choose import prepare_agent
    from probe_resume.pipeline.trial.agents import check_models

    assert trial.agents
    if not options.scheduler:  # on a cluster, the workers ask
        check_models(trial.agents, capped)
    private = {"TASKS": user_path(source), "--out": out}
    prepare_agent(trial.agents.agent, options.cache, private, trial.agents.models.values())
