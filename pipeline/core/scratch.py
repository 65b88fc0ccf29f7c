"""Temporary folders that the next command removes if this one is killed."""

import fcntl
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from probe_resume.pipeline.core.cache import remove

_PREFIX = "probe-resume-scratch-"


@contextmanager
def scratch_folder() -> Iterator[str]:
    while True:
        with tempfile.TemporaryDirectory(prefix=_PREFIX) as folder, _locked(folder) as ours:
            if ours:  # or a sweep came between its making and its locking
                yield folder
                return


def sweep_scratch_folders() -> None:
    for folder in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
        with suppress(OSError), _locked(str(folder)) as ours:  # it may be another user's
            if ours and folder.lstat().st_uid == os.geteuid():
                remove(folder)


@contextmanager
def _locked(folder: str) -> Iterator[bool]:
    """The kernel drops the lock when its holder dies, however that happens."""
    descriptor, ours = None, False
    with suppress(FileNotFoundError, BlockingIOError):
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        ours = os.path.exists(folder)
    try:
        yield ours
    finally:
        if descriptor is not None:
            os.close(descriptor)
