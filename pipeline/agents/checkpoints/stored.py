"""Checkpoints that are kept in a trial's folder."""

import itertools
import sys
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import cache
from typing import Any

from pydantic import TypeAdapter

from probe_resume.pipeline.agents.checkpoints.interface import Checkpoints, Losses, T
from probe_resume.pipeline.agents.checkpoints.sandboxes import TrackedSandbox, TrackedSnapshot
from probe_resume.pipeline.agents.checkpoints.steps import Step, StepLog
from probe_resume.pipeline.agents.meter import Meter
from probe_resume.pipeline.agents.models.interface import ContextOverflow, Rejected
from probe_resume.pipeline.agents.transcript import Transcript
from probe_resume.pipeline.core.errors import HarnessFault
from probe_resume.pipeline.core.records import Agent
from probe_resume.pipeline.runs.checkpoint_folder import CheckpointFolder
from probe_resume.pipeline.sandbox.interface import (
    Shell,
    Snapshot,
    Wrecked,
)

# Files are saved after each command for as long as saving stays within the larger of these.
FREE_SECONDS = 0.3
SHARE_OF_TIME = 0.05
_BYTES_BETWEEN_SWEEPS = 32 * 2**20
_SURVIVABLE = (Wrecked, ContextOverflow, Rejected)  # agents go on after these, so they are results too
_adapter: Callable[[Any], TypeAdapter[Any]] = cache(TypeAdapter)


class StoredCheckpoints(Checkpoints):
    def __init__(
        self, folder: CheckpointFolder, meter: Meter, transcript: Transcript, skipped: Collection[str] = ()
    ) -> None:
        """`skipped` are paths that are never saved, since an agent's program puts them back."""
        self.folder, self.meter, self.skipped = folder, meter, skipped
        self.log = StepLog(folder, meter)
        self.sandboxes: dict[int, TrackedSandbox] = {}  # the open ones
        self.snapshots: set[TrackedSnapshot] = set()
        self.numbers = itertools.count()
        self.added_in = cache(lambda start: {path for path, how in start.changes().items() if how == "added"})
        self.transcript = transcript
        self._events_kept = self._before_program = 0
        self._began, self._seconds_saving, self._bytes_since_sweep = time.monotonic(), 0.0, 0

    def track(self, start: Snapshot) -> Snapshot:
        return TrackedSnapshot(self, start, None, start)

    def untracked(self, state: Snapshot) -> Snapshot:
        return state.real() if isinstance(state, TrackedSnapshot) else state

    def step(self, key: str, perform: Callable[[], T], kind: type[T]) -> T:
        return self.step_then(key, perform, kind, lambda was_done_now: None)

    def step_then(
        self, key: str, perform: Callable[[], T], kind: type[T], then: Callable[[bool], object]
    ) -> T:
        """Whatever `then` saves is written together with the step."""
        if earlier := self.log.recall(key):
            if not earlier.failure:
                then(False)
            self._recall_states()
            return _result_of(earlier, kind)
        self.log.drop_the_rest()
        try:
            value = perform()
        except _SURVIVABLE as failure:
            # Written only with a later step: a failure that ends the trial must not end its next try too.
            self.meter.mark()
            self.log.add(key, str(failure), _name_of(type(failure)))
            raise
        self.meter.mark()
        self.log.add(key, _adapter(kind).dump_python(value, exclude_defaults=True))
        try:
            then(True)
        finally:
            self.log.write()
        return value

    def recall(self, key: str) -> list[Any]:
        if earlier := self.log.recall(key):
            for event in earlier.value["events"]:
                self.transcript.add(**event)
            self._recall_states()
        self._events_kept = len(self.transcript.events)
        return [earlier.value["value"]] if earlier else []

    def keep(self, key: str, value: Any) -> None:
        self._add_with_events(key, value)
        self.log.write()

    def stop_recalling(self) -> None:
        self.log.drop_the_rest()

    def _add_with_events(self, key: str, value: Any) -> None:
        self.log.drop_the_rest()
        self.meter.mark()
        events = [
            each.model_dump(exclude_defaults=True) for each in self.transcript.events[self._events_kept :]
        ]
        self._events_kept += len(events)
        self.log.add(key, {"value": value, "events": events})

    def losses(self, agent: Agent) -> Losses:
        if told := self.recall("losses"):
            return Losses(*map(tuple, told[0]))
        theirs = [each for each in self.sandboxes.values() if each.user == agent and each.may_have_losses]
        if self.log.is_behind or not theirs:
            return Losses()
        self.meter.check()
        if losses := sum((each.take_losses() for each in theirs), Losses()):
            self.keep("losses", [losses.processes, losses.repeated])
        return losses

    def finish(self) -> None:
        self.meter.mark()
        self.log.add("end", None)
        self.log.write()

    def recall_program(self, shell: Shell) -> Any:
        progress, is_last, self._before_program = None, False, self.log.count
        while isinstance(shell, TrackedSandbox) and not is_last and (earlier := self.recall("program")):
            [(progress, is_last)] = earlier
            shell.has_program = True
        return progress

    def program_shell(self, shell: Shell) -> tuple[Shell, Losses]:
        if not isinstance(shell, TrackedSandbox):
            return shell, Losses()
        self.log.drop_the_rest()
        losses = shell.take_losses()
        shell.has_program = True
        return shell.real().shell, losses

    def save_program(self, shell: Shell, progress: Any, *, is_last: bool = False) -> None:
        if isinstance(shell, TrackedSandbox) and (changes := self._changes_in(shell)):
            self._add_with_events("program", [progress, is_last])
            self.log.add("state", changes)
            self.log.write()
        elif is_last:
            self.forget_program()

    def forget_program(self) -> None:
        self.log.take_back(self._before_program)

    def save(self, sandbox: TrackedSandbox, *, if_cheap: bool = False) -> None:
        allowed = max(FREE_SECONDS, SHARE_OF_TIME * (time.monotonic() - self._began))
        if not (if_cheap and self._seconds_saving > allowed) and (changes := self._changes_in(sandbox)):
            self.log.add("state", changes)

    def _changes_in(self, sandbox: TrackedSandbox) -> dict[str, Any] | None:
        """None where it cannot be saved."""
        began = time.monotonic()
        try:
            with self.meter.paused(), suppress(Wrecked):
                if self._bytes_since_sweep > _BYTES_BETWEEN_SWEEPS and not sys.exception():
                    self._sweep()
                changes, size = sandbox.save()
                self._bytes_since_sweep += size
                return changes
            return None
        finally:
            self._seconds_saving += time.monotonic() - began

    def _sweep(self) -> None:
        """Delete the contents that no open sandbox or snapshot has any more."""
        holders: list[TrackedSandbox | TrackedSnapshot] = [*self.sandboxes.values(), *self.snapshots]
        self.folder.keep_only({name for each in holders for name in each.latest_saved().contents()})
        self._bytes_since_sweep = 0

    def _recall_states(self) -> None:
        while earlier := self.log.recall("state"):
            self.sandboxes[earlier.value["sandbox"]].recall_state(earlier.value)
        while self.log.recall("end"):
            pass


def _result_of(step: Step, kind: type[T]) -> T:
    if step.failure:
        kinds = (each for base in _SURVIVABLE for each in (base, *base.__subclasses__()))
        raise next((each for each in kinds if _name_of(each) == step.failure), HarnessFault)(step.value)
    result: T = _adapter(kind).validate_python(step.value)
    return result


def _name_of(kind: type[Exception]) -> str:
    return f"{kind.__module__}.{kind.__name__}"
