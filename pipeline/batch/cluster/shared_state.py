"""What the coordinator and its workers share while trials run, kept as the scheduler's metadata.

It outlives any one of them, so the death of one loses neither the spend nor the replies it paid for.
"""

import itertools
import os
import secrets
import threading
import time
from collections import defaultdict
from typing import Any

from probe_resume.pipeline.batch.budget import BatchBudget, check_cap
from probe_resume.pipeline.core.errors import BatchStopped, CapReached
from probe_resume.pipeline.core.plain import Plain
from probe_resume.pipeline.core.records import Usage
from probe_resume.pipeline.runs.checkpoint_folder import CheckpointFolder, CheckpointUpdate
from probe_resume.pipeline.runs.status import TrialStatus
from probe_resume.pipeline.sandbox.interface import Resource

_SECONDS_BETWEEN_HEARTBEATS = 0.2
_SECONDS_BETWEEN_READS = 0.5
_SECONDS_OF_SILENCE = 30

_process = secrets.token_hex(8)
_totals: defaultdict[str, Usage] = defaultdict(Usage)  # of this process, by run
_totals_lock = threading.Lock()


class SchedulerLost(BatchStopped):
    """No answer can come any more, so none is waited for."""


class Control(Plain):
    """Written by the coordinator."""

    coordinator: str = ""
    heartbeat: int = 0  # goes up while it lives
    stop: str | None = None
    cap: float | None = None
    earlier_usd: float | None = 0.0  # spent on this run, and not in any worker's total


class BatchState(Plain):
    control: Control = Control()
    spent: dict[str, Usage] = {}  # by worker process
    counted: dict[str, Usage] = {}  # how much of that is in the run's spend


class SharedState:
    """A trial goes by its folder's name. An attempt is one handing out of it; only the latest counts."""

    def __init__(self, client: Any, run_id: str) -> None:
        self.run_id = run_id
        self._client = client

    def batch(self) -> BatchState:
        return BatchState.model_validate(self._get({}, "batch"))

    def post(self, value: Control | Usage, *path: str) -> None:
        self._set(value.model_dump(), "batch", *path)

    def begin(self, trial: str, attempt: str) -> None:
        self._set({"attempt": attempt}, "trials", trial)

    def end(self, trial: str) -> None:
        self._set({}, "trials", trial)

    def is_latest(self, trial: str, attempt: str) -> bool:
        return bool(self._get(None, "trials", trial, "attempt") == attempt)

    def accept(self, trial: str, attempt: str) -> bool:
        """True at most once, since Dask gives a dead worker's task to a new one at the same address."""
        if not self.is_latest(trial, attempt) or self._get(False, "trials", trial, attempt, "accepted"):
            return False
        self._set(True, "trials", trial, attempt, "accepted")
        return True

    def post_status(self, trial: str, attempt: str, status: TrialStatus) -> None:
        self._set(status.model_dump(), "trials", trial, attempt, "status")

    def post_update(self, trial: str, attempt: str, number: int, update: CheckpointUpdate) -> None:
        self._set(update._asdict(), "trials", trial, attempt, "updates", str(number))

    def trials(self, only: str | None = None) -> dict[str, "Posted"]:
        found = {only: self._get({}, "trials", only)} if only else self._get({}, "trials")
        return {name: Posted(self, name, each) for name, each in found.items() if each.get("attempt")}

    def forget_update(self, trial: str, attempt: str, number: int) -> None:
        self._set(None, "trials", trial, attempt, "updates", str(number))

    def _get(self, default: object, *path: str) -> Any:
        return self._client.get_metadata(["probe-resume", self.run_id, *path], default)

    def _set(self, value: object, *path: str) -> None:
        self._client.set_metadata(["probe-resume", self.run_id, *path], value)


class Posted:
    """What the latest attempt at a trial has posted."""

    def __init__(self, shared: SharedState, trial: str, fields: dict[str, Any]) -> None:
        self._shared, self._trial, self._attempt = shared, trial, fields["attempt"]
        posted = fields.get(self._attempt, {})
        self.status = TrialStatus.model_validate(posted["status"]) if "status" in posted else None
        updates = posted.get("updates", {})
        self._updates = {int(number): CheckpointUpdate(**each) for number, each in updates.items() if each}

    def move_updates_to(self, folder: CheckpointFolder) -> None:
        for number in sorted(self._updates):
            folder.apply(self._updates[number])
            self._shared.forget_update(self._trial, self._attempt, number)


class BudgetSync(Resource):
    """The coordinator's side. It has a thread, so that workers hear from us even while we pack a source."""

    def __init__(self, shared: SharedState, budget: BatchBudget) -> None:
        self.name = secrets.token_hex(8)
        self._shared, self._budget = shared, budget
        self._heartbeats = itertools.count()
        self._closing = threading.Event()
        self._sync()
        self._thread = threading.Thread(target=self._keep_syncing, name="budget-sync", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closing.set()
        self._thread.join()

    def _keep_syncing(self) -> None:
        try:
            while not self._closing.wait(_SECONDS_BETWEEN_HEARTBEATS):
                self._sync()
            self._sync()
        except Exception as error:  # Dask raises several kinds, depending on the moment
            self._budget.stop(SchedulerLost(f"The Dask scheduler no longer answers: {error}"))

    def _sync(self) -> None:
        state, budget = self._shared.batch(), self._budget
        for process, total in state.spent.items():
            if total != (counted := state.counted.get(process, Usage())):
                budget.charge(total - counted)
                self._shared.post(total, "counted", process)
        stop = "The batch has ended." if self._closing.is_set() else None
        if budget.stopped and not isinstance(budget.stopped, CapReached):
            stop = str(budget.stopped)
        earlier = (budget.spent - sum(state.spent.values(), Usage())).cost_usd
        control = Control(
            coordinator=self.name,
            heartbeat=next(self._heartbeats),
            stop=stop,
            cap=budget.cap,
            earlier_usd=earlier,
        )
        self._shared.post(control, "control")


class WorkerAccount:
    """A worker's side: the BatchAccount of one attempt at a trial."""

    def __init__(
        self, shared: SharedState, coordinator: str, trial: str, attempt: str, checkpoint: CheckpointFolder
    ) -> None:
        self._shared, self._coordinator = shared, coordinator
        self._trial, self._attempt, self._checkpoint = trial, attempt, checkpoint
        self._state = shared.batch()
        self._read_at = self._heard_at = time.monotonic()
        self._charged, self._is_latest = False, True
        self._length_posted, self._names_posted = checkpoint.length(), checkpoint.states.names()
        self._update_numbers = itertools.count()

    def charge(self, usage: Usage) -> None:
        with _totals_lock:
            _totals[self._shared.run_id] += usage
            self._shared.post(_totals[self._shared.run_id], "spent", f"{_process}-{os.getpid()}")
        self._charged = True

    def report(self, status: TrialStatus) -> None:
        self.post_checkpoint()
        self._shared.post_status(self._trial, self._attempt, status)

    def check_running(self) -> None:
        self.post_checkpoint()  # a trial checks before each request and each command
        if self._charged or time.monotonic() - self._read_at > _SECONDS_BETWEEN_READS:
            self._read()
        control = self._state.control
        is_silent = self._read_at - self._heard_at > _SECONDS_OF_SILENCE
        if control.coordinator != self._coordinator or is_silent or not self._is_latest:
            raise BatchStopped("A worker lost touch with the coordinator.")
        if control.stop:
            raise BatchStopped(control.stop)

    def check(self) -> None:
        self.check_running()
        control = self._state.control
        check_cap(sum(self._state.spent.values(), Usage(cost_usd=control.earlier_usd)).cost_usd, control.cap)

    def post_checkpoint(self) -> None:
        if self._checkpoint.length() > self._length_posted:
            self.post_states()

    def post_states(self) -> None:
        """Post the trial's steps and its store, even if only the store has changed, as when it is graded."""
        update = self._checkpoint.update_since(self._length_posted, self._names_posted)
        if update.steps or update.objects or update.gone:
            self._shared.post_update(self._trial, self._attempt, next(self._update_numbers), update)
            self._length_posted += len(update.steps)
            self._names_posted = self._names_posted.union(update.objects).difference(update.gone)

    def _read(self) -> None:
        earlier, self._state = self._state, self._shared.batch()
        self._is_latest = self._shared.is_latest(self._trial, self._attempt)
        self._charged, self._read_at = False, time.monotonic()
        if self._state.control.heartbeat != earlier.control.heartbeat:
            self._heard_at = self._read_at
