"""Is a task gradable offline? Found by running it: the reference patch must pass, and no patch must fail."""

from pathlib import Path

from probe_resume.graders.evidence import may_be_disturbed, network_line, quoting
from probe_resume.graders.interface import Graded, RunsTests
from probe_resume.graders.judge import some
from probe_resume.pipeline.core.cache import cached
from probe_resume.pipeline.core.errors import ExclusionReason, Ungradable
from probe_resume.pipeline.core.plain import Plain
from probe_resume.pipeline.core.records import Grade
from probe_resume.pipeline.core.text import storable


class _Validation(Plain):
    """A cache entry: the reference's grade, or else the exclusion."""

    reference: Grade | None = None
    reason: ExclusionReason = "invalid_task"
    detail: str = ""
    log: str = ""


def validated_reference(grader: RunsTests, entry: Path, repeats: int) -> Grade:
    """What candidates are held to, cached at `entry`. Raises Ungradable where the task is excluded."""
    cached(entry, lambda path: path.write_bytes(_validate(grader, repeats).model_dump_json().encode()))
    found = _Validation.model_validate_json(entry.read_bytes())
    if found.reference is None:
        raise Ungradable(found.reason, found.detail, found.log)
    return found.reference


def _validate(grader: RunsTests, repeats: int) -> _Validation:
    """Raises, and so caches nothing, unless the tests ran undisturbed to their end."""
    runs: list[Graded] = []
    for _ in range(repeats):
        runs.append(grader.retry_if_disturbed(grader.run_reference))
        if may_be_disturbed(runs[-1].grade, runs[-1].log):
            raise _failing(runs)
    reference = _common([run.grade for run in runs])
    if not all(run.grade.resolved for run in runs):
        problem: Ungradable | None = _failing(runs)
    else:
        problem = _unsteady(runs) or _passing(grader.grade_unpatched(reference), reference, runs[0].log)
    if problem:
        return _Validation(reason=problem.reason, detail=storable(problem.detail), log=storable(problem.log))
    return _Validation(reference=reference)


def _failing(runs: list[Graded]) -> Ungradable:
    failed = [run for run in runs if not run.grade.resolved]
    grade, log = failed[-1].grade, failed[-1].log
    what = some(list(grade.failures)) if grade.reason == "tests_failed" and grade.failures else grade.detail
    if len(failed) < len(runs):
        detail = f"The reference patch fails {len(failed)} of {len(runs)} runs: {what}"
        return Ungradable("flaky", quoting(detail, log, grade.failures), log)
    if line := network_line(log, grade.failures):
        detail = f"The reference patch fails for want of a network: {what} Log: {line}"
        return Ungradable("network", detail, log)
    detail = f"The reference patch fails: {what}"
    return Ungradable("reference_fails", quoting(detail, log, grade.failures), log)


def _unsteady(runs: list[Graded]) -> Ungradable | None:
    first, *others = [run.grade.fail_to_pass | run.grade.pass_to_pass for run in runs]
    if names := [name for name in first if any(other.get(name) != first[name] for other in others)]:
        detail = f"With the reference patch, these are skipped in some runs only: {some(names)}"
        return Ungradable("flaky", detail, "\n".join(run.log for run in runs))
    return None


def _passing(unpatched: Graded, reference: Grade, reference_log: str) -> Ungradable | None:
    if not unpatched.grade.resolved:
        return None
    skipped = [name for name, status in reference.fail_to_pass.items() if status != "passed"]
    if skipped and (line := network_line(reference_log, skipped)):
        detail = f"Offline, these are skipped: {some(skipped)} Log: {line}"
        return Ungradable("network", detail, reference_log)
    targets = [f"{name} ({status})" for name, status in unpatched.grade.fail_to_pass.items()]
    detail = "The tests pass with no patch" + (f": {some(targets)}" if targets else ".")
    return Ungradable("passes_unpatched", detail, unpatched.log)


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
    tamper_signs = tuple(sorted({note for grade in grades for note in grade.tamper_signs}))
    return grades[0].model_copy(update={"behind": behind, "tamper_signs": tamper_signs})
