"""One trial, from plain data to its record. Threads and a cluster's workers call this same function."""

import errno
import logging
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Protocol

from probe_resume.pipeline.agents.meter import Account
from probe_resume.pipeline.core.errors import BatchStopped, HarnessFault, InputError, Ungradable
from probe_resume.pipeline.core.files import write_whole
from probe_resume.pipeline.core.phases import reporting_phases
from probe_resume.pipeline.core.records import Result, Usage
from probe_resume.pipeline.core.text import storable
from probe_resume.pipeline.runs.status import TrialStatus
from probe_resume.pipeline.runs.trial_folder import TrialFolder
from probe_resume.pipeline.sandbox.interruption import interruptible
from probe_resume.pipeline.trial.audit import audit
from probe_resume.pipeline.trial.claims import ClaimLost, stored_claims
from probe_resume.pipeline.trial.grade import grade_claims, grade_prediction, grade_review
from probe_resume.pipeline.trial.jobs import GradePatch, GradeReference, Regrade, Review, Solve, Validate
from probe_resume.pipeline.trial.plan import Trial
from probe_resume.pipeline.trial.prepare import PreparedTask, PreparedTasks
from probe_resume.pipeline.trial.regrade import regrade
from probe_resume.pipeline.trial.solve import solve
from probe_resume.pipeline.trial.states import trim_states

_log = logging.getLogger(__name__)
_DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class BatchAccount(Account, Protocol):
    """The batch, as a trial sees it."""

    def check_running(self) -> None:
        """Raise BatchStopped if even work that costs nothing must end."""

    def report(self, status: TrialStatus) -> None:
        """Take note of what a trial is doing."""


def run_trial(trial: Trial, folder: TrialFolder, tasks: PreparedTasks, batch: BatchAccount) -> Result:
    """Goes on from whatever an earlier try left in `folder`. Raises only BatchStopped."""
    account = TrialAccount(trial, batch)
    try:
        folder.path.mkdir(parents=True, exist_ok=True)
        if isinstance(trial.job, GradePatch | Review):  # first, so that even an excluded one can be regraded
            folder.claim(1).patch.write_bytes(trial.job.patch)
        with set_up(trial, tasks, account) as task:
            if not folder.environment.exists():  # a regrade keeps the agents' own
                write_whole(folder.environment, task.environment.model_dump_json().encode())
            return _do_job(trial, task, folder, account)
    except Exception as problem:
        return result_of_failure(problem, trial, folder, account)


def _do_job(trial: Trial, task: PreparedTask, folder: TrialFolder, account: Account) -> Result:
    match job := trial.job:
        case Validate() | GradeReference() | GradePatch():
            return grade_prediction(trial, job, task, folder)
        case Regrade():
            return regrade(trial, job, task, folder)
        case Solve():
            result = _solve_and_grade(trial, job, task, folder, account)
        case Review():
            result = _review_and_grade(trial, job, task, folder, account)
    result = audit(result, task, job.agents.command_timeout)
    if loop := folder.loop_record():  # last, since until now an interruption could need every state
        trim_states(folder, loop, job.agents.keep_states_mb)
    return result


def _solve_and_grade(
    trial: Trial, job: Solve, task: PreparedTask, folder: TrialFolder, account: Account
) -> Result:
    if stored := stored_claims(folder):
        try:
            return grade_claims(trial, stored, task, folder)
        except ClaimLost as lost:
            _log.warning("A trial goes through its loop again, from its checkpoint. %s", lost)
    with solve(trial, job, task, folder, account) as claims:
        return grade_claims(trial, claims, task, folder)


def _review_and_grade(
    trial: Trial, job: Review, task: PreparedTask, folder: TrialFolder, account: Account
) -> Result:
    if not (loop := folder.loop_record()):
        with solve(trial, job, task, folder, account) as claims:
            loop = claims.loop
    return grade_review(trial, job.patch, loop, task, folder)


@contextmanager
def set_up(trial: Trial, tasks: PreparedTasks, account: "TrialAccount") -> Iterator[PreparedTask]:
    """Prepare and validate. Inside, the batch sees this thread's phases and can end its commands."""
    with (
        interruptible(account.batch.check_running),
        reporting_phases(account.enter_phase),
        tasks.use(trial.loaded, trial.grading) as task,
    ):
        task.prepare()
        task.validate()
        yield task


def result_of_failure(
    problem: Exception, trial: Trial, folder: TrialFolder, account: "TrialAccount"
) -> Result:
    """The type of an exception decides who is to blame. Raises BatchStopped where nothing is recorded."""
    if isinstance(problem, BatchStopped):
        raise problem
    account.batch.check_running()  # Ctrl-C also ends the programs that we run, and that is not their failure
    if any(isinstance(each, OSError) and each.errno in _DISK_FULL for each in (problem, problem.__cause__)):
        raise BatchStopped(f"The disk is full: {problem}.") from problem
    spent = {"cost_usd": account.spent.cost_usd} if account.spent.replies else {}
    if isinstance(problem, Ungradable):
        with suppress(OSError):
            folder.exclusion_log.write_text(storable(problem.log or problem.detail), encoding="utf-8")
        return trial.excluded(problem, **spent)
    _log.debug("%s failed", trial.key, exc_info=problem)
    with suppress(OSError):
        folder.fault.write_text(storable("".join(traceback.format_exception(problem))), encoding="utf-8")
    expected = isinstance(problem, HarnessFault | InputError)
    reason, detail = ("fault", str(problem)) if expected else ("crash", repr(problem))
    return trial.result("error", reason=reason, detail=storable(detail), **spent)


class TrialAccount:
    """Passes one trial's charges on to its batch, and tells the batch what the trial is doing."""

    def __init__(self, trial: Trial, batch: BatchAccount) -> None:
        self.batch = batch
        self.spent = Usage()
        instance_id, model, number = trial.key
        now = time.time()
        self._status = TrialStatus(
            instance_id=instance_id,
            model=model,
            trial=number,
            phase="starting",
            started_at=now,
            phase_started_at=now,
            spent=self.spent,
        )

    def charge(self, usage: Usage) -> None:
        self.spent += usage
        self.batch.charge(usage)
        self._report(spent=self.spent)

    def check(self) -> None:
        self.batch.check()

    def enter_phase(self, name: str) -> None:
        if name not in (self._status.phase, "starting"):
            _log.debug("%s, trial %d: %s", self._status.instance_id, self._status.trial, name)
            self._report(phase=name, phase_started_at=time.time())

    def _report(self, **changes: object) -> None:
        self._status = self._status.model_copy(update=changes)
        self.batch.report(self._status)
