"""States whose forks have a network, as agents get them."""

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace

from probe_resume.pipeline.runs.state_store import Layers, StateStore
from probe_resume.pipeline.sandbox.interface import (
    MAX_OUTPUT_BYTES,
    Change,
    CommandResult,
    Entry,
    Files,
    Sandbox,
    Snapshot,
)
from probe_resume.pipeline.sandbox.network.policy import Access
from probe_resume.pipeline.sandbox.network.proxy import Traffic, connect
from probe_resume.pipeline.sandbox.network.upstream import Upstream


@dataclass(frozen=True)
class Network:
    """Shared by a start state and all that descends from it. Grading forks never get it."""

    access: Access
    # Asked for each fork of the start. Forks of later states never may.
    may_write: Callable[[], bool] = lambda: False
    report: Callable[[tuple[str, ...], tuple[str, ...]], None] = lambda reached, refused: None

    def attach(self, start: Snapshot) -> Snapshot:
        """The same state, with this network in place of any other. `start` stays the caller's."""
        return _ConnectedSnapshot(start, self, is_start=True) if self.access else start


class _ConnectedSnapshot(Snapshot):
    def __init__(self, state: Snapshot, network: Network, *, is_start: bool = False) -> None:
        self._state: Snapshot = state._state if isinstance(state, _ConnectedSnapshot) else state
        self._network, self._is_start = network, is_start
        self.workdir, self.identity = state.workdir, state.identity
        self.lost_processes, self.holds_processes = state.lost_processes, state.holds_processes
        self.keeps_processes, self.root_kind = state.keeps_processes, state.root_kind

    def fork(self, files: Files | None = None, *, read_only: bool = False) -> Sandbox:
        return self._connected(self._state.fork(files, read_only=read_only), read_only)

    def resume(self, saved: Layers, store: StateStore, *, read_only: bool = False) -> Sandbox:
        return self._connected(self._state.resume(saved, store, read_only=read_only), read_only)

    def save(self, store: StateStore) -> Layers:
        return self._state.save(store)

    def restore(self, saved: Layers, store: StateStore) -> Snapshot:
        return _ConnectedSnapshot(self._state.restore(saved, store), self._network)

    def special_changes(self) -> set[str]:
        return self._state.special_changes()

    def grading_fork(self, files: Files) -> Sandbox:
        return self._state.grading_fork(files)

    def changes(self) -> dict[str, Change]:
        return self._state.changes()

    def read(self, paths: Iterable[str]) -> Iterator[tuple[str, Entry]]:
        return self._state.read(paths)

    def close(self) -> None:
        if not self._is_start:
            self._state.close()

    def _connected(self, sandbox: Sandbox, read_only: bool) -> Sandbox:
        network = self._network
        with ExitStack() as on_failure:
            on_failure.enter_context(sandbox)
            may_write = self._is_start and not read_only and network.may_write()
            traffic = connect(sandbox, Upstream(network.access, may_write))
            on_failure.pop_all()
        return _ConnectedSandbox(sandbox, network, traffic)


class _ConnectedSandbox(Sandbox):
    """Its own shell."""

    def __init__(self, sandbox: Sandbox, network: Network, traffic: Traffic) -> None:
        self.shell = self
        self._sandbox, self._network, self._traffic = sandbox, network, traffic

    def run(self, command: str, timeout: float, max_output: int = MAX_OUTPUT_BYTES) -> CommandResult:
        try:
            result = self._sandbox.shell.run(command, timeout, max_output)
        finally:
            reached, refused = self._report()
        return replace(result, reached=reached, refused=refused)

    def snapshot(self) -> Snapshot:
        self._report()
        return _ConnectedSnapshot(self._sandbox.snapshot(), self._network)

    def read(self, paths: Iterable[str]) -> Iterator[tuple[str, Entry]]:
        return self._sandbox.read(paths)

    def processes(self) -> list[str]:
        return self._sandbox.processes()

    def shell_state(self) -> str | None:
        return self._sandbox.shell_state()

    def save(self, store: StateStore, left_out: Collection[str] = ()) -> Layers:
        return self._sandbox.save(store, left_out)

    def close(self) -> None:
        self._sandbox.close()
        self._report()  # what background jobs did since the last command

    def _report(self) -> tuple[tuple[str, ...], tuple[str, ...]]:
        found = self._traffic.take()
        self._network.report(*found)
        return found
