"""One bubblewrap process on one overlay, and its snapshots."""

import json
import os
import signal
import socket
import stat
import subprocess
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import Executor
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

from probe_resume.pipeline.core.errors import HarnessFault
from probe_resume.pipeline.sandbox.interface import Entry, Files, FileVersion, Sandbox, Snapshot, Wrecked
from probe_resume.pipeline.sandbox.layers.copying import CLOCK_TICK_NS, LayerCopier, check_path
from probe_resume.pipeline.sandbox.layers.editing import write_layer
from probe_resume.pipeline.sandbox.layers.recipes import Root
from probe_resume.pipeline.sandbox.layers.snapshot import LayeredSnapshot
from probe_resume.pipeline.sandbox.layers.stack import LayerStack
from probe_resume.pipeline.sandbox.layers.store import LayerStore
from probe_resume.pipeline.sandbox.local import bubblewrap, processes
from probe_resume.pipeline.sandbox.local.listener import Listener
from probe_resume.pipeline.sandbox.local.watchdog import RESERVE_BYTES, Watchdog, free_disk
from probe_resume.pipeline.sandbox.settings import SandboxSettings
from probe_resume.pipeline.sandbox.shell.channel import PipeChannel
from probe_resume.pipeline.sandbox.shell.persistent import PersistentShell

_SECONDS_TO_START = 120


@dataclass(frozen=True)
class Host:
    """What the sandboxes of one backend share."""

    store: LayerStore
    limits: SandboxSettings
    watchdog: Watchdog
    spawner: Executor  # a sandbox dies with the thread that started it, so one lasting thread does


class LocalSnapshot(LayeredSnapshot):
    def __init__(self, host: Host, root: Root, added: tuple[Path, ...] = ()) -> None:
        super().__init__(host.store, root, added)
        self.host = host

    def fork(self, files: Files | None = None, *, read_only: bool = False) -> "LocalSandbox":
        self.check_layers()
        try:
            return self._new_sandbox(files or {}, read_only)
        except Wrecked as failure:
            if not (self.added or files):
                raise HarnessFault(f"the sandbox did not start: {failure}") from failure
            # The agent is to blame only if the same start works without its changes.
            type(self)(self.host, self.root).fork().close()
            raise

    def _new_sandbox(self, files: Files, read_only: bool) -> "LocalSandbox":
        return LocalSandbox(self, files, read_only)


class LocalSandbox(Sandbox):
    def __init__(self, origin: LocalSnapshot, files: Files, read_only: bool) -> None:
        self._origin = origin
        self._store = store = origin.store
        self._ended: Exception | None = None
        self._process: subprocess.Popen[bytes] | None = None
        self._descriptors = ExitStack()
        self._last_copy: list[Path] = []
        self.folder = store.new_folder()
        self._held = [self.folder, *origin.added]
        store.hold(origin.added)
        self._upper = self.folder / "upper"
        self._copier = LayerCopier(self._upper, origin.stack)
        try:
            self._descriptors.enter_context(origin.root.held())
            store.make_folder(self._upper)
            store.make_folder(self.folder / "work")
            write_layer(self._upper, files, origin.stack, store.owner)
            self._start(read_only)
        except BaseException:
            self.close()
            raise

    def _start(self, read_only: bool) -> None:
        origin, host = self._origin, self._origin.host
        with ExitStack() as theirs:
            stdin, to_shell = self._pipe(theirs, self._descriptors)
            from_shell, stdout = self._pipe(self._descriptors, theirs)
            info, info_writer = self._pipe(self._descriptors, theirs)
            options = origin.overlay_options(self.folder)
            argv = bubblewrap.command_line(options, origin.root.launch, host.limits, read_only, info_writer)
            self._process = host.spawner.submit(
                lambda: subprocess.Popen(
                    argv,
                    stdin=stdin,
                    stdout=stdout,
                    stderr=stdout,
                    pass_fds=[info_writer],
                    cwd=self._store.root,
                    env={"PATH": os.environ.get("PATH", os.defpath), **bubblewrap.HOST_VARIABLES},
                    start_new_session=True,
                )
            ).result()
        described = b"".join(iter(lambda: os.read(info, 4096), b""))
        if not described:
            raise HarnessFault(f"the sandbox did not start: {os.read(from_shell, 2000).decode().strip()}")
        self._watch(json.loads(described)["child-pid"])
        self._open_shell(to_shell, from_shell)

    def _watch(self, first_process: int) -> None:
        self.tree = processes.ProcessTree(first_process)
        self._descriptors.callback(self.tree.close)
        self._descriptors.callback(self._signal, signal.SIGKILL)
        self._origin.host.watchdog.watch(self)

    def _open_shell(self, to_shell: int, from_shell: int) -> None:
        self.shell = PersistentShell(PipeChannel(to_shell, from_shell, self._signal), self._fault)
        if self.shell.run(":", _SECONDS_TO_START).timed_out:
            raise Wrecked("the shell's start-up files never finish")

    def _pipe(self, reader_closed_by: ExitStack, writer_closed_by: ExitStack) -> tuple[int, int]:
        reader, writer = os.pipe()
        reader_closed_by.callback(os.close, reader)
        writer_closed_by.callback(os.close, writer)
        self._store.give(reader)  # or `>/dev/stderr` would be refused
        return reader, writer

    def snapshot(self) -> Snapshot:
        layer = self._store.new_folder()
        try:
            running = self.copy_changes_to(layer)
        finally:
            self._store.release(self._last_copy)
            self._last_copy = [layer]
        snapshot = type(self._origin)(self._origin.host, self._origin.root, (*self._origin.added, layer))
        snapshot.lost_processes = tuple(running)
        return snapshot

    def copy_changes_to(self, layer: Path) -> list[str]:
        """Returns what was running."""
        if fault := self._fault():
            raise fault
        with self.tree.frozen() as everyone:
            self._copier.copy_to(layer, processes.files_mapped_for_writing(everyone))
            return processes.command_lines(everyone[1:])

    def read(self, paths: Iterable[str]) -> Iterator[tuple[str, Entry]]:
        with self.tree.frozen():  # or a folder could become a link while we walk through it
            return iter(list(LayerStack([*self._origin.layers, self._upper]).read(paths)))

    def file_versions(self, skipped: Collection[str] = ()) -> dict[str, FileVersion | None]:
        now, prepared = LayerStack([*self._origin.layers, self._upper]), LayerStack(self._origin.root.layers)
        versions: dict[str, FileVersion | None] = {}
        with self.tree.frozen() as everyone:
            mapped = processes.files_mapped_for_writing(everyone[2:])
            settled_before = time.time_ns() - CLOCK_TICK_NS
            with suppress(PermissionError):  # a folder that only its copy lets an ordinary user into
                for path, old, node in now.differences(prepared, skipped):
                    check_path(path)
                    if not node or stat.S_ISSOCK(node.status.st_mode):
                        versions[path] = None
                        continue
                    status = node.status
                    settled = status.st_ctime_ns < settled_before and path not in mapped
                    if not self._copier.is_unchanged(node.host_paths[0], status, old, is_settled=settled):
                        stamp = (status.st_ino, status.st_ctime_ns) if settled else object()
                        versions[path] = FileVersion(status.st_size, stamp)
                return versions
        return super().file_versions(skipped)

    def listen(self, port: int, accept: Callable[[socket.socket], None]) -> None:
        self._descriptors.enter_context(Listener(self.tree, port, accept))

    def processes(self) -> list[str]:
        return processes.command_lines(self.tree.everyone()[1:])

    def abort(self, why: Exception) -> None:
        self._ended = self._ended or why
        self._signal(signal.SIGKILL)

    def close(self) -> None:
        self._origin.host.watchdog.forget(self)
        self._ended = self._ended or HarnessFault("the sandbox was closed")
        self._descriptors.close()
        held, self._held, self._last_copy = [*self._held, *self._last_copy], [], []
        if held:
            self._store.release(held, after=self._process.wait if self._process else lambda: None)

    def _signal(self, number: int) -> None:
        self.tree.send(self.tree.first, number)

    def _fault(self) -> Exception | None:
        try:
            if not self._ended:
                self._origin.check_layers()
        except HarnessFault as fault:
            return fault
        if not self._ended and self._process and (self._process.poll() or 0) < 0:
            return HarnessFault("the sandbox was stopped from outside")  # nothing inside can signal that one
        if not self._ended and free_disk(self._store.root) < RESERVE_BYTES // 8:
            return HarnessFault(f"the disk under {self._store.root} is full")
        return self._ended
