"""The cache folder: entries are named by content, built once and never seen half-built."""

import fcntl
import os
import re
import subprocess
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from probe_resume.pipeline.core.errors import HarnessFault, InputError
from probe_resume.pipeline.core.paths import user_path
from probe_resume.pipeline.core.user_namespaces import sandbox_users


def default_cache() -> Path:
    if chosen := os.environ.get("PROBE_RESUME_CACHE"):
        return user_path(chosen).absolute()
    if Path("repos_cache").is_dir():
        return Path("repos_cache").absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "probe-resume"


@contextmanager
def hold_cache(cache: Path, *, alone: bool = False) -> Iterator[None]:
    """Batches share the cache. `clean` needs it `alone`."""
    try:
        cache.mkdir(parents=True, exist_ok=True)
        folder = os.open(cache, os.O_RDONLY)
    except FileExistsError:
        raise InputError(f"Cannot use {cache} as the cache: it is not a folder.") from None
    except OSError as error:
        raise InputError(f"Cannot use {cache} as the cache: {error.strerror}.") from None
    try:
        if not os.access(cache, os.W_OK):
            raise InputError(f"Cannot write to the cache {cache}. Choose another with --cache.")
        try:
            fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB if alone else fcntl.LOCK_SH)
        except BlockingIOError:
            raise InputError(f"The cache {cache} is in use. Wait for the running command to end.") from None
        yield
    finally:
        os.close(folder)


def cached(entry: Path, build: Callable[[Path], object]) -> Path:
    """Return `entry`, first having `build` create it (a file or a folder) at the path it is given."""
    if entry.exists():
        return entry
    entry.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(entry.with_name(f"{entry.name}.lock")):
        if not entry.exists():
            partial = entry.with_name(f"{entry.name}.partial")
            remove(partial)  # left by a builder that was killed
            try:
                build(partial)
                partial.rename(entry)
            finally:
                remove(partial)
    return entry


def disk_usage(paths: Iterable[Path]) -> int:
    """In bytes."""
    names = b"\0".join(map(bytes, paths))
    command = [*_past_sandbox_users(), "xargs", "-0r", "du", "-sk", "--"]
    usage = subprocess.run(command, input=names, capture_output=True).stdout
    return 1024 * sum(map(int, re.findall(rb"^(\d+)\t", usage, re.MULTILINE)))


def remove(path: Path) -> None:
    """Delete a tree that a sandbox wrote. Unlike shutil, these cope with any depth, mode and owner."""
    if os.path.lexists(path) and subprocess.run(["rm", "-rf", "--", path], capture_output=True).returncode:
        if not (prefix := _past_sandbox_users()):
            subprocess.run(["chmod", "-R", "u+rwX", "--", path], capture_output=True)
        subprocess.run([*prefix, "rm", "-rf", "--", path], capture_output=True)


def _past_sandbox_users() -> list[str]:
    """The start of a command line with which an ordinary user reaches the files of a sandbox's users."""
    if sys.platform == "linux" and os.geteuid():
        with suppress(HarnessFault, OSError):  # then no sandbox of ours has run here
            return sandbox_users().as_overseer()
    return []
