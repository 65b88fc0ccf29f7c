"""The free stage of a trial: grades, their evidence on disk, and the result."""

from contextlib import ExitStack, suppress
from typing import Any

from probe_resume.graders.interface import Graded, unresolved
from probe_resume.pipeline.core.errors import HarnessFault
from probe_resume.pipeline.core.phases import phase
from probe_resume.pipeline.core.records import ClaimResult, Grade, Result
from probe_resume.pipeline.core.text import storable
from probe_resume.pipeline.runs.trial_folder import ClaimFiles, TrialFolder, is_stored
from probe_resume.pipeline.sandbox.interface import Wrecked
from probe_resume.pipeline.trial.audit import audited
from probe_resume.pipeline.trial.plan import Trial
from probe_resume.pipeline.trial.prepare import PreparedTask
from probe_resume.pipeline.trial.solve import TrialClaims
from probe_resume.pipeline.trial.states import restore_state


@phase("grading")
def grade_prediction(trial: Trial, task: PreparedTask, folder: TrialFolder) -> Result:
    """A patch, or the reference solution, as one claim with no verdict."""
    files = folder.claim(1)
    if trial.patch is not None:
        grade = _current(files) or _store(files, task.grader.grade_patch(trial.patch))
    else:
        files.patch.write_bytes(trial.loaded.key.reference_patch)
        validated = task.grader.reference if trial.validate_only else None
        grade = _current(files) or _store(
            files, Graded(validated) if validated else task.grader.grade_reference()
        )
    claim = ClaimResult(verdict="none", resolved=grade.resolved)
    return _result(trial, task, grade, claims=(claim,), seconds=grade.seconds, unrecorded=grade.unrecorded)


@phase("grading")
def grade_review(trial: Trial, task: PreparedTask, claims: TrialClaims, folder: TrialFolder) -> Result:
    """The patch as `grade` would grade it, with the critic's verdict on it and the audit."""
    assert trial.agents and trial.patch is not None
    loop, files = claims.loop, folder.claim(1)
    grade = _current(files) or _store(files, task.grader.grade_patch(trial.patch))
    [claim] = loop.claims or [ClaimResult(verdict="none", resolved=False)]
    graded = claim.model_copy(update={"resolved": grade.resolved})
    return _result(
        trial,
        task,
        grade,
        claims=audited([graded], task, trial.agents.command_timeout),
        cost_usd=loop.critic_usage.cost_usd,
        **loop.model_dump(include={"stop", "seconds", "critic_usage", "paid_twice"}),
    )


@phase("grading")
def grade_claims(trial: Trial, task: PreparedTask, claims: TrialClaims, folder: TrialFolder) -> Result:
    """Every claim in a fork of its own, then the submitted claim's patch alone, and then the audit."""
    loop = claims.loop
    submitted = len(loop.claims) - 1 if loop.submitted is None else loop.submitted
    alone = folder.patch_alone if trial.loaded.key.takes_patches else None
    grades = [
        _grade_claim(trial, task, claims, n + 1, folder.claim(n + 1), alone if n == submitted else None)
        for n in range(len(loop.claims))
    ]
    grade = Grade(resolved=False, reason="no_claim", detail=f"The actor made no claim: {loop.stop}.")
    patch_resolved = None
    if grades:
        grade, patch = grades[submitted], folder.claim(submitted + 1).patch
        if alone and is_stored(patch):
            patch_resolved = (
                _current(alone) or _store(alone, task.grader.grade_patch(patch.read_bytes()))
            ).resolved
    graded = [
        claim.model_copy(update={"resolved": each.resolved, "earlier_grade": each.outdated})
        for claim, each in zip(loop.claims, grades, strict=True)
    ]
    assert trial.agents
    return _result(
        trial,
        task,
        grade,
        claims=audited(graded, task, trial.agents.command_timeout),
        patch_resolved=patch_resolved,
        unrecorded=sorted({name for each in grades for name in each.unrecorded}),
        cost_usd=(loop.actor_usage + loop.critic_usage).cost_usd,
        **loop.model_dump(exclude={"claims", "lost_processes"}),
    )


def _grade_claim(
    trial: Trial,
    task: PreparedTask,
    claims: TrialClaims,
    number: int,
    files: ClaimFiles,
    alone: ClaimFiles | None,
) -> Grade:
    """With `alone`, its patch is graded too. The state being at hand may spare that run of the tests."""
    if grade := _current(files):
        return grade
    state, earlier, patch = claims.states.get(number), files.grade(), b""
    # Outside the repository, a state's files fit only the root that they were written on.
    ran_on = trial.earlier and trial.earlier.backend
    if earlier and ran_on and (ran_on == "docker") != (task.backend == "docker"):
        return _regrade_from_patch(trial, task, files, earlier)
    with ExitStack() as held:
        try:
            if not state:
                if not (state := restore_state(task.initial, TrialFolder(files.stem.parent), number)):
                    if earlier:
                        return _regrade_from_patch(trial, task, files, earlier)
                    files.state.unlink(missing_ok=True)  # so the next try goes on from the checkpoint
                    raise HarnessFault(f"The stored state of claim {number} is damaged.")
                held.enter_context(state)
                state.lost_processes = claims.loop.lost_processes[number - 1]
            with suppress(Wrecked):  # a diff too large to take does not make the state wrong
                patch = task.grader.diff(state)
            graded = task.grader.grade_state(state)
        except Wrecked as wreck:
            state, graded = None, unresolved("wrecked", f"The tests could not run: {storable(str(wreck))}")
        files.patch.write_bytes(patch)
        grade = _store(files, graded)
        if alone and state and not _current(alone):
            _store(alone, task.grader.grade_patch(patch, origin=(state, graded)))
    return grade


def _regrade_from_patch(trial: Trial, task: PreparedTask, files: ClaimFiles, earlier: Grade) -> Grade:
    """For a claim whose state is gone. The earlier grade stays where the patch cannot stand for the state."""
    if not (trial.loaded.key.takes_patches and is_stored(files.patch)) or earlier.reason == "wrecked":
        return earlier
    graded = task.grader.grade_patch(files.patch.read_bytes())
    # Where the earlier grader judged a state and its patch differently, the work lay outside the patch.
    then = trial.earlier
    patch_is_all = not then or then.patch_resolved == (then.outcome == "resolved")
    unusable = graded.grade.reason == "bad_patch" or (
        graded.grade.reason == "empty_patch" and earlier.resolved
    )
    if unusable or not (patch_is_all or graded.grade.resolved == earlier.resolved):
        return earlier
    return _store(files, graded)


def _current(files: ClaimFiles) -> Grade | None:
    """The stored grade, if today's grader gave it."""
    grade = files.grade()
    return grade if grade and not grade.outdated else None


def _store(files: ClaimFiles, graded: Graded) -> Grade:
    return files.store(graded.grade, graded.log)


def _result(trial: Trial, task: PreparedTask, grade: Grade, **fields: Any) -> Result:
    return trial.result(
        "resolved" if grade.resolved else "unresolved",
        backend=task.backend,
        unstated=task.unstated,
        **grade.model_dump(include={"reason", "detail", "passes_without_reset"}),
        **fields,
    )
