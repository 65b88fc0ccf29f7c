"""Keeps the coordinator's budget and the cluster's board in step."""

import itertools
import secrets
import threading

from probe_resume.pipeline.batch.budget import BatchBudget
from probe_resume.pipeline.batch.cluster.board import Board, Control
from probe_resume.pipeline.core.errors import BatchStopped, CapReached
from probe_resume.pipeline.core.records import Usage
from probe_resume.pipeline.sandbox.interface import Resource

_SECONDS_BETWEEN_BEATS = 0.2


class Bookkeeper(Resource):
    """Has a thread of its own, so that workers hear from us even while we pack a large parcel."""

    def __init__(self, board: Board, budget: BatchBudget) -> None:
        self.name = secrets.token_hex(8)
        self._board, self._budget = board, budget
        self._beats = itertools.count()
        self._closing = threading.Event()
        self._settle()
        self._thread = threading.Thread(target=self._keep, name="bookkeeper", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closing.set()
        self._thread.join()

    def _keep(self) -> None:
        try:
            while not self._closing.wait(_SECONDS_BETWEEN_BEATS):
                self._settle()
            self._settle()
        except Exception as error:  # Dask raises several kinds, depending on the moment
            self._budget.stop(SchedulerLost(f"The Dask scheduler no longer answers: {error}"))

    def _settle(self) -> None:
        standing, budget = self._board.standing(), self._budget
        for process, total in standing.spent.items():
            if total != (counted := standing.counted.get(process, Usage())):
                budget.charge(_minus(total, counted))
                self._board.post(total, "counted", process)
        stop = "The batch has ended." if self._closing.is_set() else None
        if budget.stopped and not isinstance(budget.stopped, CapReached):
            stop = str(budget.stopped)
        earlier = _minus(budget.spent, sum(standing.spent.values(), Usage())).cost_usd
        control = Control(
            coordinator=self.name, beat=next(self._beats), stop=stop, cap=budget.cap, earlier_usd=earlier
        )
        self._board.post(control, "control")


class SchedulerLost(BatchStopped):
    """No answer can come any more, so none is waited for."""


def _minus(total: Usage, part: Usage) -> Usage:
    mine, theirs = total.model_dump(), part.model_dump()
    return Usage.model_validate(
        {name: None if None in (mine[name], theirs[name]) else mine[name] - theirs[name] for name in mine}
    )
