"""A sandbox's files and shell, saved a change at a time."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from probe_resume.pipeline.runs.checkpoint_folder import CheckpointFolder
from probe_resume.pipeline.sandbox.interface import (
    MAX_READ_BYTES,
    Entry,
    FileVersion,
    Sandbox,
    Snapshot,
    TooLarge,
)
from probe_resume.pipeline.sandbox.shell.state import restore_shell

MAX_BYTES = 2**30
_BYTES_AT_ONCE = 32 * 2**20


class SavedFile(NamedTuple):
    content: str  # its name in the CheckpointFolder
    mode: int
    kind: Literal["file", "link", "folder"]
    mtime_ns: int | None


@dataclass(frozen=True)
class SavedState:
    files: Mapping[str, SavedFile | None] = field(default_factory=dict)  # None: deleted
    shell: str = ""
    processes: tuple[str, ...] = ()

    def changes_since(self, earlier: "SavedState") -> dict[str, Any]:
        """As JSON, for `changed`."""
        return {
            "files": {path: now for path, now in self.files.items() if earlier.files.get(path, ()) != now},
            "reverted": list(earlier.files.keys() - self.files.keys()),
            "shell": None if self.shell == earlier.shell else self.shell,
            "processes": self.processes,
        }

    def changed(self, changes: Mapping[str, Any]) -> "SavedState":
        files = {**self.files, **{path: now and SavedFile(*now) for path, now in changes["files"].items()}}
        for path in changes["reverted"]:
            del files[path]
        return SavedState(files, changes["shell"] or self.shell, tuple(changes["processes"]))

    def contents(self) -> set[str]:
        return {file.content for file in self.files.values() if file}

    def fork(self, start: Snapshot, folder: CheckpointFolder) -> Sandbox:
        """Raises Damaged or Wrecked."""
        with ExitStack() as on_fault:
            sandbox = on_fault.enter_context(start.fork(_Entries(self.files, folder)))
            restore_shell(sandbox.shell, self.shell)
            on_fault.pop_all()
        return sandbox


class FileSaver:
    """Belongs to one running sandbox, and reads each version of a file once."""

    def __init__(self, sandbox: Sandbox, folder: CheckpointFolder, skipped: Collection[str]) -> None:
        self.bytes_read = 0
        self._sandbox, self._folder, self._skipped = sandbox, folder, skipped
        self._known: dict[str, tuple[FileVersion, SavedFile]] = {}

    def save(self) -> dict[str, SavedFile | None]:
        """All that differs from the prepared state. Raises TooLarge before anything is read."""
        versions = self._sandbox.file_versions(self._skipped)
        present = {path: version for path, version in versions.items() if version}
        sizes = [version.size for version in present.values()]
        if sum(sizes) > MAX_BYTES or max(sizes, default=0) > MAX_READ_BYTES:
            raise TooLarge("the changes are too large to save")
        known = {path: both for path, both in self._known.items() if both[0] == present.get(path)}
        for paths in _batches({path: present[path].size for path in present if path not in known}):
            for path, entry in self._sandbox.read(paths):
                content = self._folder.store(entry.data)
                known[path] = present[path], SavedFile(content, entry.mode, entry.kind, entry.mtime_ns)
                self.bytes_read += len(entry.data)
        self._known = known
        return {path: known[path][1] if path in known else None for path in versions}


def _batches(sizes: Mapping[str, int]) -> Iterator[list[str]]:
    """A sandbox holds in memory all that it is asked for at once."""
    batch: list[str] = []
    total = 0
    for path, size in sizes.items():
        if batch and total + size > _BYTES_AT_ONCE:
            yield batch
            batch, total = [], 0
        batch.append(path)
        total += size
    if batch:
        yield batch


class _Entries(Mapping[str, Entry | None]):
    """Each is loaded when it is asked for."""

    def __init__(self, files: Mapping[str, SavedFile | None], folder: CheckpointFolder) -> None:
        self._files, self._folder = files, folder

    def __getitem__(self, path: str) -> Entry | None:
        file = self._files[path]
        return Entry(self._folder.load(file.content), file.mode, file.kind, file.mtime_ns) if file else None

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def __len__(self) -> int:
        return len(self._files)
