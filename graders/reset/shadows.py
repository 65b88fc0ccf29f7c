"""New modules and programs that would be found in place of the real ones."""

import re
import sys
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from posixpath import basename, dirname

from probe_resume.graders.candidate import Candidate, parents
from probe_resume.pipeline.core.errors import HarnessFault
from probe_resume.pipeline.sandbox.interface import Snapshot

_RUNNERS = ("pytest", "_pytest", "pluggy", "iniconfig", "unittest")
_SECONDS_TO_LOOK = 300
_LOOK = """\
echo "$PATH"
python -c 'import os, pkgutil, sys
outside = [p for p in sys.path if p and ("-packages" in p or not (p + "/").startswith(os.getcwd() + "/"))]
print(" ".join(module[1] for module in pkgutil.iter_modules(outside)))' 2>/dev/null"""
_MODULE_FILE = re.compile(r"(\w+)\.(?:py|(?:[\w-]+\.)?so)")
_IMPORT_LINE = re.compile(rb"(?m)^[ \t]*(?:from|import) .*")
_INSTALLED = re.compile(r"/(?:site-packages|dist-packages|node_modules)/")


@dataclass(frozen=True)
class _Installed:
    path: list[str]
    modules: set[str]


class Shadows:
    def __init__(self, initial: Snapshot) -> None:
        self._initial = initial
        self._root = initial.workdir.rstrip("/")

    def among(self, candidate: Candidate, paths: Collection[str]) -> set[str]:
        added = [x for x in paths if candidate.changes[x] == "added" and not _INSTALLED.search(x)]
        shadows = {path for path in added if self._shadows_program(path)}
        modules = self._top_level_modules(candidate, added)
        suspects = {path: name for path, name in modules.items() if self._is_taken(path, name)}
        if suspects:
            # A fix may well bring its own `statistics.py`. Then the rest of the fix imports it.
            users = [x for x in paths if x.endswith(".py") and suspects.keys().isdisjoint([x, *parents(x)])]
            used = self._newly_imported(candidate, users)
            shadows |= {x for x, name in suspects.items() if name not in used or name in _RUNNERS}
        return {path for path in added if not shadows.isdisjoint([path, *parents(path)])}

    def _shadows_program(self, path: str) -> bool:
        if basename(dirname(path)) not in ("bin", "sbin", "condabin", "shims"):
            return False
        folders = self._installed.path
        return dirname(path) in folders and any(self._initial.read(f"{x}/{basename(path)}" for x in folders))

    def _top_level_modules(self, candidate: Candidate, added: list[str]) -> dict[str, str]:
        """The name of each new module or package that lies in no package."""
        modules = {}
        for path in added:
            if module := _MODULE_FILE.fullmatch(basename(path)):
                package = module[1] == "__init__"
                modules[dirname(path) if package else path] = (
                    basename(dirname(path)) if package else module[1]
                )
            elif basename(path) in _RUNNERS and candidate.read([path])[path].kind == "link":
                modules[path] = basename(path)
        roots = {self._root, f"{self._root}/src", f"{self._root}/lib"}
        packages = candidate.read({f"{dirname(path).rstrip('/')}/__init__.py" for path in modules})
        return {
            path: name
            for path, name in modules.items()
            if dirname(path) in roots or f"{dirname(path)}/__init__.py" not in packages
        }

    def _is_taken(self, path: str, name: str) -> bool:
        here = f"{dirname(path).rstrip('/')}/{name}"
        if any(self._initial.read([here, f"{here}.py"])):  # the project's own name, in another form
            return False
        return name in _RUNNERS or name in sys.stdlib_module_names or name in self._installed.modules

    def _newly_imported(self, candidate: Candidate, paths: list[str]) -> set[str]:
        before = dict(self._initial.read(paths))
        lines: set[bytes] = set()
        for path, entry in candidate.read(paths).items():
            old = _IMPORT_LINE.findall(before[path].data) if path in before else []
            lines |= set(_IMPORT_LINE.findall(entry.data)) - set(old)
        return {word.decode() for line in lines for word in re.findall(rb"\w+", line)}

    @cached_property
    def _installed(self) -> _Installed:
        """This costs a fork, so it is asked for only when a candidate adds a module or a program."""
        with self._initial.fork() as sandbox:
            done = sandbox.shell.run(_LOOK, _SECONDS_TO_LOOK, 2**20)
        if done.timed_out:
            raise HarnessFault("Listing the installed modules timed out.")
        path, _, modules = done.output.partition("\n")
        folders = [x.rstrip("/") for x in path.split(":") if x.startswith("/") and ".." not in x]
        return _Installed(folders, set(modules.split()))
