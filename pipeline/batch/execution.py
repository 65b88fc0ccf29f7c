"""Carries out a list of jobs in a run folder, leaving out those that are done."""

import resource
import signal
import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from probe_resume.pipeline.batch.job import Job, key_of
from probe_resume.pipeline.batch.ledger import Ledger
from probe_resume.pipeline.batch.options import DEFAULT_WORKERS, BatchOptions
from probe_resume.pipeline.batch.progress import Progress
from probe_resume.pipeline.batch.run_folder import RunFolder
from probe_resume.pipeline.batch.threads import run_on_threads
from probe_resume.pipeline.core.errors import BatchStopped, InputError
from probe_resume.pipeline.core.records import Outcome


class Interrupted(BatchStopped):
    """By Ctrl-C, or by the signal with which a job scheduler warns."""


@dataclass(frozen=True)
class Batch:
    """How a command ended. The results are in `folder`."""

    folder: Path
    outcomes: Counter[Outcome]  # of every trial in the folder
    pending: int = 0  # trials that were not finished, because the batch stopped
    stopped: BatchStopped | None = None
    spent_usd: float | None = 0.0  # interrupted tries included; None: the price is unknown


def pending_jobs(jobs: Sequence[Job], folder: RunFolder) -> list[Job]:
    done = {key_of(result) for result in folder.results() if result.outcome != "error"}
    return [job for job in jobs if job.key not in done]


def execute(
    jobs: Sequence[Job], folder: RunFolder, run_id: str, options: BatchOptions, cap: float | None
) -> Batch:
    ledger = Ledger(folder.spend_file, cap)
    outcomes = Counter(result.outcome for result in folder.results())
    if not jobs:
        return Batch(folder.path, outcomes, spent_usd=ledger.spent.cost_usd)
    _allow_many_files()
    if options.scheduler:
        if not find_spec("distributed"):
            raise InputError("--scheduler needs Dask. Install probe-resume with its `cluster` extra.")
        from probe_resume.pipeline.batch.cluster.coordinator import run_on_cluster

        results = run_on_cluster(jobs, folder.path, run_id, options, ledger)
    else:
        results = run_on_threads(
            jobs, folder.path, options.sandbox, options.workers or DEFAULT_WORKERS, ledger
        )
    label = "Scripted" if jobs[0].solver and jobs[0].solver.scripted else "Trials"
    pending = len(jobs)
    with stopping_on_signals(ledger), closing(results):
        next(results)  # what is wrong with the set-up is said before a bar is drawn
        with closing(Progress(label, pending, outcomes, ledger)) as progress:
            for result in results:
                try:
                    if result:
                        folder.record(result)
                        pending -= 1
                    progress.update(result.outcome if result else None)
                except BatchStopped as stop:
                    ledger.stop(stop)
    return Batch(folder.path, outcomes, pending, ledger.stopped if pending else None, ledger.spent.cost_usd)


@contextmanager
def stopping_on_signals(ledger: Ledger) -> Iterator[None]:
    """The first signal stops the batch in good order. A second one ends the process, which is safe too."""

    def stop(number: int, _: object) -> None:
        ledger.stop(Interrupted(f"Interrupted by {signal.Signals(number).name}."))
        signal.signal(number, signal.SIG_DFL)

    on_main_thread = threading.current_thread() is threading.main_thread()
    earlier = {each: signal.signal(each, stop) for each in (signal.SIGINT, signal.SIGTERM) if on_main_thread}
    try:
        yield
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)


def _allow_many_files() -> None:
    """Each sandbox and each model request holds a few, and the usual limit is 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 16_384)), hard))
