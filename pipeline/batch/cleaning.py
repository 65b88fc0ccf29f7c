"""Measures and frees the cache. The folder may hold the user's own files too, and those are never touched."""

import re
import subprocess
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from probe_resume.pipeline.core.cache import hold_cache, remove
from probe_resume.pipeline.core.errors import InputError
from probe_resume.pipeline.sandbox.backends import open_backend
from probe_resume.pipeline.sandbox.settings import SandboxSettings

_SHELVES = {
    "mirrors": "git mirrors",
    "histories": "shared git history",
    "sdists": "source archives",
    "packages": "downloaded packages",
    "indexes": "indexes for the search for answers",
    "searches": "results of that search",
    "validations": "validations",
    "records": "records of downloads",
    "downloads": "recorded downloads",
    "agents": "command-line agents",
    "uploads": "sources sent to this worker",
    "served": "notes of this worker",
}
_ENTRY = re.compile(r"[0-9a-f]{20,64}(\.(git|json))?(\.(lock|partial))?")


@dataclass(frozen=True)
class Part:
    name: str
    size: int  # bytes
    free: Callable[[], None]


@contextmanager
def cache_parts(settings: SandboxSettings, *, to_free: bool) -> Iterator[list[Part]]:
    """With `to_free`, no batch can use the cache meanwhile. Raises InputError if one does."""
    cache = settings.cache
    if not cache.is_dir():
        yield []
        return
    with ExitStack() as held:
        held.enter_context(hold_cache(cache, alone=to_free))
        layers = [path for path in cache.iterdir() if re.fullmatch(r"layers-\d+(\.partial)?", path.name)]
        found = {"environments and images": layers} | {
            name: [path for path in (cache / shelf).glob("*") if _ENTRY.fullmatch(path.name)]
            for shelf, name in _SHELVES.items()
        }
        parts = [
            Part(name, _size(paths), partial(_remove_all, paths)) for name, paths in found.items() if paths
        ]
        if (cache / "docker").is_dir():
            from probe_resume.pipeline.sandbox.docker.backend import DockerBackend

            with suppress(InputError):  # no engine runs now
                engine = held.enter_context(open_backend(settings.model_copy(update={"backend": "docker"})))
                assert isinstance(engine, DockerBackend)
                engine.sweep()
                parts.append(Part("images in Docker", engine.cached_bytes(), engine.free_cache))
        yield parts


def _size(paths: list[Path]) -> int:
    names = b"\0".join(map(bytes, paths))
    usage = subprocess.run(["xargs", "-0", "du", "-sk", "--"], input=names, capture_output=True).stdout
    return 1024 * sum(map(int, re.findall(rb"^(\d+)\t", usage, re.MULTILINE)))


def _remove_all(paths: list[Path]) -> None:
    for path in paths:
        # Renamed first, so that an interrupted removal leaves no half of an entry that looks whole.
        doomed = path if path.suffix in (".lock", ".partial") else path.with_name(f"{path.name}.partial")
        if doomed != path:
            remove(doomed)
            path.rename(doomed)
        remove(doomed)
        if doomed.exists():
            raise InputError(f"Cannot remove {doomed}. Was it made by another user?")
        if path.parent.name in _SHELVES:
            with suppress(OSError):  # it holds more
                path.parent.rmdir()
