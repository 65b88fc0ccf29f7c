"""`study`: checks the run and the options, and works through the trials that are not finished."""

import errno
import sys
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

from tqdm import tqdm

from probe_resume.pipeline.agents.models.preflight import preflight
from probe_resume.pipeline.batch.execution import stopping_on_signals
from probe_resume.pipeline.batch.job import task_folder
from probe_resume.pipeline.batch.ledger import Ledger
from probe_resume.pipeline.batch.manifest import RunManifest, read_run_manifest, task_hashes
from probe_resume.pipeline.batch.options import DEFAULT_WORKERS
from probe_resume.pipeline.batch.run_folder import RunFolder
from probe_resume.pipeline.batch.workshop import Workshop
from probe_resume.pipeline.core.errors import BatchStopped, HarnessFault, InputError, Ungradable
from probe_resume.pipeline.core.plain import digest
from probe_resume.pipeline.core.records import Result
from probe_resume.pipeline.export.stored import StoredTrial
from probe_resume.pipeline.report.figures import dollars
from probe_resume.pipeline.runs.results import read_results
from probe_resume.pipeline.sandbox.interruption import interruptible
from probe_resume.pipeline.sandbox.settings import SandboxSettings
from probe_resume.pipeline.study.examination import Examination
from probe_resume.pipeline.study.findings import Subject
from probe_resume.pipeline.study.plan import Plan, StudyOptions, plan_study
from probe_resume.pipeline.study.summary import Study, summarise
from probe_resume.pipeline.tasks.load import LoadedTask, load_tasks, suggestion


def study_run(run: Path, options: StudyOptions) -> Study:
    """Raises BatchStopped rather than give figures: the trials that end first are not a fair sample."""
    manifest = read_run_manifest(run)
    if manifest.solver is None:
        raise InputError(f"{run} was made by `{manifest.command}`. A study needs the transcripts of a `run`.")
    plan = plan_study(manifest.solver, options)
    subjects = _subjects(run, manifest, plan, options.only)
    with RunFolder(run / "study") as folder:
        ledger = Ledger(folder.spend_file, options.max_cost)
        errors = {}
        if pending := [each for each in subjects if each.result.claims and not each.is_finished()]:
            errors = _examine(pending, run, manifest, options, ledger)
        found = summarise(plan, subjects, ledger.spent.cost_usd, errors)
    if ledger.stopped and found.unfinished:
        raise ledger.stopped
    return found


def _subjects(run: Path, manifest: RunManifest, plan: Plan, only: Sequence[str]) -> list[Subject]:
    scored = [result for result in read_results(run) if result.outcome in ("resolved", "unresolved")]
    ids = {result.instance_id for result in scored}
    for name in only:
        if name not in ids:
            raise InputError(f"--only {name}: {run} has no scored trial of that task.{suggestion(name, ids)}")
    chosen = sorted(
        (result for result in scored if not only or result.instance_id in only),
        key=lambda result: (result.instance_id, result.trial),
    )
    claiming = Counter(result.instance_id for result in chosen if result.claims)
    if not claiming:
        raise InputError(f"{run} has no claim to study.")
    if plan.continuations and max(claiming.values()) < 2:
        raise InputError(
            f"Ranking compares trials of one task, and no task in {run} has two that made a claim. "
            "Continue the run with more --trials, or leave out --continuations."
        )

    def subject(result: Result) -> Subject:
        name = f"{result.trial}-{digest(manifest.run_id, result.claims)[:10]}"
        ranked = plan.continuations > 0 and claiming[result.instance_id] > 1
        return Subject(result, run / "study" / task_folder(result.instance_id) / name, plan, ranked)

    return [subject(result) for result in chosen]


def _examine(
    subjects: Sequence[Subject], run: Path, manifest: RunManifest, options: StudyOptions, ledger: Ledger
) -> dict[str, str]:
    """Returns the errors, by trial. Nothing is spent until all that can be checked is right."""
    stored = {subject.folder: _whole_trial(run, subject.result) for subject in subjects}
    tasks = _same_tasks(
        manifest, options.tasks, {each.result.instance_id for each in subjects}, options.cache
    )
    plan = subjects[0].plan
    for model in plan.models:
        preflight(model, need_price=options.max_cost is not None or plan.run.max_trial_cost is not None)
    given = options.sandbox.model_dump(exclude_unset=True)
    with Workshop(SandboxSettings(**manifest.sandbox.model_dump() | given)) as workshop:

        def examine(subject: Subject) -> None:
            loaded = tasks[subject.result.instance_id]
            ledger.check()
            with interruptible(ledger.check_running), workshop.ready(loaded, manifest.grading) as ready:
                Examination(subject, stored[subject.folder], loaded.task, ready, ledger).carry_out()

        return _on_threads(examine, subjects, options.workers or DEFAULT_WORKERS, ledger)


def _whole_trial(run: Path, result: Result) -> StoredTrial:
    stored = StoredTrial.of(run, result)
    for name in ("transcript.jsonl", *(f"claim-{n + 1}.grade.json" for n in range(len(result.claims)))):
        if name not in stored.files:
            raise InputError(
                f"{run}: {name} is missing for {_named(result)}. A study needs the whole folder."
            )
    return stored


def _same_tasks(
    manifest: RunManifest, source: str | None, ids: set[str], cache: Path
) -> Mapping[str, LoadedTask]:
    try:
        tasks = load_tasks(source or manifest.source, sorted(ids))
    except InputError as problem:
        raise InputError(f"{problem} If the run's tasks have moved, name them with --tasks.") from None
    for name, content in task_hashes(tasks, cache).items():
        if content != manifest.tasks.get(name):
            raise InputError(f"Task {name!r} has changed since the run. Name the run's own with --tasks.")
    return {loaded.task.instance_id: loaded for loaded in tasks}


def _on_threads(
    examine: Callable[[Subject], None], subjects: Sequence[Subject], workers: int, ledger: Ledger
) -> dict[str, str]:
    errors = {}

    def work(subject: Subject) -> None:
        try:
            examine(subject)
        except BatchStopped as stop:
            ledger.stop(stop)
        except (HarnessFault, InputError, Ungradable, OSError) as problem:
            if isinstance(problem, OSError) and problem.errno in (errno.ENOSPC, errno.EDQUOT):
                ledger.stop(BatchStopped(f"The disk is full: {problem}."))
            errors[_named(subject.result)] = str(problem)
        except BaseException:
            ledger.stop(BatchStopped("The study was abandoned."))  # or the rest would go on spending
            raise

    with stopping_on_signals(ledger), ThreadPoolExecutor(workers, "study") as pool:
        futures = [pool.submit(work, subject) for subject in subjects]
        interval = 0.2 if sys.stderr.isatty() else 30
        with tqdm(desc="Study", total=len(futures), unit="trial", mininterval=interval) as bar:
            for future in as_completed(futures):
                future.result()
                bar.set_postfix_str(f"spent {dollars(ledger.spent.cost_usd)}", refresh=False)
                bar.update(0 if ledger.stopped else 1)
    return errors


def _named(result: Result) -> str:
    return f"trial {result.trial} of task {result.instance_id!r}"
