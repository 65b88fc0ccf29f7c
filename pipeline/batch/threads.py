"""Runs a batch's trials on threads of this process."""

from collections import deque
from collections.abc import Generator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path

from probe_resume.pipeline.batch.checks import require_a_backend
from probe_resume.pipeline.batch.job import Job
from probe_resume.pipeline.batch.ledger import Ledger
from probe_resume.pipeline.batch.trial import run_trial
from probe_resume.pipeline.batch.workshop import Workshop
from probe_resume.pipeline.core.errors import BatchStopped
from probe_resume.pipeline.core.records import Result
from probe_resume.pipeline.sandbox.interruption import interruptible
from probe_resume.pipeline.sandbox.settings import SandboxSettings


def run_on_threads(
    jobs: Sequence[Job], out: Path, settings: SandboxSettings, workers: int, ledger: Ledger
) -> Generator[Result | None]:
    """Yields None once it is set up, then each result as it comes, and None now and then."""
    waiting = deque(jobs)
    running: set[Future[Result]] = set()
    ahead: Future[None] | None = None

    def work(job: Job) -> Result:
        try:
            return run_trial(job, out / job.folder, workshop, ledger)
        except BatchStopped as stop:
            ledger.stop(stop)
            raise

    def check_wanted() -> None:
        if ledger.stopped:
            raise BatchStopped

    def get_ready(job: Job) -> None:
        # Whatever goes wrong here goes wrong again in the trial, which records it.
        with suppress(Exception), interruptible(check_wanted), workshop.ready(job.loaded, job.grading):
            pass

    with Workshop(settings) as workshop, ThreadPoolExecutor(workers + 1, "trial") as pool:
        require_a_backend((job.loaded for job in jobs), workshop.backends)
        yield None
        try:
            while running or (waiting and not ledger.stopped):
                while waiting and len(running) < workers and not ledger.stopped:
                    running.add(pool.submit(work, waiting.popleft()))
                    if (
                        len(running) == workers
                        and waiting
                        and waiting[0].solver
                        and (not ahead or ahead.done())
                    ):
                        ahead = pool.submit(get_ready, waiting[0])  # while the models think
                done, running = wait(running, 0.5, FIRST_COMPLETED)
                for future in done:
                    with suppress(BatchStopped):
                        yield future.result()
                yield None
        except BaseException:
            ledger.stop(BatchStopped("The batch was abandoned."))  # or leaving the pool would wait for it
            raise
