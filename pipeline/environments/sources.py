"""Turns a row's source into a git work tree."""

import hashlib
import os
import re
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path

from probe_resume.pipeline.core.errors import Ungradable
from probe_resume.pipeline.core.plain import digest
from probe_resume.pipeline.environments.folders import (
    LeftOut,
    folder_paths,
    is_history_or_bytecode,
    left_out_of,
)
from probe_resume.pipeline.environments.spec import FolderSource, GitSource, SdistSource, Source

_FULL_COMMIT = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")


def source_key(source: Source, cache: Path) -> str:
    """Changes with the content. Needs no network once the source is cached."""
    match source:
        case SdistSource():
            return digest("sdist", source.sha256.lower())
        case GitSource() if _FULL_COMMIT.fullmatch(source.commit):
            return digest("git with submodules", source.commit)
        case GitSource():
            from probe_resume.pipeline.environments.repositories import resolve

            moves = source.git.startswith("/") and not re.fullmatch(r"[0-9a-f]{7,}", source.commit)
            return digest("git with submodules", resolve(source, cache, refresh=moves)[1])
        case FolderSource():
            return digest("folder", folder_contents(source.folder, left_out_of(source, cache)))


def source_layers(source: Source, cache: Path) -> list[tuple[str, Callable[[Path], object]]]:
    """The source in parts to be laid over each other: a key for each, and what creates its folder."""
    key = source_key(source, cache)
    if not isinstance(source, GitSource):
        return [(key, partial(write_source, source, cache))]
    from probe_resume.pipeline.environments.repositories import check_out, shared_history

    def write_pack(pack: Path, target: Path) -> None:
        shutil.copytree(pack, target / ".git/objects/pack")

    history = shared_history(source, cache)
    rest = (digest(key, [part.tip for part in history]), partial(check_out, source, cache, without=history))
    return [*((digest("history", x.pack.name), partial(write_pack, x.pack)) for x in history), rest]


def write_source(source: Source, cache: Path, target: Path) -> None:
    """Create the folder `target`."""
    from probe_resume.pipeline.environments import repositories, sdists

    match source:
        case SdistSource():
            sdists.unpack_sdist(source, cache, target)
            repositories.commit_all(target, ignored_too=True)
        case GitSource():
            repositories.check_out(source, cache, target)
        case FolderSource():
            left_out = left_out_of(source, cache)
            shutil.copytree(
                source.folder,
                target,
                symlinks=True,
                ignore=lambda parent, names: [name for name in names if left_out(Path(parent, name))],
            )
            for path in (target, *target.rglob("*")):
                if not path.is_symlink():  # the original may be read-only
                    path.chmod(0o755 if path.is_dir() or path.stat().st_mode & 0o100 else 0o644)
            repositories.commit_all(target, ignored_too=False)


def folder_contents(
    folder: Path, left_out: LeftOut = is_history_or_bytecode
) -> list[tuple[bytes, bool, bytes]]:
    """Each file's path, whether it is executable, and its hash."""
    if not folder.is_dir():
        raise Ungradable("invalid_task", f"{folder} is not a folder")
    contents = []
    for path in folder_paths(folder, left_out):
        if path.is_symlink():
            content = os.fsencode(path.readlink())
        elif path.is_file():
            with path.open("rb") as file:
                content = hashlib.file_digest(file, "sha256").digest()
        else:
            content = b""
        contents.append((os.fsencode(path.relative_to(folder)), bool(path.lstat().st_mode & 0o100), content))
    return sorted(contents)
