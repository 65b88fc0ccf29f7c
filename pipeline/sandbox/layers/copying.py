"""Copies a frozen upper layer. Files that did not change since the last copy are only linked.

Overlayfs copies a file up for any chmod or chown, even one that changes nothing. Such files are left out.
"""

import errno
import os
import stat
import time
from collections.abc import Collection
from contextlib import ExitStack, suppress
from operator import attrgetter
from pathlib import Path

from probe_resume.pipeline.sandbox.interface import Wrecked
from probe_resume.pipeline.sandbox.layers.stack import (
    OPAQUE,
    LayerStack,
    Node,
    child,
    is_opaque,
    is_whiteout,
    readable,
)
from probe_resume.pipeline.sandbox.system_calls import copy_file_range

MAX_PATH_BYTES = 3000  # leaves room for the cache's own path below PATH_MAX
MAX_DEPTH = 200  # reading a tree takes time in the cube of its depth
# A file written within one tick of the kernel's clock could change again and keep its timestamps.
CLOCK_TICK_NS = 10_000_000

_Version = tuple[int, int, int]  # inode, ctime and size
_metadata = attrgetter("st_mode", "st_uid", "st_gid", "st_size", "st_mtime_ns")


class LayerCopier:
    """Belongs to one sandbox. The last copy must still exist when the next is made."""

    def __init__(self, upper: Path, below: LayerStack) -> None:
        self._upper, self._below = str(upper), below
        self._copies: dict[_Version, str] = {}
        self._unchanged: dict[str, _Version] = {}  # by the lower file that each was found to equal

    def is_unchanged(self, file: str, status: os.stat_result, old: Node | None, *, is_settled: bool) -> bool:
        """Is this file of the upper layer the same as `old`? `is_settled`: no write can keep its ctime."""
        if not (old and stat.S_ISREG(status.st_mode) and _metadata(status) == _metadata(old.status)):
            return False
        original = old.host_paths[0]
        if is_settled and self._unchanged.get(original) == _version(status):
            return True
        with suppress(PermissionError):
            if status.st_nlink == 1 and not _own_attributes(file) and _has_same_data(file, original):
                if is_settled:
                    self._unchanged[original] = _version(status)
                return True
        return False

    def copy_to(self, layer: Path, mapped: Collection[str] = ()) -> None:
        """`mapped` names files that processes can write through memory, which leaves no timestamp."""
        settled_before = time.time_ns() - CLOCK_TICK_NS
        copies = dict(self._copies)
        reusable: dict[_Version, str] = {}
        folders: list[tuple[str, Node | None]] = [("", self._below.root)]
        with ExitStack() as afterwards:
            afterwards.enter_context(readable(self._upper, os.lstat(self._upper)))
            while folders:
                folder, below = folders.pop()
                for name in os.listdir(self._upper + folder):
                    path = f"{folder}/{name}"
                    check_path(path)
                    source, target = self._upper + path, f"{layer}{path}"
                    status = os.lstat(source)
                    if stat.S_ISDIR(status.st_mode):
                        afterwards.enter_context(readable(source, status))
                        os.mkdir(target)
                        afterwards.callback(_copy_metadata, source, target, status)
                        folders.append((path, None if is_opaque(source) else child(below, name)))
                    elif stat.S_ISREG(status.st_mode):
                        version = _version(status)
                        is_settled = status.st_ctime_ns < settled_before and path not in mapped
                        if self.is_unchanged(source, status, child(below, name), is_settled=is_settled):
                            continue
                        if not (version in copies and _link(copies[version], target)):
                            _copy_file(source, target, status)
                        copies[version] = target  # also keeps hard links as hard links
                        if is_settled:
                            reusable[version] = target
                    else:
                        _copy_special(source, target, status)
        self._copies = reusable


def check_path(path: str) -> None:
    if len(os.fsencode(path)) > MAX_PATH_BYTES or path.count("/") > MAX_DEPTH:
        raise Wrecked(f"a path is too long or too deep: {path[:100]}...")


def _version(status: os.stat_result) -> _Version:
    return status.st_ino, status.st_ctime_ns, status.st_size


def _has_same_data(one: str, other: str) -> bool:
    """Not filecmp, which remembers its answers by size and mtime. A program can forge those."""
    with open(one, "rb", buffering=0) as first, open(other, "rb", buffering=0) as second:
        while (data := first.read(2**16)) == second.read(2**16):
            if not data:
                return True
    return False


def _own_attributes(path: str) -> list[str]:
    names = os.listxattr(path)
    return [x for x in names if x == OPAQUE or (x.startswith("user.") and not x.startswith("user.overlay."))]


def _link(source: str, target: str) -> bool:
    with suppress(OSError):  # too many links, or a folder that cannot be entered
        os.link(source, target)
        return True
    return False


def _copy_file(source: str, target: str, status: os.stat_result) -> None:
    with readable(source, status):
        with open(source, "rb", buffering=0) as old, open(target, "xb", buffering=0) as new:
            _copy_data(old.fileno(), new.fileno(), status.st_size)
        _copy_metadata(source, target, status)


def _copy_data(old: int, new: int, size: int) -> None:
    """Keeps holes, so that a sparse file cannot fill the disk, and shares blocks where the disk can."""
    position = 0
    while position < size:
        try:
            position = os.lseek(old, position, os.SEEK_DATA)
        except OSError as error:
            if error.errno != errno.ENXIO:
                raise
            break
        length = os.lseek(old, position, os.SEEK_HOLE) - position
        position += copy_file_range(old, new, position, length)
    os.ftruncate(new, size)


def _copy_special(source: str, target: str, status: os.stat_result) -> None:
    if stat.S_ISLNK(status.st_mode):
        os.symlink(os.readlink(source), target)
    else:
        os.mknod(target, status.st_mode, status.st_rdev)
    if not is_whiteout(status):
        _copy_metadata(source, target, status)


def _copy_metadata(source: str, target: str, status: os.stat_result) -> None:
    if os.geteuid() == 0:
        os.lchown(target, status.st_uid, status.st_gid)
    if not stat.S_ISLNK(status.st_mode):
        for name in _own_attributes(source):
            os.setxattr(target, name, os.getxattr(source, name))
        # An ordinary user must be able to look into the folders of a layer that others have mounted.
        enterable = 0o500 if stat.S_ISDIR(status.st_mode) and os.geteuid() else 0
        os.chmod(target, stat.S_IMODE(status.st_mode) | enterable)
    os.utime(target, ns=(status.st_atime_ns, status.st_mtime_ns), follow_symlinks=False)
