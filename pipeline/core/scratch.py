"""Folders that last as long as their process. If it is killed, a later command finds and removes them.

The process keeps its folder locked, and the kernel drops the lock when the process ends, however it ends.
"""

import fcntl
import os
import secrets
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from probe_resume.pipeline.core.cache import remove

_PREFIX = "probe-resume-scratch-"


class LockedFolder:
    """A new folder in `parent`, which only this user can read. Closing removes it."""

    def __init__(self, parent: Path, prefix: str = "") -> None:
        self._descriptor: int | None = None
        while self._descriptor is None:
            self.path = parent / f"{prefix}{secrets.token_hex(6)}"
            self.path.mkdir(mode=0o700)
            with suppress(FileNotFoundError, BlockingIOError):  # a sweep came between making and locking it
                self._descriptor = _lock(self.path)

    @property
    def closed(self) -> bool:
        return self._descriptor is None

    def close(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            remove(self.path)
            os.close(descriptor)


def abandoned(folders: Iterable[Path]) -> Iterator[Path]:
    """Those that no process holds, or that are gone. Each stays locked while the caller cleans up."""
    for folder in folders:
        try:
            descriptor = _lock(folder)
        except FileNotFoundError:
            yield folder
        except OSError:  # in use, or another user's
            continue
        else:
            try:
                yield folder
            finally:
                os.close(descriptor)


@contextmanager
def scratch_folder() -> Iterator[str]:
    with closing(LockedFolder(Path(tempfile.gettempdir()), _PREFIX)) as folder:
        yield str(folder.path)


def sweep_scratch_folders() -> None:
    for folder in abandoned(Path(tempfile.gettempdir()).glob(f"{_PREFIX}*")):
        with suppress(FileNotFoundError):
            if folder.lstat().st_uid == os.geteuid():
                remove(folder)


def _lock(folder: Path) -> int:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        folder.lstat()  # its last holder may have just removed it
    except OSError:
        os.close(descriptor)
        raise
    return descriptor
