"""The free half of a trial: grades, their evidence on disk, and the result."""

import json
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from probe_resume.graders.grader import Graded, unresolved
from probe_resume.pipeline.batch.attempt import Attempt
from probe_resume.pipeline.batch.job import Job
from probe_resume.pipeline.batch.workshop import ReadyTask
from probe_resume.pipeline.core.files import write_whole
from probe_resume.pipeline.core.records import ClaimResult, Grade, Outcome, Result
from probe_resume.pipeline.core.text import storable
from probe_resume.pipeline.sandbox.interface import Snapshot, Wrecked


def score_patch(job: Job, ready: ReadyTask, folder: Path) -> Result:
    """A prediction, or the reference patch, as one claim with no verdict."""
    grader, patch = ready.grader, job.patch

    def grade() -> Graded:
        if patch is not None:
            return grader.grade_patch(patch)
        if job.validate_only and grader.reference:
            return Graded(grader.reference)
        return grader.grade_reference()

    (folder / "claim-1.patch").write_bytes(job.loaded.key.reference_patch if patch is None else patch)
    graded = _once(folder, "claim-1", grade)
    claim = ClaimResult(verdict="none", resolved=graded.resolved)
    return _result(job, ready, graded, claims=(claim,), seconds=graded.seconds)


def score_attempt(job: Job, ready: ReadyTask, attempt: Attempt, folder: Path) -> Result:
    ending = attempt.ending
    grades = [_grade_claim(ready, state, folder, f"claim-{n}") for n, state in enumerate(attempt.states, 1)]
    grade = Grade(resolved=False, reason="no_claim", detail=f"The actor made no claim: {ending.stop}.")
    patch_resolved = None
    if grades:
        submitted = len(grades) - 1 if ending.submitted is None else ending.submitted
        grade = grades[submitted]
        if job.loaded.key.takes_patches:
            patch = (folder / f"claim-{submitted + 1}.patch").read_bytes()
            patch_resolved = _once(folder, "patch-alone", lambda: ready.grader.grade_patch(patch)).resolved
    return _result(
        job,
        ready,
        grade,
        claims=tuple(
            claim.model_copy(update={"resolved": each.resolved})
            for claim, each in zip(ending.claims, grades, strict=True)
        ),
        patch_resolved=patch_resolved,
        cost_usd=(ending.actor_usage + ending.critic_usage).cost_usd,
        **ending.model_dump(include={"seconds", "submitted", "stop", "actor_usage", "critic_usage"}),
    )


def _grade_claim(ready: ReadyTask, restore: Callable[[], Snapshot], folder: Path, name: str) -> Grade:
    def grade() -> Graded:
        patch = b""
        try:
            state = restore()
            with suppress(Wrecked):  # a diff too large to take does not make the state wrong
                patch = ready.grader.diff(state)
            return ready.grader.grade_state(state)
        except Wrecked as wreck:
            return unresolved("wrecked", f"The tests could not run: {storable(str(wreck))}")
        finally:
            (folder / f"{name}.patch").write_bytes(patch)

    return _once(folder, name, grade)


def _once(folder: Path, name: str, grade: Callable[[], Graded]) -> Grade:
    """The stored grade, or else a new one. The grade's file is written last, so it vouches for the rest."""
    stored = folder / f"{name}.grade.json"
    with suppress(FileNotFoundError, ValueError):
        return Grade.model_validate_json(stored.read_bytes())
    graded = grade()
    (folder / f"{name}.log").write_text(graded.log, encoding="utf-8", errors="replace")
    # A grade names the agent's files, and those names need not be UTF-8.
    text = json.dumps(graded.grade.model_dump(), ensure_ascii=False, separators=(",", ":"))
    data = storable(text).encode()
    write_whole(stored, data)
    return Grade.model_validate_json(data)


def _result(job: Job, ready: ReadyTask, grade: Grade, **fields: Any) -> Result:
    outcome: Outcome = "resolved" if grade.resolved else "unresolved"
    return job.result(
        outcome, reason=grade.reason, detail=grade.detail, backend=ready.backend, folder=job.folder, **fields
    )
