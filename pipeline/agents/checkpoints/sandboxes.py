"""Sandboxes and snapshots whose work is logged, and which can be made again from what was kept."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from probe_resume.pipeline.agents.checkpoints.interface import GoBack, Losses, step_key
from probe_resume.pipeline.agents.checkpoints.saved_state import FileSaver, SavedState
from probe_resume.pipeline.core.errors import BatchStopped, HarnessFault
from probe_resume.pipeline.core.phases import phase
from probe_resume.pipeline.core.records import Agent
from probe_resume.pipeline.core.text import clip
from probe_resume.pipeline.runs.checkpoint_folder import Damaged
from probe_resume.pipeline.sandbox.interface import (
    MAX_OUTPUT_BYTES,
    Change,
    CommandResult,
    Entry,
    Files,
    Sandbox,
    Snapshot,
    Wrecked,
)
from probe_resume.pipeline.sandbox.interruption import interruptible
from probe_resume.pipeline.sandbox.shell.state import describe_shell

if TYPE_CHECKING:
    from probe_resume.pipeline.agents.checkpoints.stored import StoredCheckpoints


@dataclass(frozen=True)
class _Recipe:
    """How to make a sandbox again as it was at one moment."""

    origin: "TrackedSnapshot"
    files: Files | None
    read_only: bool
    commands: list[tuple[str, float]]  # with their time-outs; the sandbox goes on adding to it
    count: int = 0  # of the commands so far
    saved: SavedState | None = None
    saved_after: int = 0  # commands
    has_program: bool = False  # which did things that are not among the commands

    def latest_saved(self) -> SavedState:
        return self.saved or self.origin.latest_saved()

    def make(self, checkpoints: "StoredCheckpoints") -> tuple[Sandbox, Losses]:
        """From the saved files where they will do, and by running again the commands that came after."""
        with ExitStack() as on_fault, checkpoints.meter.paused(), phase("restoring"):
            sandbox, lost, done = None, self.saved.processes if self.saved else (), 0
            with suppress(Damaged, Wrecked):
                if self.saved:
                    sandbox, done = self.saved.fork(self.origin.start, checkpoints.folder), self.saved_after
            try:
                if not sandbox and self.has_program:
                    raise Wrecked("its saved files are damaged")
                sandbox = on_fault.enter_context(sandbox or self.origin.fork_real(self.files, self.read_only))
                repeated = self.commands[done : self.count]
                for command, timeout in repeated:
                    sandbox.shell.run(command, timeout)
                running = sandbox.processes() if lost and repeated else []
            except Wrecked as wreck:  # it was not wrecked the first time, so this is no fault of the agent's
                checkpoints.log.take_back()
                raise GoBack(f"A sandbox could not be restored: {wreck}") from wreck
            on_fault.pop_all()
        gone = tuple(each for each in lost if each not in running)
        return sandbox, Losses(gone, tuple(clip(command, 300) for command, _ in repeated))


class TrackedSnapshot(Snapshot):
    """The backend's snapshot behind it is made again only when it is needed."""

    def __init__(
        self, checkpoints: "StoredCheckpoints", start: Snapshot, recipe: _Recipe | None, real: Snapshot | None
    ) -> None:
        self.start = start  # the tracked snapshot that this descends from
        self.workdir, self.identity = start.workdir, start.identity
        if not recipe:
            self.lost_processes, self.holds_processes = start.lost_processes, start.holds_processes
        self._checkpoints, self._recipe, self._real = checkpoints, recipe, real
        checkpoints.snapshots.add(self)

    def real(self) -> Snapshot:
        if self._real is None:
            assert self._recipe
            with self._recipe.make(self._checkpoints)[0] as sandbox, self._checkpoints.meter.paused():
                if self._recipe.has_program:  # as the program left it
                    sandbox.shell.run(f"rm -rf {' '.join(self._checkpoints.skipped)}", 60)
                self._real = sandbox.snapshot()
            self._real.lost_processes = self.lost_processes
        return self._real

    def fork_real(self, files: Files | None, read_only: bool) -> Sandbox:
        try:
            return self.real().fork(files, read_only=read_only)
        finally:
            if self not in self._checkpoints.snapshots:  # it was closed, and made again for this alone
                self.close()

    def latest_saved(self) -> SavedState:
        return self._recipe.latest_saved() if self._recipe else SavedState()

    def fork(self, files: Files | None = None, *, read_only: bool = False) -> Sandbox:
        with ExitStack() as on_fault:
            sandbox = on_fault.enter_context(
                TrackedSandbox(self._checkpoints, _Recipe(self, files, read_only, []))
            )
            self._checkpoints.step("fork", sandbox.start, type(None))
            on_fault.pop_all()
        return sandbox

    def changes(self) -> dict[str, Change]:
        return self.real().changes()

    def read(self, paths: Iterable[str]) -> Iterator[tuple[str, Entry]]:
        return self.real().read(paths)

    def close(self) -> None:
        self._checkpoints.snapshots.discard(self)
        if self._recipe and self._real:
            self._real.close()
            self._real = None


class TrackedSandbox(Sandbox):
    """Its own shell. The backend's sandbox behind it is made again only when it is needed."""

    def __init__(self, checkpoints: "StoredCheckpoints", recipe: _Recipe) -> None:
        self.shell = self
        self.user: Agent | None = None
        self.has_program = False
        self._checkpoints, self._recipe = checkpoints, recipe
        self._number = next(checkpoints.numbers)
        self._running: tuple[Sandbox, FileSaver] | None = None
        self._losses = Losses()  # that its user has not been told of
        self._unseen_output = ""  # printed by background jobs while the shell's state was read
        self._in_command = False
        checkpoints.sandboxes[self._number] = self

    def start(self) -> None:
        self._adopt(self._recipe.origin.fork_real(self._recipe.files, self._recipe.read_only))

    def real(self) -> Sandbox:
        if not self._running:
            sandbox, self._losses = self._now().make(self._checkpoints)
            self._adopt(sandbox)
        assert self._running
        return self._running[0]

    @property
    def may_have_losses(self) -> bool:
        return bool(self._losses) or not self._running

    def take_losses(self) -> Losses:
        self.real()
        losses, self._losses = self._losses, Losses()
        return losses

    def run(self, command: str, timeout: float, max_output: int = MAX_OUTPUT_BYTES) -> CommandResult:
        def perform() -> CommandResult:
            shell = self.real().shell
            self._in_command = True
            result = shell.run(command, timeout, max_output)
            self._in_command = False
            unseen, self._unseen_output = clip(self._unseen_output, MAX_OUTPUT_BYTES), ""
            return replace(result, output=unseen + result.output) if unseen else result

        def then(was_done_now: bool) -> None:
            self._recipe.commands.append((command, timeout))
            if was_done_now and self._is_worth_saving:
                self._checkpoints.save(self, if_cheap=True)

        self.user = self._checkpoints.acting
        result = self._checkpoints.step_then(self._key("run", command), perform, CommandResult, then)
        self._checkpoints.transcript.note_traffic(result.reached, result.refused)  # for a recalled command
        return result

    def snapshot(self) -> Snapshot:
        checkpoints, taken = self._checkpoints, []

        def perform() -> tuple[tuple[str, ...], bool]:
            taken.append(state := self.real().snapshot())
            return state.lost_processes, state.holds_processes

        def then(was_done_now: bool) -> None:
            if was_done_now and not self._recipe.read_only:
                checkpoints.save(self)

        try:
            lost, holds = checkpoints.step_then(
                self._key("snapshot"), perform, tuple[tuple[str, ...], bool], then
            )
            if holds and self.has_program:  # nothing could bring its processes back
                checkpoints.forget_program()
        except BaseException:
            for state in taken:
                state.close()
            raise
        # Only its commands bring back the processes of a live snapshot, which count when it is graded.
        recipe = replace(self._now(), saved=None) if holds else self._now()
        state = TrackedSnapshot(checkpoints, recipe.origin.start, recipe, taken[0] if taken else None)
        state.lost_processes, state.holds_processes = lost, holds
        return state

    def read(self, paths: Iterable[str]) -> Iterator[tuple[str, Entry]]:
        def perform() -> list[Any]:
            found = self.real().read(wanted)
            return [(path, e.data.decode("latin-1"), e.mode, e.kind, e.mtime_ns) for path, e in found]

        wanted = list(paths)
        found = self._checkpoints.step(self._key("read", "\0".join(wanted)), perform, list[Any])
        return ((path, Entry(text.encode("latin-1"), *rest)) for path, text, *rest in found)

    def processes(self) -> list[str]:
        return self._checkpoints.step(self._key("processes"), lambda: self.real().processes(), list[str])

    def latest_saved(self) -> SavedState:
        return self._recipe.latest_saved()

    def save(self) -> tuple[dict[str, Any], int]:
        """What has changed since the last time, as JSON, and how many bytes were read. Raises Wrecked."""
        assert self._running
        (sandbox, saver), earlier = self._running, self.latest_saved()
        bytes_before = saver.bytes_read
        shell, printed = describe_shell(sandbox.shell)
        self._unseen_output += printed
        # What only the start had, and is gone now, is no change from the prepared state.
        added = self._checkpoints.added_in(self._recipe.origin.start).difference(self._checkpoints.skipped)
        files = dict.fromkeys(added) | saver.save()
        state = SavedState(files, shell or earlier.shell, (*sandbox.processes(), *self._losses.processes))
        self._recipe = replace(self._recipe, saved=state, saved_after=len(self._recipe.commands))
        return {"sandbox": self._number, **state.changes_since(earlier)}, saver.bytes_read - bytes_before

    def recall_state(self, changes: dict[str, Any]) -> None:
        state = self.latest_saved().changed(changes)
        self._recipe = replace(self._recipe, saved=state, saved_after=len(self._recipe.commands))

    def close(self) -> None:
        try:
            if self._running and isinstance(sys.exception(), BatchStopped | HarnessFault):
                self._save_before_stopping()
        finally:
            self._checkpoints.sandboxes.pop(self._number, None)
            running, self._running = self._running, None
            if running:
                running[0].close()

    def _save_before_stopping(self) -> None:
        """So that after a pause no command is run again."""
        checkpoints, is_behind = self._checkpoints, self._recipe.saved_after < len(self._recipe.commands)
        if is_behind and self._is_worth_saving and not (self._in_command or self.has_program):
            with suppress(HarnessFault, OSError), interruptible(lambda: None):
                checkpoints.log.drop_unwritten()
                checkpoints.save(self)
                checkpoints.log.write()

    @property
    def _is_worth_saving(self) -> bool:
        """Not where running its commands again gives more: the processes that it was forked with."""
        return not (self._recipe.read_only or self._recipe.origin.holds_processes)

    def _adopt(self, sandbox: Sandbox) -> None:
        self._running = sandbox, FileSaver(sandbox, self._checkpoints.folder, self._checkpoints.skipped)

    def _now(self) -> _Recipe:
        return replace(self._recipe, count=len(self._recipe.commands), has_program=self.has_program)

    def _key(self, action: str, text: str = "") -> str:
        return step_key(f"{action} in sandbox {self._number}", text)
