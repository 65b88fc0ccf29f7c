"""The commands that work through tasks. Each plans its trials, and all run them alike."""

import secrets
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from tqdm import tqdm

from probe_resume import __version__
from probe_resume.graders.answer_key import Unsupported
from probe_resume.graders.grader import code_digest
from probe_resume.pipeline.agents.settings import DEFAULT_TIME_LIMIT, REVIEW, AgentSettings
from probe_resume.pipeline.batch.batch import Batch, carry_out, dry_run, keep_out_of_sandboxes
from probe_resume.pipeline.batch.options import (
    DEFAULT_WORKERS,
    BatchOptions,
    GradeOptions,
    PrepareOptions,
    RegradeOptions,
    ReviewOptions,
    RunOptions,
)
from probe_resume.pipeline.batch.schedule import task_order
from probe_resume.pipeline.batch.survey import Survey, announce
from probe_resume.pipeline.core.errors import BatchStopped, HarnessFault, InputError, Ungradable
from probe_resume.pipeline.core.paths import user_path
from probe_resume.pipeline.core.plain import digest
from probe_resume.pipeline.core.records import NO_PREDICTION, Result
from probe_resume.pipeline.core.text import disk_size
from probe_resume.pipeline.core.threads import Stopper, on_threads
from probe_resume.pipeline.runs.folder import GRADABLE_TASKS, TASK_MANIFEST, RunFolder
from probe_resume.pipeline.runs.manifest import MANIFEST, Command, RunManifest, read_run_manifest
from probe_resume.pipeline.runs.results import RESULTS, read_results
from probe_resume.pipeline.sandbox.interruption import interruptible
from probe_resume.pipeline.tasks.formats.write import write_task_set
from probe_resume.pipeline.tasks.hashes import task_hashes
from probe_resume.pipeline.tasks.load import load_tasks, tasks_of_run
from probe_resume.pipeline.tasks.loaded import LoadedTask
from probe_resume.pipeline.tasks.manifest import (
    Exclusion,
    Provenance,
    TaskManifest,
    read_manifest,
    refuse_circular,
    write_manifest,
)
from probe_resume.pipeline.tasks.sources import pinned_source, public_name
from probe_resume.pipeline.trial.options import GradingOptions
from probe_resume.pipeline.trial.plan import GOLD, Trial
from probe_resume.pipeline.trial.prepare import PreparedTasks

MAX_TRIALS = 1_000_000
_OVER_THE_CAP = (
    "These tasks' images do not fit in {}. Raise --max-image-gb, or choose fewer tasks. "
    "`run` needs no `prepare`: it pulls images as it goes, and removes those whose trials are done."
)


def run(source: str, out: Path, options: RunOptions, *, scripted: bool = False) -> Batch:
    if options.strategy == REVIEW:
        raise InputError("`review` is a command of its own, and not a strategy for `run`.")
    options = options.for_agents_api()
    source, tasks = _load(source, options, out)
    _limit_trials(len(tasks) * options.trials)
    options, agents = _agents(options, tasks, out)
    grading = options.part(GradingOptions)
    trials = [
        Trial(loaded, grading, agents.actor_model.name, number, agents, scripted=scripted)
        for loaded in tasks
        for number in range(options.trials)
    ]
    manifest = _manifest("run", source, tasks, options, scripted=scripted, **_about(agents))
    return _start(manifest, trials, out, options, cap=options.max_cost)


def grade(source: str, predictions: str, out: Path, options: GradeOptions) -> Batch:
    source, tasks = _load(source, options, out)
    trials, missing = _predicted(tasks, predictions, options)
    manifest = _manifest("grade", source, _tasks_of(trials), options, patches=_patch_hashes(trials))
    return _start(manifest, trials, out, options, missing)


def review(source: str, predictions: str, out: Path, given: ReviewOptions) -> Batch:
    source, tasks = _load(source, given, out)
    options, agents = _agents(given.as_run(), tasks, out)
    once, missing = _predicted(tasks, predictions, given, agents)
    _limit_trials((len(once) + len(missing)) * options.trials)
    if predictions == GOLD:
        once = [replace(trial, patch=_reference_to_review(trial.loaded)) for trial in once]
    numbers = range(options.trials)
    trials = [replace(trial, number=number) for trial in once for number in numbers]
    missing = [each.model_copy(update={"trial": number}) for each in missing for number in numbers]
    patches = _patch_hashes(once)
    manifest = _manifest("review", source, _tasks_of(once), options, patches=patches, **_about(agents))
    return _start(manifest, trials, out, options, missing, options.max_cost)


def validate(source: str, out: Path, options: BatchOptions) -> Batch:
    if options.no_validate:
        raise InputError("`validate` cannot go with --no-validate.")
    if user_path(source).resolve() == (out / GRADABLE_TASKS).resolve():
        raise InputError(f"{source} would be overwritten by the gradable tasks. Choose another --out.")
    source, tasks = _load(source, options, out)
    grading = options.part(GradingOptions)
    trials = [Trial(loaded, grading, GOLD, validate_only=True) for loaded in tasks]
    batch = _start(_manifest("validate", source, tasks, options), trials, out, options)
    if not (batch.stopped or batch.plan):
        _write_gradable(source, tasks, options, out)
    return batch


def regrade(run: Path, out: Path, given: RegradeOptions) -> Batch:
    old = read_run_manifest(run)
    if run.resolve() == out.resolve():
        raise InputError("`regrade` keeps the run as it is. Choose another --out.")
    changes = given.model_dump(exclude_unset=True, exclude={"tasks"})
    options = RunOptions.of_run(old, **changes)
    source = pinned_source(given.tasks, options.loader) if given.tasks else old.source
    try:
        tasks = tasks_of_run(old, old.tasks, source)
    except InputError as problem:
        raise InputError(f"{problem} If the run's tasks have moved, name them with --tasks.") from None
    keep_out_of_sandboxes(tasks, {"--out": out, "The cache": options.cache})
    hashes = task_hashes(tasks, options.cache)
    if not given.tasks and (changed := [name for name in hashes if hashes[name] != old.tasks[name]]):
        raise InputError(
            f"Task {changed[0]!r} has changed since the run. To grade against the tasks as they are now, "
            f"give --tasks {source}."
        )
    binding = options.to_store("binding")
    manifest = old.model_copy(
        update={
            "run_id": secrets.token_hex(8),
            "regraded_from": old.run_id,
            "version": __version__,
            "grader": code_digest(),
            "source": _place(source),
            "settings": old.settings | {name: binding[name] for name in changes.keys() & binding.keys()},
            "tasks": old.tasks | hashes,
        }
    )
    with RunFolder(out) as folder:
        if not (begun := folder.manifest()):
            folder.copy_from(run, manifest.model_copy(update={"grader": ""}))  # nothing is graded by ours yet
        elif begun.regraded_from != old.run_id:
            raise InputError(f"{out} holds another run. Choose another --out.")
        else:
            manifest = folder.reconcile(manifest, {})
        return carry_out(folder, manifest, [], options)


def prepare(source: str, options: PrepareOptions) -> dict[str, Exception | None]:
    """Build every environment ahead of a batch. Returns what went wrong, by task."""
    from probe_resume.pipeline.agents.choose_actor import prepare_agent

    def build(loaded: LoadedTask) -> tuple[str, Exception | None]:
        try:
            with (
                interruptible(stopper.check_running),
                prepared.use(loaded, options.part(GradingOptions)) as task,
            ):
                task.prepare()
                task.record_downloads()
        except (HarnessFault, InputError, Ungradable, OSError) as problem:
            return loaded.task.instance_id, problem
        finally:
            prepared.drop(loaded)
        return loaded.task.instance_id, None

    tasks = load_tasks(source, options)
    prepare_agent(options.agent, options.cache, {"TASKS": user_path(source)})
    keep_out_of_sandboxes(tasks, {"The cache": options.cache})
    stopper = Stopper()
    with PreparedTasks(options.sandbox) as prepared:
        prepared.require_a_backend(tasks)
        announce(survey := Survey(tasks, prepared.backends))
        by_id = {each.task.instance_id: each for each in tasks}
        ordered = [by_id[name] for name in task_order((each.task for each in tasks), survey)]
        built = filter(None, on_threads(build, ordered, options.workers or DEFAULT_WORKERS, stopper))
        found = {}
        for name, problem in tqdm(built, "Preparing", len(tasks), unit="task", disable=None):
            found[name] = problem
            if cap := survey.exceeded_cap():  # more pulls would only push out what has been prepared
                stopper.stop(BatchStopped(_OVER_THE_CAP.format(disk_size(cap))))
    if stopper.stopped:
        raise HarnessFault(str(stopper.stopped))
    return {loaded.task.instance_id: found[loaded.task.instance_id] for loaded in tasks}


def _load(source: str, options: BatchOptions, out: Path) -> tuple[str, list[LoadedTask]]:
    """The tasks, and their source with the Hub's commit named: that of the run in `out`, if there is one."""
    earlier = read_run_manifest(out).source if (out / MANIFEST).is_file() else None
    source = pinned_source(source, options.loader, earlier)
    return source, load_tasks(source, options)


def _limit_trials(number: int) -> None:
    if number > MAX_TRIALS:
        raise InputError(f"A batch can hold at most {MAX_TRIALS:,} trials.")


def _agents(options: RunOptions, tasks: Sequence[LoadedTask], out: Path) -> tuple[RunOptions, AgentSettings]:
    """The options with their defaults spelled out, and the agents that they make. Raises InputError."""
    # Imported here, since grading a patch needs no model.
    from probe_resume.pipeline.agents.prompts.custom import choose_templates
    from probe_resume.pipeline.strategies.solve import check_settings

    spelled_out = options.models_spelled_out() | {"critic": options.access}
    templates = choose_templates(options.prompts, out, _prompts_hash(out))
    check_settings(options.agent_settings(templates))
    if not (options.time_limit or any(each.task.time_limit for each in tasks)):
        spelled_out["time_limit"] = DEFAULT_TIME_LIMIT
    if options.agent and (agent_file := user_path(options.agent)).is_file():
        spelled_out["agent"] = str(agent_file.absolute())
    options = options.model_copy(update=spelled_out)
    return options, options.agent_settings(templates)


def _about(agents: AgentSettings) -> dict[str, Any]:
    """For the manifest."""
    from probe_resume.pipeline.trial.solve import agent_hashes

    endpoints = tuple({model.base_url or "": None for model in agents.models.values()})
    return {"hashes": agent_hashes(agents), "endpoints": endpoints}


def _predicted(
    tasks: Sequence[LoadedTask], predictions: str, options: GradeOptions, agents: AgentSettings | None = None
) -> tuple[list[Trial], list[Result]]:
    """A trial for each patch, and a result for each that is missing."""
    from probe_resume.pipeline.tasks.predictions import load_predictions

    found: Mapping[str, Mapping[str, bytes | None]]
    if predictions == GOLD:
        found = {GOLD: {each.task.instance_id: None for each in tasks}}
    else:
        found = load_predictions(user_path(predictions), tasks, options)
    trials, missing, grading = [], [], options.part(GradingOptions)
    for loaded in tasks:
        for model, patches in found.items():
            trial = Trial(loaded, grading, model, agents=agents, patch=patches.get(loaded.task.instance_id))
            if loaded.task.instance_id in patches:
                trials.append(trial)
            elif not options.only_predicted:
                detail = "The predictions hold no patch for this task."
                missing.append(trial.result("unresolved", reason=NO_PREDICTION, detail=detail, folder=None))
    return trials, missing


def _reference_to_review(loaded: LoadedTask) -> bytes:
    if not (loaded.key.reference_patch.strip() or isinstance(loaded.key, Unsupported)):
        raise InputError(f"Task {loaded.task.instance_id!r} has no reference patch to review. Use --skip.")
    return loaded.key.reference_patch


def _patch_hashes(trials: Sequence[Trial]) -> dict[str, dict[str, str]]:
    hashes: dict[str, dict[str, str]] = {}
    for trial in trials:
        hashes.setdefault(trial.loaded.task.instance_id, {})[trial.model] = digest(trial.patch)
    return hashes


def _tasks_of(trials: Sequence[Trial]) -> list[LoadedTask]:
    return list({trial.loaded.task.instance_id: trial.loaded for trial in trials}.values())


def _prompts_hash(out: Path) -> str | None:
    if not (out / MANIFEST).is_file():
        return None
    with RunFolder(out) as folder:
        return folder.prompts_hash()


def _place(source: str) -> str:
    return str(user_path(source).absolute()) if user_path(source).exists() else source


def _manifest(
    command: Command, source: str, tasks: Sequence[LoadedTask], options: BatchOptions, **fields: Any
) -> RunManifest:
    return RunManifest(
        command=command,
        grader=code_digest(),
        source=_place(source),
        settings=options.to_store("binding"),
        noted=options.to_store("noted"),
        tasks=task_hashes(tasks, options.cache),
        networks={
            each.task.instance_id: digest(each.task.network) for each in tasks if options.network != "none"
        },
        **fields,
    )


def _start(
    manifest: RunManifest,
    trials: Sequence[Trial],
    out: Path,
    options: BatchOptions,
    known: Sequence[Result] = (),
    cap: float | None = None,
) -> Batch:
    keep_out_of_sandboxes(_tasks_of(trials), {"--out": out, "The cache": options.cache})
    if options.tiers:
        tiers = read_manifest(user_path(options.tiers))
        refuse_circular(tiers, out / RESULTS, {trial.model for trial in trials})
    if options.dry_run:
        return dry_run(out, trials, options, cap)
    with RunFolder(out) as folder:
        manifest = folder.reconcile(manifest, type(options)().to_store("binding"))
        return carry_out(folder, manifest, trials, options, known, cap)


def _write_gradable(source: str, tasks: Sequence[LoadedTask], options: BatchOptions, out: Path) -> None:
    """The gradable tasks, and a manifest with no answer in it. A task with an error is in neither."""
    by_id = {result.instance_id: result for result in read_results(out) if result.outcome != "error"}
    judged = [(loaded, by_id[name]) for loaded in tasks if (name := loaded.task.instance_id) in by_id]
    write_task_set(
        [loaded for loaded, result in judged if result.outcome == "resolved"], out / GRADABLE_TASKS
    )
    provenance = Provenance(task_set=public_name(source))
    manifest = TaskManifest(
        provenance=read_manifest(user_path(options.tiers)).provenance if options.tiers else provenance,
        tiers={result.instance_id: result.tier for _, result in judged},
        labels={each.task.instance_id: each.task.labels for each, _ in judged if each.task.labels},
        excluded={
            result.instance_id: Exclusion.model_validate({"reason": result.reason, "evidence": result.detail})
            for _, result in judged
            if result.outcome == "excluded"
        },
    )
    write_manifest(manifest, out / TASK_MANIFEST)
