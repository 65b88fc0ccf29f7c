"""Exporting a run, one trial at a time."""

import json
import shutil
from dataclasses import dataclass, field
from pathlib import Path

from probe_resume.pipeline.core.errors import InputError
from probe_resume.pipeline.core.plain import digest
from probe_resume.pipeline.core.records import NO_PREDICTION, Result
from probe_resume.pipeline.export import atif, swebench
from probe_resume.pipeline.export.destination import FileNames, append, staged, write_json
from probe_resume.pipeline.runs.manifest import manifest_beside
from probe_resume.pipeline.runs.results import read_results, results_file
from probe_resume.pipeline.runs.trial_folder import ClaimFiles, TrialFolder, is_stored


@dataclass
class Exported:
    summaries: dict[str, swebench.Summary] = field(default_factory=dict)  # by `<model>.trial-<n>`
    trajectories: int = 0
    checks: set[str] = field(default_factory=set)  # their files


def export_run(run: Path, out: Path) -> Exported:
    file = results_file(run)
    results = sorted(read_results(file), key=lambda result: (result.model, result.trial, result.instance_id))
    if not results:
        raise InputError(f"{file} holds no results yet.")
    manifest = manifest_beside(file)
    tasks = frozenset(result.instance_id for result in results).union(manifest.tasks if manifest else ())
    critic = manifest.settings.get("critic_model") if manifest else None
    exported, model_files, task_files = Exported(), FileNames(), FileNames()
    try:
        with staged(out) as stage:
            for result in results:
                folder = TrialFolder.of(file.parent, result)
                group = f"{model_files[swebench.model_name(result)]}.trial-{result.trial}"
                task = task_files[result.instance_id]
                summary = exported.summaries.setdefault(group, swebench.Summary(tasks))
                summary.scripted |= result.scripted
                predictions = stage / f"predictions/{group}.jsonl"
                _export_patch(result, folder, summary, predictions, stage / "reports" / group / task)
                _export_checks(result, stage, task, exported.checks)
                if folder and (events := list(folder.events())):
                    document = atif.trajectory(result, events, str(critic) if critic else None)
                    write_json(stage / "trajectories" / group / f"{task}.json", document)
                    exported.trajectories += 1
            for group, summary in exported.summaries.items():
                write_json(stage / f"reports/{group}.json", summary.report())
    except OSError as error:
        raise InputError(f"Cannot export to {out}: {error.filename or out}: {error.strerror}.") from None
    return exported


def _export_patch(
    result: Result, folder: TrialFolder | None, summary: swebench.Summary, predictions: Path, report: Path
) -> None:
    task = result.instance_id
    # None of these is a failed attempt, so none may be handed in as an empty patch.
    if result.outcome == "excluded":
        summary.excluded[task] = result.reason
        return
    if not result.is_final:
        (summary.unpredicted if result.reason == NO_PREDICTION else summary.errors).add(task)
        return

    files = None
    if result.claims:
        files = folder and folder.claim(
            len(result.claims) if result.submitted is None else result.submitted + 1
        )
        if not files or not is_stored(files.patch):
            raise _incomplete(result, "patch")
    patch = files.patch.read_bytes() if files else b""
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
    if not (text and folder and files):
        summary.empty.add(task)
        return

    append(report / "patch.diff", patch)
    # An agent's claim is graded as a whole state, and its patch apart. A prediction is only a patch.
    resolved = _export_grade(result, files if result.patch_resolved is None else folder.patch_alone, report)
    (summary.resolved if resolved else summary.unresolved).add(task)


def _export_grade(result: Result, files: ClaimFiles, report: Path) -> bool:
    if not (grade := files.grade()):
        raise _incomplete(result, "grade")
    write_json(report / "report.json", swebench.instance_report(result, grade))
    if is_stored(files.log):
        shutil.copyfile(files.log, report / "test_output.txt")
    return grade.resolved


def _export_checks(result: Result, stage: Path, task: str, written: set[str]) -> None:
    """Those that fail on a claim which the hidden tests pass, and pass on the reference."""
    for number, claim in enumerate(result.claims, 1):
        for check in claim.checks:
            name = f"checks/{task}/{digest(check.script)[:10]}.sh"
            if check.audit != "missed_by_hidden_tests" or name in written:
                continue
            written.add(name)
            append(stage / name, check.script.encode())
            found_in = {"model": swebench.model_name(result), "trial": result.trial, "claim": number}
            entry = {"instance_id": result.instance_id, "file": name, **found_in, **check.model_dump()}
            append(stage / "checks/index.jsonl", json.dumps(entry).encode() + b"\n")


def _incomplete(result: Result, part: str) -> InputError:
    return InputError(
        f"The {part} of trial {result.trial} of task {result.instance_id!r} is missing or damaged. "
        "Exporting needs the whole run folder, not only results.jsonl."
    )
