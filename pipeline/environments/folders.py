"""Which files of a `folder` source enter a sandbox."""

import os
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from probe_resume.pipeline.core.records import RUN_LOCK
from probe_resume.pipeline.environments.spec import FolderSource

LeftOut = Callable[[Path], bool]


def is_history_or_bytecode(path: Path) -> bool:
    """A folder's own history may hold the fix, and its bytecode may be compiled from it."""
    return path.name in (".git", "__pycache__")


def left_out_of(source: FolderSource, cache: Path) -> LeftOut:
    withheld, cache = {source.folder / name for name in source.withheld}, cache.resolve()
    return lambda path: is_history_or_bytecode(path) or path in withheld or _is_output(path, cache)


def folder_paths(folder: Path, left_out: LeftOut) -> Iterator[Path]:
    for parent, folders, files in os.walk(folder):
        folders[:] = [name for name in folders if not left_out(Path(parent, name))]
        yield from (Path(parent, name) for name in folders)
        yield from (path for name in files if not left_out(path := Path(parent, name)))


def _is_output(path: Path, cache: Path) -> bool:
    """Our runs and cache, and other tools' caches, hold patches, mirrors and the names of hidden tests."""
    if path.is_symlink() or not path.is_dir():
        return False
    if path == cache or path.name == "repos_cache" or (path / "CACHEDIR.TAG").is_file() or _is_run(path):
        return True
    # Such as runs/, which must not change the task by appearing.
    return any(path.iterdir()) and all(map(partial(_is_output, cache=cache), path.iterdir()))


def _is_run(folder: Path) -> bool:
    manifest = folder / "manifest.json"
    return (folder / RUN_LOCK).exists() or (manifest.is_file() and b'"test_timeout"' in manifest.read_bytes())
