"""Hands a batch's trials to a Dask cluster, and brings their records home."""

import logging
import secrets
from collections import Counter
from collections.abc import Generator, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from queue import Empty, SimpleQueue
from typing import Any

from distributed import Client

from probe_resume.pipeline.batch.budget import BatchBudget
from probe_resume.pipeline.batch.cluster import parcels, worker
from probe_resume.pipeline.batch.cluster.board import Board
from probe_resume.pipeline.batch.cluster.bookkeeper import Bookkeeper, SchedulerLost
from probe_resume.pipeline.batch.cluster.placement import Placement
from probe_resume.pipeline.batch.cluster.worker import Answer, Order
from probe_resume.pipeline.batch.options import BatchOptions
from probe_resume.pipeline.core.errors import BatchStopped, HarnessFault, InputError, Ungradable
from probe_resume.pipeline.core.records import Result
from probe_resume.pipeline.runs.folder import RunFolder
from probe_resume.pipeline.runs.trial_folder import trial_folder_name
from probe_resume.pipeline.trial.plan import Trial
from probe_resume.pipeline.trial.solve import agent_hashes

_log = logging.getLogger(__name__)
_SECONDS_TO_CONNECT = 10


def run_on_cluster(
    trials: Sequence[Trial], folder: RunFolder, run_id: str, options: BatchOptions, budget: BatchBudget
) -> Generator[Result | None]:
    """Yields None once it is set up, then each result as it comes, and None now and then."""
    try:
        client = Client(options.scheduler, timeout=_SECONDS_TO_CONNECT, set_as_default=False)
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"Cannot reach the Dask scheduler at {options.scheduler}: {error}") from None
    with client, Bookkeeper(Board(client, run_id), budget) as bookkeeper:
        coordinator = _Coordinator(client, folder, run_id, bookkeeper.name, options, budget)
        if not client.nthreads():
            _log.warning("The cluster has no workers yet. Waiting for them.")
        yield None
        yield from coordinator.run(trials)


class _Coordinator:
    def __init__(
        self,
        client: Any,
        folder: RunFolder,
        run_id: str,
        name: str,
        options: BatchOptions,
        budget: BatchBudget,
    ) -> None:
        self._client, self._folder, self._run_id, self._name = client, folder, run_id, name
        self._options, self._budget = options, budget
        self._board = Board(client, run_id)
        self._edition = worker.edition()
        self._running: dict[Any, tuple[Order, str]] = {}
        self._finished: SimpleQueue[Any] = SimpleQueue()
        self._parcel_names: dict[str, str | None] = {}
        self._refusal: InputError | None = None

    def run(self, trials: Sequence[Trial]) -> Iterator[Result | None]:
        budget, placement = (
            self._budget,
            Placement((worker.environment_name(trial), trial) for trial in trials),
        )
        while (self._running or (placement and not budget.stopped)) and not self._is_cut_off():
            try:
                if placement and not budget.stopped:
                    yield from self._hand_out(placement)
                with suppress(Empty):
                    yield from self._take(self._finished.get(timeout=0.2))
            except OSError as error:
                budget.stop(BatchStopped(f"Cannot go on: {error}."))
            running = {order.trial.key for order, _ in self._running.values()}
            posted = self._board.standing().running.values() if not self._is_cut_off() else ()
            budget.running = {status.key: status for status in posted if status.key in running}
            yield None
        if self._refusal:
            raise self._refusal

    def _is_cut_off(self) -> bool:
        if self._client.status != "running":
            self._budget.stop(SchedulerLost("The Dask scheduler no longer answers."))
        return isinstance(self._budget.stopped, SchedulerLost)

    def _hand_out(self, placement: Placement[Trial]) -> Iterator[Result]:
        threads = self._client.nthreads()
        if newcomers := [address for address in threads if address not in placement.homes]:
            asked = self._client.run(
                worker.cached_environments, self._options.sandbox, workers=newcomers, on_error="ignore"
            )
            placement.homes.update({address: set(asked.get(address, ())) for address in newcomers})
        busy = Counter(address for _, address in self._running.values())
        room = (self._options.workers or sum(threads.values())) - len(self._running)
        free = {address: count - busy[address] for address, count in threads.items()}
        for trial, address in islice(placement.place(free), max(0, room)):
            try:
                self._submit(self._order(trial), address)
            except Ungradable as problem:
                yield trial.result("excluded", reason=problem.reason, detail=problem.detail)
            except HarnessFault as fault:
                yield trial.result("error", reason="fault", detail=str(fault))

    def _order(self, trial: Trial) -> Order:
        if (name := worker.environment_name(trial)) not in self._parcel_names:
            self._parcel_names[name] = parcels.parcel_name(trial.loaded.task.environment, self._options.cache)
        return Order(
            trial=trial,
            run_id=self._run_id,
            coordinator=self._name,
            edition=self._edition,
            sandbox=self._options.sandbox,
            hashes=agent_hashes(trial.agents) if trial.agents and trial.calls_models else {},
            capped=self._budget.cap is not None,
            files=self._folder.trial(trial.key).contents(),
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
        trial = order.trial
        try:
            answer: Answer = future.result()
        except Exception as fault:  # such as a trial whose workers kept dying
            if not self._is_cut_off():
                yield trial.result("error", reason="fault", detail=f"On the cluster: {fault!r}")
            return
        finally:
            future.release()
        if answer.needs == "parcel":
            try:
                parcel = parcels.pack(trial.loaded.task.environment, self._options.cache)
            except Exception as fault:  # on one machine too, it would end this trial alone
                yield trial.result("error", reason="fault", detail=f"Cannot pack the source: {fault!r}")
            else:
                self._submit(replace(order, parcel=parcel), address)
        elif answer.needs == "agent_parcel" and trial.agents:
            parcel = parcels.pack_agent(str(trial.agents.agent))
            self._submit(replace(order, agent_parcel=parcel), address)
        elif isinstance(answer.stopped, InputError):
            self._refusal = answer.stopped
            self._budget.stop(BatchStopped(str(answer.stopped)))
        else:
            self._folder.trial(trial.key).replace_contents(answer.files)
            if answer.stopped:
                self._budget.stop(answer.stopped)
            if answer.result:
                yield answer.result
            self._board.forget_journals(trial_folder_name(trial.key))


class _Call:
    """Hides an order from Dask, which would search its every field for other tasks."""

    def __init__(self, order: Order) -> None:
        self._order = order

    def __call__(self) -> Answer:
        return worker.carry_out(self._order)
