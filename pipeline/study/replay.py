"""Rebuilding an actor's states by running its recorded commands again."""

import time
from collections.abc import Sequence
from contextlib import suppress

from probe_resume.pipeline.agents.tools.arguments import BadCall, Keystrokes, SnapshotName, parse
from probe_resume.pipeline.agents.tools.terminal import script_for
from probe_resume.pipeline.core.records import Event
from probe_resume.pipeline.sandbox.interface import Resource, Snapshot
from probe_resume.pipeline.strategies.branching import Branches
from probe_resume.pipeline.strategies.restore_point import RestorePoint

LONGEST_PAUSE = 5.0


class Replay(Resource):
    """Owns the states that it makes."""

    def __init__(self, initial: Snapshot, command_timeout: float) -> None:
        self._initial = initial
        self._command_timeout = command_timeout
        self._shell = Branches(initial)
        self._done: list[Event] = []
        self._made: list[RestorePoint] = []

    def state_after(self, path: Sequence[Event]) -> RestorePoint:
        """Goes on from the last path where this one extends it. Raises Wrecked."""
        if path[: len(self._done)] != self._done:
            left, self._shell, self._done = self._shell, Branches(self._initial), []
            left.close()
        for event in path[len(self._done) :]:
            self._repeat(event, event.seconds - (self._done[-1].seconds if self._done else 0))
            self._done.append(event)
        self._made.append(RestorePoint(self._initial).after(self._shell.sandbox))
        return self._made[-1]

    def close(self) -> None:
        self._shell.close()
        for restore_point in self._made:
            restore_point.state.close()

    def _repeat(self, event: Event, took: float) -> None:
        command = event.command or ""
        timeout = max(took, 0.1) if event.timed_out else max(self._command_timeout, 2 * took)
        # A call that fails now leaves another state than the run's, which the grade then shows.
        with suppress(BadCall):
            match event.tool:
                case "bash":
                    self._shell.run(command, timeout)
                case "terminal":
                    self._shell.run(script_for(parse(Keystrokes, command)), timeout)
                case "snapshot":
                    self._shell.snapshot(parse(SnapshotName, command))
                case "restore":
                    self._shell.restore(parse(SnapshotName, command))
                case _:
                    self._let_jobs_run(min(took, LONGEST_PAUSE))

    def _let_jobs_run(self, seconds: float) -> None:
        """Background jobs went on while a model was writing, and the next command may count on that."""
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline and self._shell.sandbox.processes():
            time.sleep(0.05)
