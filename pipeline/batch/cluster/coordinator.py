"""Hands a batch's trials to a Dask cluster, and brings their records home."""

import logging
import secrets
import time
from collections import Counter
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import count, islice
from queue import Empty, SimpleQueue
from typing import Any

from distributed import Client, KilledWorker

from probe_resume.pipeline.batch.budget import BatchBudget
from probe_resume.pipeline.batch.cluster import uploads, worker
from probe_resume.pipeline.batch.cluster.placement import Placement
from probe_resume.pipeline.batch.cluster.shared_state import BudgetSync, SchedulerLost, SharedState
from probe_resume.pipeline.batch.cluster.worker import TrialRequest, TrialResponse
from probe_resume.pipeline.batch.options import BatchOptions
from probe_resume.pipeline.core.errors import BatchStopped, CapReached, HarnessFault, InputError, Ungradable
from probe_resume.pipeline.core.records import Result, TrialKey
from probe_resume.pipeline.runs.folder import RunFolder
from probe_resume.pipeline.runs.status import TrialStatus
from probe_resume.pipeline.runs.trial_folder import trial_folder_name
from probe_resume.pipeline.trial.agents import agent_hashes
from probe_resume.pipeline.trial.plan import Trial

_log = logging.getLogger(__name__)
_SECONDS_TO_CONNECT = 10
_SECONDS_TO_STOP = 10  # after Ctrl-C, for workers to answer
_SECONDS_BETWEEN_COLLECTIONS = 0.5
_MAX_LOST_WORKERS = 5  # under one trial, while it gets no further: it may be what kills them


def run_on_cluster(
    trials: Sequence[Trial], folder: RunFolder, run_id: str, options: BatchOptions, budget: BatchBudget
) -> Generator[Result | None]:
    """Yields None once it is set up, then each result as it comes, and None now and then."""
    try:
        client = Client(options.scheduler, timeout=_SECONDS_TO_CONNECT, set_as_default=False)
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"Cannot reach the Dask scheduler at {options.scheduler}: {error}") from None
    shared = SharedState(client, run_id)
    with client, BudgetSync(shared, budget) as sync:
        yield None
        yield from _Coordinator(trials, client, shared, folder, sync.name, options, budget).run()


@dataclass(frozen=True)
class _Attempt:
    trial: Trial
    address: str
    uploaded: frozenset[worker.Upload]


class _Coordinator:
    """A trial is tied to one worker. If that goes, we hand it out again, with its latest checkpoint."""

    def __init__(
        self,
        trials: Sequence[Trial],
        client: Any,
        shared: SharedState,
        folder: RunFolder,
        name: str,
        options: BatchOptions,
        budget: BatchBudget,
    ) -> None:
        self._client, self._shared, self._folder, self._name = client, shared, folder, name
        self._options, self._budget = options, budget
        self._waiting = Placement((worker.environment_name(trial), trial) for trial in trials)
        self._code_version = worker.code_version()
        self._running: dict[Any, _Attempt] = {}  # by future
        self._finished: SimpleQueue[Any] = SimpleQueue()
        self._source_names: dict[str, str | None] = {}
        self._lost_workers: Counter[tuple[TrialKey, int]] = Counter()  # by the length of the checkpoint too
        self._refusal: InputError | None = None
        self._had_workers, self._collected_at = True, 0.0
        self._stopped_at: float | None = None

    def run(self) -> Iterator[Result | None]:
        budget = self._budget
        while (self._running or (self._waiting and not budget.stopped)) and not self._must_leave():
            try:
                threads = self._threads()
                for future in [f for f, each in self._running.items() if each.address not in threads]:
                    yield from self._take_back(future)
                if not budget.stopped:
                    yield from self._hand_out(threads)
                with suppress(Empty):
                    yield from self._take(self._finished.get(timeout=0.2))
                if time.monotonic() - self._collected_at > _SECONDS_BETWEEN_COLLECTIONS:
                    self._collect()
            except OSError as error:
                budget.stop(BatchStopped(f"Cannot go on: {error}."))
                time.sleep(0.2)
            yield None
        if not self._is_cut_off():
            with suppress(OSError):  # the scheduler keeps them for the next command
                self._collect()
        if self._refusal:
            raise self._refusal

    def _is_cut_off(self) -> bool:
        if is_lost := self._client.status != "running":
            self._budget.stop(SchedulerLost("The Dask scheduler no longer answers."))
        return is_lost or isinstance(self._budget.stopped, SchedulerLost)

    def _must_leave(self) -> bool:
        """A worker that hangs, or is cut off, stays on the scheduler's list for minutes."""
        stopped = self._budget.stopped
        if stopped and not isinstance(stopped, CapReached):  # which waits for the replies under way
            self._stopped_at = self._stopped_at or time.monotonic()
        waited = time.monotonic() - self._stopped_at if self._stopped_at else 0
        return self._is_cut_off() or waited > _SECONDS_TO_STOP

    def _threads(self) -> dict[str, int]:
        threads: dict[str, int] = self._client.nthreads()
        if self._had_workers and not threads:
            _log.warning("The cluster has no workers. Waiting for them.")
        self._had_workers = bool(threads)
        return threads

    def _collect(self) -> None:
        """Bring the running trials' checkpoints into the run folder, and their status into the budget."""
        posted = self._shared.trials()
        statuses: dict[TrialKey, TrialStatus] = {}
        for key in (each.trial.key for each in self._running.values()):
            if news := posted.get(trial_folder_name(key)):
                news.move_updates_to(self._folder.trial(key).checkpoint)
                if news.status:
                    statuses[key] = news.status
        self._budget.running, self._collected_at = statuses, time.monotonic()

    def _collect_one(self, trial: Trial) -> None:
        for news in self._shared.trials(trial_folder_name(trial.key)).values():
            news.move_updates_to(self._folder.trial(trial.key).checkpoint)

    def _hand_out(self, threads: Mapping[str, int]) -> Iterator[Result]:
        cached = self._waiting.cached
        if newcomers := [address for address in threads if address not in cached]:
            asked = {}
            with suppress(TimeoutError):
                asked = self._client.run(
                    worker.cached_environments,
                    self._options.sandbox,
                    workers=newcomers,
                    on_error="ignore",
                    callback_timeout=2 * _SECONDS_TO_CONNECT,
                )
            cached.update({address: set(asked.get(address, ())) for address in newcomers})
        busy = Counter(each.address for each in self._running.values())
        room = (self._options.workers or sum(threads.values())) - len(self._running)
        free = {address: number - busy[address] for address, number in threads.items()}
        for trial, address in islice(self._waiting.place(free), max(0, room)):
            yield from self._submit(_Attempt(trial, address, frozenset()))

    def _submit(self, attempt: _Attempt) -> Iterator[Result]:
        trial = attempt.trial
        self._collect_one(trial)  # what a worker posted after an earlier coordinator had died
        try:
            request = self._request(attempt)
        except Ungradable as problem:
            yield trial.excluded(problem)
        except Exception as fault:  # on one machine too, it would end this trial alone
            detail = str(fault) if isinstance(fault, HarnessFault) else f"Cannot pack the trial: {fault!r}"
            yield trial.result("error", reason="fault", detail=detail)
        else:
            self._shared.begin(trial_folder_name(trial.key), request.attempt)
            key = f"trial-{request.attempt}"
            future = self._client.submit(_Call(request), key=key, workers=[attempt.address])
            self._running[future] = attempt
            future.add_done_callback(lambda _: self._finished.put(future))

    def _request(self, attempt: _Attempt) -> TrialRequest:
        trial, cache = attempt.trial, self._options.cache
        environment, folder = trial.loaded.task.environment, self._folder.trial(trial.key)
        if (name := worker.environment_name(trial)) not in self._source_names:
            self._source_names[name] = uploads.source_name(environment, cache)
        agent = trial.agents.agent if trial.agents else None
        return TrialRequest(
            trial=trial,
            run_id=self._shared.run_id,
            coordinator=self._name,
            attempt=secrets.token_hex(8),
            code_version=self._code_version,
            sandbox=self._options.sandbox,
            hashes=agent_hashes(trial.agents) if trial.agents else {},
            capped=self._budget.cap is not None,
            files=folder.contents(),
            checkpoint=folder.checkpoint.update_since(),
            source_name=self._source_names[name],
            source=uploads.pack_source(environment, cache) if "source" in attempt.uploaded else None,
            agent=uploads.pack_agent(agent) if agent and "agent" in attempt.uploaded else None,
        )

    def _take(self, future: Any) -> Iterator[Result]:
        if future not in self._running:
            return
        try:
            response = self._response_of(future)
        except Exception as fault:
            trial = self._forget(future).trial
            if not self._is_cut_off():
                yield trial.result("error", reason="fault", detail=f"On the cluster: {fault!r}")
            return
        if response is None or response.is_stale:
            yield from self._take_back(future)
            return
        attempt = self._forget(future)
        trial = attempt.trial
        if response.needs:
            yield from self._submit(_Attempt(trial, attempt.address, attempt.uploaded | {response.needs}))
        elif isinstance(response.stopped, InputError):
            self._refusal = response.stopped
            self._budget.stop(BatchStopped(str(response.stopped)))
        else:
            self._collect_one(trial)
            self._folder.trial(trial.key).replace_contents(response.files)
            if response.stopped:
                self._budget.stop(response.stopped)
            if response.result:
                yield response.result
            self._shared.end(trial_folder_name(trial.key))

    def _response_of(self, future: Any) -> TrialResponse | None:
        """None where its worker went before we had fetched it."""
        for doublings in count():
            with suppress(TimeoutError, KilledWorker):
                response: TrialResponse = future.result(timeout=5 * 2**doublings)
                return response
            is_gone = self._running[future].address not in self._threads()
            if is_gone or future.status != "finished" or self._must_leave():
                break
        return None

    def _take_back(self, future: Any) -> Iterator[Result]:
        trial = self._forget(future).trial
        self._collect_one(trial)
        self._shared.end(trial_folder_name(trial.key))  # a worker that is only cut off now stops
        self._lost_workers[place := (trial.key, self._folder.trial(trial.key).checkpoint.length())] += 1
        if self._lost_workers[place] < _MAX_LOST_WORKERS:
            self._waiting.put_first(worker.environment_name(trial), trial)
        else:
            detail = f"{_MAX_LOST_WORKERS} workers in a row were lost at the same point of this trial."
            yield trial.result("error", reason="fault", detail=detail)

    def _forget(self, future: Any) -> _Attempt:
        future.release()
        attempt = self._running.pop(future)
        self._budget.running.pop(attempt.trial.key, None)
        return attempt


class _Call:
    """Hides a request from Dask, which would search its every field for other tasks."""

    def __init__(self, request: TrialRequest) -> None:
        self._request = request

    def __call__(self) -> TrialResponse:
        return worker.carry_out(self._request)
