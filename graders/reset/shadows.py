"""New Python modules and programs that would be found in place of others, and what a fix imports."""

import sys
from posixpath import basename, dirname

from probe_resume.graders.candidate import Candidate
from probe_resume.graders.lazy import lazy
from probe_resume.graders.reset.decision import Decision
from probe_resume.graders.reset.languages.python import MODULE, RUNNERS
from probe_resume.graders.reset.python_source import imported, module_of
from probe_resume.graders.reset.roles import Roles
from probe_resume.pipeline.core.errors import HarnessFault

_SOURCE_FOLDERS = ("src", "lib")
_PROGRAM_FOLDERS = ("bin", "sbin", "condabin", "shims")
_SECONDS_TO_LOOK = 300
_LOOK = """\
echo "$PATH"
python -c 'import os, pkgutil, sys
outside = [p for p in sys.path if p and ("-packages" in p or not (p + "/").startswith(os.getcwd() + "/"))]
print(" ".join(module[1] for module in pkgutil.iter_modules(outside)))' 2>/dev/null"""


class Shadows:
    """What a new file could stand in for, in one task. Looking costs a fork, so it is put off."""

    def __init__(self, roles: Roles) -> None:
        self._roles = roles
        self._layout = roles.layout
        self._initial = roles.layout.initial
        self._source_folders = [f"{self._layout.root}/{name}" for name in _SOURCE_FOLDERS]

    def hides_program(self, path: str) -> bool:
        """Is this new file on the PATH, which holds another program of its name?"""
        if basename(dirname(path)) not in _PROGRAM_FOLDERS:
            return False
        folders, _ = self._installed
        namesakes = [f"{folder}/{basename(path)}" for folder in folders]
        return dirname(path) in folders and any(self._initial.read(namesakes))

    def hides_module(self, path: str, candidate: Candidate) -> bool:
        """Would Python import this new file in place of an installed or standard module?"""
        is_link = basename(path) in RUNNERS and candidate.read([path])[path].kind == "link"
        if not (MODULE.search(path) or is_link) or "-packages/" in path or "/node_modules/" in path:
            return False
        module = module_of(path)
        if not self._is_installed(basename(module)):
            return False
        if any(self._initial.read([module, f"{module}.py"])):  # the project had the name, in another form
            return False
        folder = dirname(module)
        if folder == self._layout.root or folder in self._source_folders:
            return True
        if candidate.read([f"{folder.rstrip('/')}/__init__.py"]):
            return False
        return not self._layout.is_inside(path) or folder in self._roles.usage().observed.search_path

    def replaced_by(self, path: str) -> Decision:
        """The role of the module that Python would no longer import, given this new package or binary."""
        module = f"{module_of(path)}.py"
        if path != module and MODULE.search(path) and self._layout.source(module):
            return Decision(self._roles.of(module), "it would be imported in place of the tests' code")
        return Decision("project", "it replaces no module")

    def new_imports(self, path: str, candidate: Candidate) -> set[str]:
        """The modules that the candidate's version of a file imports, and the start's does not."""
        now = self._imports(path, candidate)
        return now - self._imports(path, Candidate(self._initial))

    def _imports(self, path: str, state: Candidate) -> set[str]:
        entry = state.read([path]).get(path)
        return imported(path, entry.data, self._source_folders, strings=True) if entry else set()

    def _is_installed(self, module: str) -> bool:
        if module in RUNNERS or module in sys.stdlib_module_names:
            return True
        _, modules = self._installed
        return module in modules

    @lazy
    def _installed(self) -> tuple[list[str], set[str]]:
        """The folders on the PATH, and the names of the installed modules."""
        with self._initial.fork() as sandbox:
            done = sandbox.shell.run(_LOOK, _SECONDS_TO_LOOK, 2**20)
        if done.timed_out:
            raise HarnessFault("Listing the installed modules timed out.")
        search_path, _, modules = done.output.partition("\n")
        folders = [each for each in search_path.split(":") if each.startswith("/") and ".." not in each]
        return [folder.rstrip("/") for folder in folders], set(modules.split())
