"""Which files of a `folder` source enter a sandbox."""

import json
import os
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from probe_resume.pipeline.core.records import RUN_LOCK
from probe_resume.pipeline.environments.spec import FolderSource

LeftOut = Callable[[Path], bool]

_PAGE = re.compile(r"[0-9a-f]{20}\.\w+")  # in the folder beside a report
_EXPORT_INDEX = "exported-files.json"
# How the files that we write begin, wherever they were saved and whatever they were called.
_OUR_FILES = re.compile(
    rb"""
      <!doctype\ html>.*<meta\ name="generator"\ content="probe-resume
    | <!doctype\ html>.{,99}Content-Security-Policy[^>]*>\n[^\n]*\n<link\ rel="icon"\ href="data:,">\n<title>
    | \{\s*"format":\ \d+,.*"(?:provenance|overall|scripted)":  # a report, a comparison or tiers
    | "model(?:_a","model_b)?",[^\n]*"scripted",[^\n]*"first_claim
    | \#\#\ .*\n\#\#\#\ (?:Pass\\?@1|Submitted|First\ claim)[^\n]*,\ with\ 95%\ intervals
    | \{"instance_id":\ [^\n]*"statement_source":  # mined tasks
    """,
    re.VERBOSE | re.DOTALL,
)


def is_history_or_bytecode(path: Path) -> bool:
    """A folder's own history may hold the fix, and its bytecode may be compiled from it."""
    return path.name in (".git", "__pycache__")


def left_out_of(source: FolderSource, cache: Path) -> LeftOut:
    """Our outputs hold patches and hidden tests, and must not change the task by appearing."""
    withheld = {source.folder / name for name in source.withheld}
    named = {cache.resolve(), *_exported(source.folder)}

    def is_output(path: Path) -> bool:
        if path in named or path.is_symlink():
            return path in named
        if not path.is_dir():
            return path.is_file() and _is_our_file(path)
        if path.name == "repos_cache" or (path / "CACHEDIR.TAG").is_file() or _is_run(path):
            return True
        if (path / "critic_system.jinja").is_file() and all(x.suffix == ".jinja" for x in path.iterdir()):
            return True  # from `prompts`
        if path.name.endswith("-trials") and all(_PAGE.fullmatch(x.name) for x in path.iterdir()):
            return True
        named.update(_exported(path))
        return any(path.iterdir()) and all(map(is_output, path.iterdir()))  # such as runs/

    return lambda path: is_history_or_bytecode(path) or path in withheld or is_output(path)


def folder_paths(folder: Path, left_out: LeftOut) -> Iterator[Path]:
    for parent, folders, files in os.walk(folder):
        folders[:] = [name for name in folders if not left_out(Path(parent, name))]
        yield from (Path(parent, name) for name in folders)
        yield from (path for name in files if not left_out(path := Path(parent, name)))


def _is_our_file(path: Path) -> bool:
    with path.open("rb") as file:
        return bool(_OUR_FILES.match(file.read(4096)))


def _exported(folder: Path) -> list[Path]:
    """An export lists its files, since it may share its folder with the user's own."""
    with suppress(OSError, ValueError, TypeError):
        names = json.loads((folder / _EXPORT_INDEX).read_bytes())
        return [folder / name for name in (_EXPORT_INDEX, *names)]
    return []


def _is_run(folder: Path) -> bool:
    manifest = folder / "manifest.json"
    return (folder / RUN_LOCK).exists() or (manifest.is_file() and b'"test_timeout"' in manifest.read_bytes())
