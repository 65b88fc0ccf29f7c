"""`validate`, `run` and `grade`: each plans its jobs, and all carry them out in the same way."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from probe_resume.graders.grader import code_digest
from probe_resume.pipeline.batch.checks import keep_out_of_sandboxes, require_a_backend
from probe_resume.pipeline.batch.execution import Batch, execute, pending_jobs
from probe_resume.pipeline.batch.job import GOLD, Grading, Job, Solver
from probe_resume.pipeline.batch.manifest import Command, Limits, RunManifest, task_hashes
from probe_resume.pipeline.batch.options import BatchOptions, RunOptions
from probe_resume.pipeline.batch.run_folder import GRADABLE_TASKS, RunFolder
from probe_resume.pipeline.core.errors import InputError
from probe_resume.pipeline.core.paths import user_path
from probe_resume.pipeline.core.plain import digest
from probe_resume.pipeline.sandbox.backends import Backends
from probe_resume.pipeline.tasks.load import LoadedTask, load_tasks
from probe_resume.pipeline.tasks.manifest import read_manifest, refuse_circular

MAX_TRIALS = 1_000_000


def run(source: str, out: Path, options: RunOptions, *, scripted: bool = False) -> Batch:
    from probe_resume.pipeline.batch.solver import solver_of

    tasks = load_tasks(source, options.only, options.tiers)
    if len(tasks) * options.trials > MAX_TRIALS:
        raise InputError(f"A batch can hold at most {MAX_TRIALS:,} trials.")
    solver, grading = solver_of(options, [each.task for each in tasks], scripted), _grading(options)
    jobs = [
        Job(loaded, grading, options.model, trial, solver=solver)
        for loaded in tasks
        for trial in range(options.trials)
    ]
    return _carry_out("run", source, jobs, out, options, solver, options.max_cost)


def grade(source: str, predictions: str, out: Path, options: BatchOptions) -> Batch:
    tasks, grading = load_tasks(source, options.only, options.tiers), _grading(options)
    if predictions == GOLD:
        return _carry_out("grade", source, [Job(loaded, grading, GOLD) for loaded in tasks], out, options)
    from probe_resume.pipeline.tasks.predictions import load_predictions

    by_id = {loaded.task.instance_id: (index, loaded) for index, loaded in enumerate(tasks)}
    found = load_predictions(user_path(predictions), tasks, options.only)
    jobs = [
        Job(by_id[each.instance_id][1], grading, each.model, patch=each.patch)
        for each in sorted(found, key=lambda each: by_id[each.instance_id][0])
    ]
    return _carry_out("grade", source, jobs, out, options)


def validate(source: str, out: Path, options: BatchOptions) -> Batch:
    from probe_resume.pipeline.batch.gradable import write_gradable

    if options.no_validate:
        raise InputError("`validate` cannot go with --no-validate.")
    if user_path(source).resolve() == (out / GRADABLE_TASKS).resolve():
        raise InputError(f"{source} would be overwritten by the gradable tasks. Choose another --out.")
    tasks = load_tasks(source, options.only, options.tiers)
    jobs = [Job(loaded, _grading(options), GOLD, validate_only=True) for loaded in tasks]
    batch = _carry_out("validate", source, jobs, out, options)
    if not batch.stopped:
        write_gradable(source, tasks, options.tiers, out)
    return batch


def _grading(options: BatchOptions) -> Grading:
    return Grading(repeats=0 if options.no_validate else options.repeats, test_timeout=options.test_timeout)


def _carry_out(
    command: Command,
    source: str,
    jobs: Sequence[Job],
    out: Path,
    options: BatchOptions,
    solver: Solver | None = None,
    cap: float | None = None,
) -> Batch:
    tasks = list({job.loaded.task.instance_id: job.loaded for job in jobs}.values())
    keep_out_of_sandboxes(tasks, {"--out": out, "The cache": options.cache})
    if options.tiers:
        refuse_circular(read_manifest(options.tiers), out / "results.jsonl", {job.model for job in jobs})
    patches: dict[str, dict[str, str]] = {}
    for job in jobs if command == "grade" else ():
        patches.setdefault(job.loaded.task.instance_id, {})[job.model] = digest(job.patch)
    manifest = RunManifest(
        command=command,
        grader=code_digest(),
        source=str(user_path(source).absolute()) if user_path(source).exists() else source,
        sandbox=Limits(**options.model_dump(include=set(Limits.model_fields))),
        grading=_grading(options),
        solver=solver,
        endpoints=tuple({model.base_url or "": None for model in solver.models.values()}) if solver else (),
        tasks=task_hashes(tasks, options.cache),
        patches=patches,
    )
    with RunFolder(out) as folder:
        try:
            manifest = folder.reconcile(manifest)
            jobs = pending_jobs(jobs, folder)
            if solver and jobs and not options.scheduler:  # on a cluster, the workers ask
                from probe_resume.pipeline.batch.solver import check_models

                check_models(solver, cap is not None)
            if solver and jobs:
                from probe_resume.pipeline.agents.choose_actor import prepare_agent

                private = {"TASKS": user_path(source), "--out": out}
                prepare_agent(solver.search.agent, options.cache, private, solver.models.values())
            folder.begin(
                manifest, {job.key for job in jobs}, {t.task.instance_id: t.task.tier for t in tasks}
            )
        except OSError as error:
            raise InputError(f"Cannot write to {out}: {error.strerror}.") from None
        if not (jobs or options.scheduler):
            _sweep(tasks, options)
        return execute(jobs, folder, manifest.run_id, options, cap)


def _sweep(tasks: Sequence[LoadedTask], options: BatchOptions) -> None:
    """A command may have been killed after its last trial. Opening its backend sweeps up after it."""
    with suppress(InputError), Backends(options.sandbox) as backends:
        require_a_backend(tasks, backends)
