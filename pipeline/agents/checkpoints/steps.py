"""The log of a trial's steps: given back in order to a trial that is continued, and then added to."""

import logging
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from probe_resume.pipeline.agents.meter import Meter
from probe_resume.pipeline.core.records import Agent, Usage
from probe_resume.pipeline.runs.checkpoint_folder import CheckpointFolder

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Step:
    number: int  # it replaces any earlier step of this number, and all that came after that one
    key: str  # what was asked for; empty where the step only takes others back
    value: Any = None
    failure: str | None = None  # the type of what was raised; `value` is then its text
    seconds: float = 0.0
    usage: dict[Agent, Any] = field(default_factory=dict)  # the totals, where they have changed
    is_checkpoint: bool = False


class StepLog:
    def __init__(self, folder: CheckpointFolder, meter: Meter) -> None:
        self._folder, self._meter = folder, meter
        self.paid_twice = Usage()  # for the steps that were given up, in this try or an earlier one
        self._stored: list[Step] = []
        for step in (Step(**fields) for fields in folder.steps()):
            if step.number <= len(self._stored):
                self._give_up_from(step.number)
                if step.key:
                    self._stored.append(step)
        checkpoints = [step.number for step in self._stored if step.is_checkpoint]
        self._give_up_from(max(checkpoints, default=-1) + 1)

        self._ahead = deque(self._stored)
        self.count = 0  # of the steps that were recalled or written
        self._unwritten: list[Step] = []
        self._usage: dict[Agent, Usage] = {}

    @property
    def is_behind(self) -> bool:
        """Whether there are steps left to recall."""
        return bool(self._ahead)

    def recall(self, key: str) -> Step | None:
        """The next stored step, if it has that key. The clock and the spend become what they were then."""
        if not self._ahead or self._ahead[0].key != key:
            return None
        step = self._ahead.popleft()
        self.count += 1
        self._usage |= {agent: Usage.model_validate(usage) for agent, usage in step.usage.items()}
        self._meter.restore(step.seconds, self._usage)
        return step

    def drop_the_rest(self) -> None:
        """The trial has taken another way than before, so the later steps are of no use to it."""
        if self._ahead:
            _log.warning(
                "An agent did not repeat its earlier steps, so its trial in %s goes on from step %d of %d.",
                *(self._folder.path.parent, self.count, self.count + len(self._ahead)),
            )
            self._ahead.clear()
            self._give_up_from(self.count)

    def add(self, key: str, value: object, failure: str | None = None, is_checkpoint: bool = False) -> None:
        """Add a step, with the spend so far. It is kept only once `write` is called."""
        usage = {agent: now for agent, now in self._meter.usage.items() if now != self._usage.get(agent)}
        self._usage |= usage
        totals = {agent: now.model_dump(exclude_defaults=True) for agent, now in usage.items()}
        self._unwritten.append(
            Step(self._next_number, key, value, failure, self._meter.marked, totals, is_checkpoint)
        )

    def add_without_spend(self, key: str, value: object, is_checkpoint: bool) -> None:
        """Add a step while a reply may be under way, whose cost belongs to that reply's own step."""
        self._unwritten.append(
            Step(self._next_number, key, value, None, self._meter.marked, {}, is_checkpoint)
        )

    def write(self) -> None:
        self._folder.add_steps(map(vars, self._unwritten))
        self.count += len(self._unwritten)
        self._unwritten = []

    def drop_unwritten(self) -> None:
        self._unwritten, self._usage = [], {}

    def take_back(self, kept: int) -> None:
        """The trial's next try recalls at most its first `kept` steps, whatever is written from now on."""
        self._folder.add_steps([vars(Step(kept, ""))])
        self.count, self._unwritten = self.count + 1, []  # the gap voids every later step

    @property
    def _next_number(self) -> int:
        return self.count + len(self._unwritten)

    def _give_up_from(self, number: int) -> None:
        if number < len(self._stored):
            self.paid_twice += _spent_in(self._stored) - _spent_in(self._stored[:number])
            del self._stored[number:]


def _spent_in(steps: Iterable[Step]) -> Usage:
    totals: dict[Agent, Any] = {}
    for step in steps:
        totals |= step.usage
    return sum(map(Usage.model_validate, totals.values()), Usage())
