"""A running container, and the images that are its snapshots."""

import signal
import socket
import threading
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache

from docker.errors import APIError

from probe_resume.pipeline.core.errors import HarnessFault
from probe_resume.pipeline.core.plain import digest
from probe_resume.pipeline.sandbox.docker.container import Container, Host
from probe_resume.pipeline.sandbox.docker.disk_watch import DiskWatch
from probe_resume.pipeline.sandbox.docker.image_cache import Image
from probe_resume.pipeline.sandbox.docker.layers import stored_layers
from probe_resume.pipeline.sandbox.docker.listing import Listing
from probe_resume.pipeline.sandbox.docker.reading import Reader
from probe_resume.pipeline.sandbox.docker.relay import Relay
from probe_resume.pipeline.sandbox.docker.writing import Edits, plan_edits
from probe_resume.pipeline.sandbox.interface import (
    Change,
    Entry,
    Files,
    FileVersion,
    Sandbox,
    Snapshot,
    StoredLayer,
    Wrecked,
    is_within,
)
from probe_resume.pipeline.sandbox.layers.stack import parts
from probe_resume.pipeline.sandbox.shell.launch import Launch, is_shell_itself
from probe_resume.pipeline.sandbox.shell.persistent import PersistentShell

_SECONDS_TO_START = 120
_KILLED = 128 + 9


class Root:
    """A prepared state. Its image lasts as long as any snapshot or sandbox that descends from it."""

    def __init__(self, host: Host, watch: DiskWatch, image: Image, launch: Launch) -> None:
        self.host = host
        self.watch = watch
        self.image = image
        self.launch = launch
        self.listing = cache(lambda: Listing(host, image))


class DockerSnapshot(Snapshot):
    """`listing` is None for the prepared state itself."""

    def __init__(self, root: Root, image: Image, listing: Listing | None = None) -> None:
        self.root = root
        self.image = image
        self.workdir = root.launch.workdir
        self.identity = digest(root.image.key, root.launch)
        self._listing = listing
        self._reader: Reader | None = None
        self._lock = threading.Lock()
        self._held = ExitStack()
        self._held.enter_context(image.hold())

    def fork(self, files: Files | None = None, *, read_only: bool = False) -> "DockerSandbox":
        edits = plan_edits(files, self.reader()) if files else Edits([], {})
        if self._listing:
            _require_plain_accounts(self.reader())
        try:
            return DockerSandbox(self.root, self.image, edits, read_only)
        except Wrecked as failure:
            if not (self._listing or files):
                raise HarnessFault(f"the sandbox did not start: {failure}") from failure
            # The agent is to blame only if the same start works without its changes.
            with DockerSnapshot(self.root, self.root.image) as prepared:
                prepared.fork().close()
        return DockerSandbox(self.root, self.image, edits, read_only)  # and fails again with them

    def changes(self) -> dict[str, Change]:
        return self._listing.changes_since(self.root.listing()) if self._listing else {}

    def read(self, paths: Iterable[str]) -> Iterator[tuple[str, Entry]]:
        return self.reader().read(paths)

    def stored_layers(self) -> Iterator[StoredLayer]:
        return stored_layers(self.root.host, self.root.image)

    def reader(self) -> Reader:
        """An image's files can be reached only through a container, which need not run."""
        with self._lock:
            if not self._reader:
                self._reader = Reader(self._held.enter_context(Container(self.root.host, self.image)))
            return self._reader

    def close(self) -> None:
        with self._lock:
            self._held.close()


class DockerSandbox(Sandbox):
    def __init__(self, root: Root, image: Image, edits: Edits, read_only: bool) -> None:
        self._root = root
        self._ended: Exception | None = None
        self._has_answered = False
        with ExitStack() as held:
            self.container = held.enter_context(_container_with(edits, root, image, read_only))
            self._channel = self.container.attach()
            held.callback(self._channel.close)
            self._start()
            root.watch.watch(self.container.id, self._abort)
            held.callback(root.watch.forget, self.container.id)
            self.shell = PersistentShell(self._channel, self._fault)
            if self.shell.run(":", _SECONDS_TO_START).timed_out:
                raise Wrecked("the shell's start-up files never finish")
            self._has_answered = True
            self._held = held.pop_all()

    def snapshot(self) -> Snapshot:
        with self._paused():
            running = self.processes()
            listing = Listing(self._root.host, self._root.image, self.container)
            listing.require_committable()
            image = self.container.commit()
        with image:
            snapshot = DockerSnapshot(self._root, image, listing)
        snapshot.lost_processes = tuple(running)
        return snapshot

    def read(self, paths: Iterable[str]) -> Iterator[tuple[str, Entry]]:
        if not (paths := list(paths)):
            return iter(())
        with self._paused():  # or a folder could become a link while we walk through it
            return iter(list(Reader(self.container).read(paths)))

    def file_versions(self, skipped: Collection[str] = ()) -> dict[str, FileVersion | None]:
        with self._paused():
            listing = Listing(self._root.host, self._root.image, self.container)
        versions = listing.versions_since(self._root.listing())
        return {path: version for path, version in versions.items() if not is_within(path, skipped)}

    def listen(self, port: int, accept: Callable[[socket.socket], None]) -> None:
        with self._blaming_the_end():
            self._held.enter_context(Relay(self._root.host, self._root.image, self.container, port, accept))

    def processes(self) -> list[str]:
        with self._blaming_the_end():
            lines = self.container.command_lines()
        return [line for line in lines if not (is_shell_itself(line) or line.endswith("<defunct>"))]

    def close(self) -> None:
        self._ended = self._ended or HarnessFault("the sandbox was closed")
        self._held.close()

    def _start(self) -> None:
        try:
            self.container.start()
        except HarnessFault as fault:
            if isinstance(fault.__cause__, APIError):  # the engine is well, so it may be these files
                raise Wrecked(str(fault)) from fault
            raise

    @contextmanager
    def _paused(self) -> Iterator[None]:
        if fault := self._fault():
            raise fault
        with self._blaming_the_end(), self.container.paused():
            yield

    @contextmanager
    def _blaming_the_end(self) -> Iterator[None]:
        """The engine refuses to work on a container that has ended, and then the cause is what counts."""
        try:
            yield
        except HarnessFault as fault:
            if self.container.state()["Running"]:
                raise
            raise self._ended or self._outside_cause() or Wrecked("no shell can run any more") from fault

    def _abort(self, why: Exception) -> None:
        self._ended = self._ended or why
        self._channel.signal(signal.SIGKILL)

    def _fault(self) -> Exception | None:
        if not self._ended and self._channel.ended:
            self._ended = self._outside_cause()
        if not self._ended and self._root.host.engine.disk_is_full():
            return HarnessFault("the Docker engine's disk is full")
        return self._ended

    def _outside_cause(self) -> HarnessFault | None:
        """Why the container ended, if that was not its own doing. Nothing inside can kill process 1."""
        try:
            status = self.container.exit_status()
            killed = status == _KILLED and not self.container.state()["OOMKilled"]
        except HarnessFault as fault:
            return fault
        if status == 0 and self._has_answered:  # the keeper came to the end of its input
            return HarnessFault("the connection to the container was lost")
        return HarnessFault("the container was stopped from outside") if killed else None


def _require_plain_accounts(files: Reader) -> None:
    """The engine reads these to start a container, and on a pipe it would wait for ever."""
    for path in ("/etc/passwd", "/etc/group"):
        names = tuple(parts(files.real_path(path)))
        status = files.status(names)
        if names[:1] in (("dev",), ("proc",)) or (status and status.kind == "special"):
            raise Wrecked(f"{path} is no longer a file")


def _container_with(edits: Edits, root: Root, image: Image, read_only: bool) -> Container:
    host, launch = root.host, root.launch
    stages = []
    if edits.deleted:  # a deletion takes effect by a commit
        stages.append(edits.whiteouts)
    if edits.written and read_only:  # the engine writes nothing into a read-only container
        stages.append(edits.contents)
    with ExitStack() as staged, ExitStack() as on_failure:
        for archive in stages:
            with Container(host, image) as stage:
                stage.upload(archive())
                image = staged.enter_context(stage.commit())
        container = Container(host, image, launch.argv(), launch.variables(), read_only=read_only)
        on_failure.enter_context(container)
        first_deleted = next((names for names in edits.deleted if names not in edits.written), None)
        if first_deleted and Reader(container).status(first_deleted):
            raise HarnessFault("this Docker engine does not delete files in the way that we rely on")
        if edits.written and not read_only:
            container.upload(edits.contents())
        on_failure.pop_all()
        return container
