"""Is a task gradable offline? Found by running it: the reference patch must pass, and no patch must fail."""

from pathlib import Path

from probe_resume.graders.evidence import network_line, telling_line
from probe_resume.graders.grader import Graded, Grader
from probe_resume.graders.judge import some
from probe_resume.pipeline.core.cache import cached
from probe_resume.pipeline.core.errors import ExclusionReason, Ungradable
from probe_resume.pipeline.core.plain import Plain, digest
from probe_resume.pipeline.core.records import Grade


class Validation(Plain):
    reason: ExclusionReason | None = None  # None: gradable
    detail: str | None = None
    reference: Grade | None = None  # what to pass to the grader; None where the task is excluded


def validate(grader: Grader, cache: Path, repeats: int = 2) -> Validation:
    """Cached by content. A HarnessFault passes through and leaves nothing in the cache."""
    entry = cache / "validations" / f"{digest(grader.identity, repeats)}.json"
    cached(entry, lambda path: path.write_bytes(_validate(grader, repeats).model_dump_json().encode()))
    return Validation.model_validate_json(entry.read_bytes())


def _validate(grader: Grader, repeats: int) -> Validation:
    try:
        runs = [grader.grade_reference()]
        # A second wait for the time-out would only double the cost of finding it.
        if runs[0].grade.reason != "tests_timed_out":
            runs += [grader.grade_reference() for _ in range(repeats - 1)]
        if excluded := _judge_reference(runs):
            return excluded
        reference = _common([run.grade for run in runs])
        unpatched = grader.grade_unpatched(reference)
    except Ungradable as problem:
        return Validation(reason=problem.reason, detail=problem.detail)
    if not unpatched.grade.resolved:
        return Validation(reference=reference)
    skipped = [name for name, status in reference.fail_to_pass.items() if status != "passed"]
    if skipped and (line := network_line(runs[0].log, skipped)):
        return Validation(
            reason="network", detail=f"Offline, these are skipped: {some(skipped)}. Log: {line}"
        )
    targets = [f"{name} ({status})" for name, status in unpatched.grade.fail_to_pass.items()]
    detail = "The tests pass with no patch" + (f": {some(targets)}" if targets else ".")
    return Validation(reason="passes_unpatched", detail=detail)


def _judge_reference(runs: list[Graded]) -> Validation | None:
    failed = [run for run in runs if not run.grade.resolved]
    if not failed:
        first, *others = [run.grade.fail_to_pass | run.grade.pass_to_pass for run in runs]
        unsteady = [name for name in first if any(other.get(name) != first[name] for other in others)]
        detail = f"With the reference patch, these are skipped in some runs only: {some(unsteady)}"
        return Validation(reason="flaky", detail=detail) if unsteady else None
    grade, log = failed[0].grade, failed[0].log
    what = some(list(grade.failures)) if grade.reason == "tests_failed" and grade.failures else grade.detail
    reason: ExclusionReason
    if len(failed) < len(runs):
        reason, line = "flaky", telling_line(log, grade.failures)
        summary = f"The reference patch fails {len(failed)} of {len(runs)} runs"
    elif line := network_line(log, grade.failures):
        reason, summary = "network", "The reference patch fails for want of a network"
    else:
        reason, summary, line = (
            "reference_fails",
            "The reference patch fails",
            telling_line(log, grade.failures),
        )
    return Validation(reason=reason, detail=f"{summary}: {what}" + (f" Log: {line}" if line else ""))


def _common(grades: list[Grade]) -> Grade:
    """What candidates are held to: no test whose name changes by the run, and every liberty seen."""
    behind = {
        listed: {
            name: status
            for name, status in tests.items()
            if all(name in grade.behind.get(listed, {}) for grade in grades)
        }
        for listed, tests in grades[0].behind.items()
    }
    meddling = tuple(sorted({note for grade in grades for note in grade.meddling}))
    return grades[0].model_copy(update={"behind": behind, "meddling": meddling})
