"""Reads a stack of layers as overlayfs would show it, without mounting it or following a link."""

import os
import stat
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from probe_resume.pipeline.sandbox.interface import MAX_READ_BYTES, Change, Entry, TooLarge

OPAQUE = "user.overlay.opaque"


class Node(NamedTuple):
    """One visible path. A folder merges several host paths, topmost first."""

    host_paths: tuple[str, ...]
    status: os.stat_result

    @property
    def is_folder(self) -> bool:
        return stat.S_ISDIR(self.status.st_mode)


class LayerStack:
    def __init__(self, layers: Sequence[Path]) -> None:
        """`layers` are in order from the bottom up. They must not change while this is in use."""
        self.root = Node(tuple(str(layer) for layer in reversed(layers)), layers[-1].lstat())
        self._folders: dict[str, Node] = {}

    def find(self, path: str) -> Node | None:
        parent, _, name = path.rpartition("/")
        if name not in ("", ".", "..") and (folder := self._folders.get(parent)):
            return child(folder, name)
        node: Node | None = self.root
        walked = ""
        for name in parts(path):
            walked += f"/{name}"
            node = self._folders.get(walked) or child(node, name)
            if node and node.is_folder:
                self._folders[walked] = node
        return node

    def read(self, paths: Iterable[str]) -> Iterator[tuple[str, Entry]]:
        for path in paths:
            if node := self.find(path):
                yield path, _entry(path, node)

    def changes_since(self, earlier: "LayerStack") -> dict[str, Change]:
        """`earlier` is the bottom of this stack. Only folders that the layers above it touch are read."""
        return {
            path: "deleted" if not new else "modified" if old else "added"
            for path, old, new in sorted(self.differences(earlier))
        }

    def differences(
        self, earlier: "LayerStack", skipped: Collection[str] = ()
    ) -> Iterator[tuple[str, Node | None, Node | None]]:
        """Each path, with what it was and what it is."""
        folders: list[tuple[str, Node | None, Node | None]] = [("", earlier.root, self.root)]
        while folders:
            folder, before, after = folders.pop()
            for name in _names_that_may_differ(before, after):
                path, old, new = f"{folder}/{name}", child(before, name), child(after, name)
                if path in skipped or (old and old.host_paths) == (new and new.host_paths):
                    continue
                if not (old and new and old.is_folder and new.is_folder):
                    yield path, old, new
                if (old and old.is_folder) or (new and new.is_folder):
                    folders.append((path, old, new))


def parts(path: str) -> list[str]:
    names = [name for name in path.split("/") if name not in ("", ".")]
    if not path.startswith("/") or ".." in names:
        raise ValueError(f"not an absolute, literal path: {path!r}")
    return names


def is_whiteout(status: os.stat_result) -> bool:
    return stat.S_ISCHR(status.st_mode) and status.st_rdev == 0


@contextmanager
def readable(path: str, status: os.stat_result) -> Iterator[None]:
    """The sandbox's root may leave files that their owner on the host cannot read."""
    needed = 0o500 if stat.S_ISDIR(status.st_mode) else 0o400
    if status.st_mode & needed == needed or os.geteuid() == 0:
        yield
        return
    os.chmod(path, stat.S_IMODE(status.st_mode) | needed)
    try:
        yield
    finally:
        os.chmod(path, stat.S_IMODE(status.st_mode))


def child(folder: Node | None, name: str) -> Node | None:
    found: list[tuple[str, os.stat_result]] = []
    for parent in _folder_paths(folder):
        path = f"{parent}/{name}"
        try:
            status = os.lstat(path)
        except OSError:
            continue
        is_folder = stat.S_ISDIR(status.st_mode)
        if is_folder or not (found or is_whiteout(status)):
            found.append((path, status))
        if not is_folder or is_opaque(path):
            break
    return Node(tuple(path for path, _ in found), found[0][1]) if found else None


def is_opaque(folder: str) -> bool:
    with suppress(OSError):
        return os.getxattr(folder, OPAQUE) == b"y"
    return False


def _folder_paths(node: Node | None) -> tuple[str, ...]:
    return node.host_paths if node and node.is_folder else ()


def _names_that_may_differ(before: Node | None, after: Node | None) -> set[str]:
    unshared = set(_folder_paths(before)) ^ set(_folder_paths(after))
    return {name for folder in unshared for name in os.listdir(folder)}


def _entry(path: str, node: Node) -> Entry:
    source, status = node.host_paths[0], node.status
    mode, mtime = stat.S_IMODE(status.st_mode), status.st_mtime_ns
    if node.is_folder:
        return Entry(mode=mode, kind="folder", mtime_ns=mtime)
    if stat.S_ISLNK(status.st_mode):
        return Entry(os.fsencode(os.readlink(source)), mode, "link", mtime)
    if not stat.S_ISREG(status.st_mode):  # opening a FIFO would block
        return Entry(mode=mode, mtime_ns=mtime)
    if status.st_size > MAX_READ_BYTES:
        raise TooLarge(f"{path} is over {MAX_READ_BYTES // 2**20} MB")
    with readable(source, status), open(source, "rb", buffering=0) as file:
        return Entry(file.readall(), mode, "file", mtime)
