"""Plans the grading of what an earlier grader scored, so that a folder holds one grader's verdicts."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from probe_resume.pipeline.batch.loading import changed_since
from probe_resume.pipeline.batch.options import BatchOptions, RunOptions
from probe_resume.pipeline.core.plain import digest
from probe_resume.pipeline.core.records import Result, TrialKey
from probe_resume.pipeline.runs.folder import RunFolder, earlier_results
from probe_resume.pipeline.runs.manifest import RunManifest
from probe_resume.pipeline.runs.trial_folder import TrialFolder, is_stored
from probe_resume.pipeline.tasks.load import tasks_of_run
from probe_resume.pipeline.trial.options import GradingOptions
from probe_resume.pipeline.trial.plan import Trial


@dataclass(frozen=True)
class StoredResults:
    final: set[TrialKey]  # by today's grader
    to_repeat: dict[TrialKey, Result]  # errors, and tasks that had no prediction
    outdated: dict[TrialKey, Result]  # final, but by an earlier grader


def stored_results(folder: RunFolder, has_new_grader: bool) -> StoredResults:
    stored = StoredResults(set(), {}, earlier_results(folder.path))
    for result in folder.results():
        if not result.is_final:
            stored.to_repeat[result.key] = result
        elif has_new_grader:
            stored.outdated[result.key] = result
        else:
            stored.final.add(result.key)
            stored.outdated.pop(result.key, None)
    return stored


def with_regrading(
    pending: Sequence[Trial],
    stored: StoredResults,
    folder: RunFolder,
    manifest: RunManifest,
    options: BatchOptions,
) -> tuple[list[Trial], list[Result]]:
    """`pending` with every trial that awaits regrading, and the results of those that cannot have it."""
    ungraded = {
        key: result
        for key, result in stored.to_repeat.items()
        if manifest.regraded_from and _has_claims(folder.trial(key))
    }
    trials = {trial.key: trial for trial in pending}
    others = [result for key, result in (ungraded | stored.outdated).items() if key not in trials]
    results = []
    for each in _stored_trials(others, folder, manifest, options) if others else ():
        if isinstance(each, Trial):
            trials[each.key] = each
        else:
            results.append(each)
    for key, result in stored.outdated.items():
        if key in trials and result.outcome != "excluded":  # one that was excluded may now be solved
            if trials[key].agents and not folder.trial(key).loop_record():
                del trials[key]
                results.append(_with_earlier_grades(result))
            else:
                trials[key] = replace(trials[key], earlier=result, regrade_only=True)
    return list(trials.values()), results


def _stored_trials(
    results: Sequence[Result], folder: RunFolder, manifest: RunManifest, options: BatchOptions
) -> list[Trial | Result]:
    """Those that the command did not choose, rebuilt from the manifest and their folders."""
    ids = {result.instance_id for result in results}
    tasks = {each.task.instance_id: each for each in tasks_of_run(manifest, ids)}
    changed = set(changed_since(manifest, tasks.values(), options.cache))
    agents = RunOptions.of_run(manifest).agent_settings() if manifest.command in ("run", "review") else None

    def rebuilt(result: Result) -> Trial | Result:
        name, patch_file = result.instance_id, folder.trial(result.key).claim(1).patch
        if name in changed or name not in tasks:
            fate = "has changed since the run" if name in tasks else f"is not in {manifest.source}"
            return _not_regraded(result, f"The task {fate}. Give `regrade` the tasks to use with --tasks.")
        is_prediction = manifest.patches.get(name, {}).get(result.model, digest(None)) != digest(None)
        if is_prediction and not is_stored(patch_file):
            if result.outcome != "excluded":
                return _with_earlier_grades(result)
            return _not_regraded(result, "Its patch is not stored. Continue the run to grade it.")
        return Trial(
            tasks[name].changed(tier=result.tier, labels=result.labels),
            options.part(GradingOptions),
            result.model,
            result.trial,
            agents=agents,
            patch=patch_file.read_bytes() if is_prediction else None,
            scripted=manifest.scripted,
            validate_only=manifest.command == "validate",
            regrade_only=True,
        )

    return [rebuilt(result) for result in results]


def _has_claims(folder: TrialFolder) -> bool:
    return bool(folder.loop_record()) or is_stored(folder.claim(1).patch)


def _with_earlier_grades(result: Result) -> Result:
    claims = tuple(claim.model_copy(update={"earlier_grade": True}) for claim in result.claims)
    return result.model_copy(update={"claims": claims})


def _not_regraded(result: Result, why: str) -> Result:
    return result.model_copy(update={"outcome": "error", "reason": "not_regraded", "detail": why})
