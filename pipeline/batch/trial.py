"""One trial, from plain data to its record. Threads and a cluster's workers call this same function."""

import errno
import traceback
from contextlib import suppress
from pathlib import Path

from probe_resume.pipeline.agents.meter import Meter
from probe_resume.pipeline.batch.attempt import attempt
from probe_resume.pipeline.batch.job import DEFAULT_TIME_LIMIT, Job
from probe_resume.pipeline.batch.ledger import BatchAccount
from probe_resume.pipeline.batch.scoring import score_attempt, score_patch
from probe_resume.pipeline.batch.workshop import Workshop
from probe_resume.pipeline.core.errors import BatchStopped, HarnessFault, InputError, Ungradable
from probe_resume.pipeline.core.records import Result
from probe_resume.pipeline.core.text import storable
from probe_resume.pipeline.sandbox.interruption import interruptible


def run_trial(job: Job, folder: Path, workshop: Workshop, account: BatchAccount) -> Result:
    """Goes on from whatever an earlier try left in `folder`. Raises only BatchStopped."""
    task, solver, meter = job.loaded.task, job.solver, None
    try:
        with interruptible(account.check_running), workshop.ready(job.loaded, job.grading) as ready:
            folder.mkdir(parents=True, exist_ok=True)
            if solver is None:
                return score_patch(job, ready, folder)
            time_limit = solver.time_limit or task.time_limit or DEFAULT_TIME_LIMIT
            meter = Meter(time_limit, solver.max_trial_cost, account)
            cache = workshop.backends.settings.cache
            with attempt(task.statement, solver, ready, folder, meter, cache) as ended:
                return score_attempt(job, ready, ended, folder)
    except BatchStopped:
        raise
    except Exception as problem:
        account.check_running()  # Ctrl-C also ends the programs that we run, and that is not their failure
        if isinstance(problem, OSError) and problem.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise BatchStopped(f"The disk is full: {problem}.") from problem
        spent = {"cost_usd": meter.cost_usd, "seconds": round(meter.seconds, 3)} if meter else {}
        if isinstance(problem, Ungradable):
            return job.result("excluded", reason=problem.reason, detail=storable(problem.detail), **spent)
        with suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            (folder / "fault.txt").write_text(storable(traceback.format_exc()), encoding="utf-8")
        expected = isinstance(problem, HarnessFault | InputError)
        reason, detail = ("fault", str(problem)) if expected else ("crash", repr(problem))
        return job.result("error", reason=reason, detail=storable(detail), folder=job.folder, **spent)
