"""Hands a batch's trials to a Dask cluster, and brings their records home."""

import secrets
import sys
from collections import Counter
from collections.abc import Generator, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any

from distributed import Client

from probe_resume.pipeline.batch.attempt import ENDING
from probe_resume.pipeline.batch.cluster import parcels, worker
from probe_resume.pipeline.batch.cluster.board import Board
from probe_resume.pipeline.batch.cluster.bookkeeper import Bookkeeper, SchedulerLost
from probe_resume.pipeline.batch.cluster.placement import Placement
from probe_resume.pipeline.batch.cluster.worker import Answer, Order
from probe_resume.pipeline.batch.job import Job
from probe_resume.pipeline.batch.ledger import Ledger
from probe_resume.pipeline.batch.options import BatchOptions
from probe_resume.pipeline.core.errors import BatchStopped, HarnessFault, InputError, Ungradable
from probe_resume.pipeline.core.files import write_whole
from probe_resume.pipeline.core.records import Result

_SECONDS_TO_CONNECT = 10


def run_on_cluster(
    jobs: Sequence[Job], out: Path, run_id: str, options: BatchOptions, ledger: Ledger
) -> Generator[Result | None]:
    """Yields None once it is set up, then each result as it comes, and None now and then."""
    try:
        client = Client(options.scheduler, timeout=_SECONDS_TO_CONNECT, set_as_default=False)
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"Cannot reach the Dask scheduler at {options.scheduler}: {error}") from None
    with client, Bookkeeper(Board(client, run_id), ledger) as bookkeeper:
        coordinator = _Coordinator(client, out, run_id, bookkeeper.name, options, ledger)
        if not client.nthreads():
            print("The cluster has no workers yet. Waiting for them.", file=sys.stderr)
        yield None
        yield from coordinator.run(jobs)


class _Coordinator:
    def __init__(
        self, client: Any, out: Path, run_id: str, name: str, options: BatchOptions, ledger: Ledger
    ) -> None:
        self._client, self._out, self._run_id, self._name = client, out, run_id, name
        self._options, self._ledger = options, ledger
        self._board = Board(client, run_id)
        self._edition = worker.edition()
        self._running: dict[Any, tuple[Order, str]] = {}
        self._finished: SimpleQueue[Any] = SimpleQueue()
        self._parcel_names: dict[str, str | None] = {}
        self._refusal: InputError | None = None

    def run(self, jobs: Sequence[Job]) -> Iterator[Result | None]:
        ledger, placement = self._ledger, Placement((worker.environment_name(job), job) for job in jobs)
        while (self._running or (placement and not ledger.stopped)) and not self._is_cut_off():
            try:
                if placement and not ledger.stopped:
                    yield from self._hand_out(placement)
                with suppress(Empty):
                    yield from self._take(self._finished.get(timeout=0.2))
            except OSError as error:
                ledger.stop(BatchStopped(f"Cannot go on: {error}."))
            yield None
        if self._refusal:
            raise self._refusal

    def _is_cut_off(self) -> bool:
        if self._client.status != "running":
            self._ledger.stop(SchedulerLost("The Dask scheduler no longer answers."))
        return isinstance(self._ledger.stopped, SchedulerLost)

    def _hand_out(self, placement: Placement[Job]) -> Iterator[Result]:
        threads = self._client.nthreads()
        if newcomers := [address for address in threads if address not in placement.homes]:
            asked = self._client.run(
                worker.cached_environments, self._options.sandbox, workers=newcomers, on_error="ignore"
            )
            placement.homes.update({address: set(asked.get(address, ())) for address in newcomers})
        busy = Counter(address for _, address in self._running.values())
        room = (self._options.workers or sum(threads.values())) - len(self._running)
        free = {address: count - busy[address] for address, count in threads.items()}
        for job, address in islice(placement.place(free), max(0, room)):
            try:
                self._submit(self._order(job), address)
            except Ungradable as problem:
                yield job.result("excluded", reason=problem.reason, detail=problem.detail)
            except HarnessFault as fault:
                yield job.result("error", reason="fault", detail=str(fault))

    def _order(self, job: Job) -> Order:
        if (name := worker.environment_name(job)) not in self._parcel_names:
            self._parcel_names[name] = parcels.parcel_name(job.loaded.task.environment, self._options.cache)
        return Order(
            job=job,
            run_id=self._run_id,
            coordinator=self._name,
            edition=self._edition,
            sandbox=self._options.sandbox,
            capped=self._ledger.cap is not None,
            files=worker.folder_files(self._out / job.folder),
            parcel_name=self._parcel_names[name],
        )

    def _submit(self, order: Order, address: str) -> None:
        # If that worker dies, Dask gives the trial to another.
        future = self._client.submit(
            _Call(order), key=f"trial-{secrets.token_hex(8)}", workers=[address], allow_other_workers=True
        )
        self._running[future] = order, address
        future.add_done_callback(lambda _: self._finished.put(future))

    def _take(self, future: Any) -> Iterator[Result]:
        order, address = self._running.pop(future)
        job = order.job
        try:
            answer: Answer = future.result()
        except Exception as fault:  # such as a trial whose workers kept dying
            if not self._is_cut_off():
                yield job.result("error", reason="fault", detail=f"On the cluster: {fault!r}")
            return
        finally:
            future.release()
        if answer.needs == "parcel":
            try:
                parcel = parcels.pack(job.loaded.task.environment, self._options.cache)
            except Exception as fault:  # on one machine too, it would end this trial alone
                yield job.result("error", reason="fault", detail=f"Cannot pack the source: {fault!r}")
            else:
                self._submit(replace(order, parcel=parcel), address)
        elif answer.needs == "agent_parcel" and job.solver:
            parcel = parcels.pack_agent(str(job.solver.search.agent))
            self._submit(replace(order, agent_parcel=parcel), address)
        elif isinstance(answer.stopped, InputError):
            self._refusal = answer.stopped
            self._ledger.stop(BatchStopped(str(answer.stopped)))
        else:
            _store(answer.files, self._out / job.folder)
            if answer.stopped:
                self._ledger.stop(answer.stopped)
            if answer.result:
                yield answer.result
            self._board.forget_journals(job.folder)


class _Call:
    """Hides an order from Dask, which would search its every field for other tasks."""

    def __init__(self, order: Order) -> None:
        self._order = order

    def __call__(self) -> Answer:
        return worker.carry_out(self._order)


def _store(files: dict[str, bytes], folder: Path) -> None:
    if files:
        folder.mkdir(parents=True, exist_ok=True)
    # Grades and the ending vouch for the other files, so the old ones go first and the new ones come last.
    for pattern in ("*.json", "claim-*", "patch-alone.*"):
        for old in folder.glob(pattern):
            old.unlink()
    for name in sorted(files, key=lambda name: (name == ENDING, name.endswith(".json"))):
        write_whole(folder / Path(name).name, files[name])
