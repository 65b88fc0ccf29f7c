"""Exporting a run, one trial at a time."""

import json
import shutil
from dataclasses import dataclass, field
from pathlib import Path

from probe_resume.pipeline.core.errors import InputError
from probe_resume.pipeline.export import atif, swebench
from probe_resume.pipeline.export.destination import FileNames, append, staged, write_json
from probe_resume.pipeline.export.stored import StoredTrial
from probe_resume.pipeline.report.provenance import manifest_of
from probe_resume.pipeline.runs.results import read_results, results_file


@dataclass
class Exported:
    summaries: dict[str, swebench.Summary] = field(default_factory=dict)  # by `<model>.trial-<n>`
    trajectories: int = 0


def export_run(run: Path, out: Path) -> Exported:
    file = results_file(run)
    results = sorted(read_results(file), key=lambda result: (result.model, result.trial, result.instance_id))
    if not results:
        raise InputError(f"{file} holds no results yet.")
    manifest = manifest_of(file)
    tasks = frozenset(result.instance_id for result in results).union(manifest.tasks if manifest else ())
    critic = manifest.settings.get("critic_model") if manifest else None
    exported, model_files, task_files = Exported(), FileNames(), FileNames()
    try:
        with staged(out) as stage:
            for result in results:
                trial = StoredTrial.of(file.parent, result)
                group = f"{model_files[swebench.model_name(result)]}.trial-{result.trial}"
                task = task_files[result.instance_id]
                summary = exported.summaries.setdefault(group, swebench.Summary(tasks))
                summary.scripted |= result.scripted
                _export_patch(
                    trial, summary, stage / f"predictions/{group}.jsonl", stage / "reports" / group / task
                )
                if events := list(trial.events()):
                    document = atif.trajectory(result, events, str(critic) if critic else None)
                    write_json(stage / "trajectories" / group / f"{task}.json", document)
                    exported.trajectories += 1
            for group, summary in exported.summaries.items():
                write_json(stage / f"reports/{group}.json", summary.report())
    except OSError as error:
        raise InputError(f"Cannot export to {out}: {error.filename or out}: {error.strerror}.") from None
    return exported


def _export_patch(trial: StoredTrial, summary: swebench.Summary, predictions: Path, report: Path) -> None:
    result, task = trial.result, trial.result.instance_id
    # Neither of these is the agent's failure, so neither may be handed in as an empty patch.
    if result.outcome == "excluded":
        summary.excluded[task] = result.reason
        return
    if result.outcome == "error":
        summary.errors.add(task)
        return

    patch = trial.patch()
    if not swebench.solved_by_patch(result, patch):
        summary.no_repository.add(task)
        return
    try:
        text = patch.decode() if patch.strip() else ""
    except UnicodeDecodeError:  # the harness writes model_patch as UTF-8, so it would test other bytes
        summary.not_utf8.add(task)
        append(report / "patch.diff", patch)
        return
    append(predictions, json.dumps(swebench.prediction(result, text)).encode() + b"\n")
    if result.patch_resolved not in (None, result.outcome == "resolved"):
        summary.differing.append(task)
    if not text:
        summary.empty.add(task)
        return

    grade = trial.patch_grade()
    (summary.resolved if grade.resolved else summary.unresolved).add(task)
    append(report / "patch.diff", patch)
    write_json(report / "report.json", swebench.instance_report(result, grade))
    if log := trial.patch_log():
        shutil.copyfile(log, report / "test_output.txt")
