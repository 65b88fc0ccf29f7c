"""Whether a file is the tests' or the project's, from who used it while the reference ran."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cache, cached_property
from itertools import starmap
from posixpath import basename, dirname
from typing import Literal

from probe_resume.graders.candidate import parents
from probe_resume.graders.reset.layout import CODE, COLLECTED, Layout
from probe_resume.graders.reset.python_source import (
    checks_in,
    imported,
    is_data_module,
    module_of,
    names_in,
    without_prose,
)

# "test" is put back. With "doubtful", the tests must pass both with the candidate's version and without it.
Role = Literal["test", "doubtful", "project"]

_WORD = re.compile(r"""['"/`]?[\w.+@-]+/?""")


@dataclass(frozen=True)
class Observed:
    """One run of the tests."""

    read: set[str] = field(default_factory=set)  # by any process
    # For each file, the Python files whose code opened it, and whether they did so with no library between.
    # The reader "" is no file of the task's: the command line, or a library on its own.
    readers: Mapping[str, Mapping[str, bool]] = field(default_factory=dict)
    start_processes: set[str] = field(default_factory=set)
    hold_tests: set[str] = field(default_factory=set)
    tests: set[str] = field(default_factory=set)  # by their ids
    search_path: set[str] = field(default_factory=set)
    commands: str = ""  # the text of what started the tests


def paths_named(sources: Iterable[bytes]) -> set[str]:
    """The words that may be a file's name or a part of a path."""
    words = {word for source in sources for word in _WORD.findall(source.decode(errors="replace"))}
    return {word.strip("'\"/`") for word in words if not word.replace("_", "").isalnum()}


def closure(start: Iterable[str], step: Callable[[str], Iterable[str]]) -> set[str]:
    found = set(start)
    waiting = list(found)
    while waiting:
        new = set(step(waiting.pop())) - found
        found |= new
        waiting += new
    return found


class Usage:
    def __init__(self, layout: Layout, observed: Observed) -> None:
        self._layout, self.observed = layout, observed
        # A program with no suffix shows that it is Python by opening files, as an import does.
        programs = {x for each in observed.readers.values() for x in each if "." not in basename(x)}
        self._code = {x for x in observed.read if (CODE.search(x) or x in programs) and layout.is_inside(x)}
        self._modules = {x for x in self._code if x.endswith(".py") or x in programs}
        self._sources = layout.sources(self._code | layout.known_tests)

    def role(self, path: str) -> Role:
        if not CODE.search(path) and path not in self._code:
            return self._role_of_data(path)
        if path in self._project:
            return "project"
        if path in self._tests or self._layout.is_test(path):
            return "test"
        return "doubtful" if path in self._code else "project"

    def _role_of_data(self, path: str) -> Role:
        name, layout = basename(path), self._layout
        folder = name if dirname(path) == layout.root else basename(dirname(path))
        readers = self.observed.readers.get(path, {})
        by_tests = {x for x in readers if x and x not in self._project}
        by_project = not self._project.isdisjoint(readers)
        in_tests, in_project = self._named
        tests_start_processes = self.observed.start_processes - self._project - {""}
        # A copy made by the kernel, as cp asks for, leaves no access time on an overlay.
        may_be_copied = {name, folder} <= in_tests and (
            tests_start_processes or name in self.observed.commands
        )
        if path not in self.observed.read and not may_be_copied:
            return "project"
        if name in in_project and (folder in in_project or dirname(path) in map(dirname, self._project)):
            return "project"
        if not by_project and any(readers[x] for x in by_tests):
            return "doubtful" if layout.is_near_fix(path) or by_tests & self._code - self._tests else "test"
        # The project may mean another file of that name.
        if name in in_project and (by_project or not {name, folder} <= in_tests):
            return "project"
        # Whoever opened it, the tests chose it. This is all that we know of runners in other languages.
        if folder in in_tests and (name in in_tests or folder not in in_project):
            return "doubtful"
        by_their_child = not any(readers) and tests_start_processes
        on_their_behalf = (by_tests or by_their_child) and not by_project
        return "doubtful" if on_their_behalf and not layout.is_near_fix(path) else "project"

    @cached_property
    def _tests(self) -> set[str]:
        def is_collected(path: str) -> bool:
            return bool(COLLECTED.fullmatch(basename(path))) and b"def test" in self._sources[path]

        named = {x for x in self._code if self._layout.is_test(x) or basename(x) == "conftest.py"}
        return named | self.observed.hold_tests | set(filter(is_collected, self._modules - named))

    @cached_property
    def _test_text(self) -> list[bytes]:
        tests = {*self._tests, *self._layout.known_tests} & self._sources.keys()
        return [self.observed.commands.encode(errors="replace"), *(self._sources[x] for x in tests)]

    @cached_property
    def _named(self) -> tuple[set[str], set[str]]:
        """What the tests and their helpers name, and what the project does."""
        layout = self._layout
        helpers = (self._sources[x] for x in self._code - self._project - self._tests)
        scripts = (layout.source(x) for x in layout.fix if x.endswith(".sh") and not layout.fixed_source)
        unfixed = ((x, entry.data) for x, entry in layout.initial.read(layout.fixed_source))
        project = starmap(without_prose, [*((x, self._sources[x]) for x in self._project), *unfixed])
        return paths_named([*self._test_text, *helpers]), paths_named([*project, *scripts])

    @cached_property
    def _project(self) -> set[str]:
        """The code that is tied to the fix, and all that this imports. What is left only serves the tests."""
        layout, words, uses = self._layout, names_in(self._test_text), self._uses()
        fixed = (layout.fixed_source or layout.fix.keys() - self._tests) & self.observed.read

        def is_checker(module: str) -> bool:
            checks = checks_in(self._sources[module], methods=not layout.is_near_fix(module))
            is_started = "" in self.observed.readers.get(module, ())
            return bool(checks & words or (is_started and checks & {"__main__", "main"}))

        def may_be_helper(path: str) -> bool:
            readers = self.observed.readers.get(path)
            is_source = layout.is_near_fix(path) and not is_data_module(path, self._sources[path])
            return bool(fixed and readers and all(readers.values()) and not is_source)

        others = self._code - self._tests
        others -= {x for x in (others & self._modules) - layout.fixed_source if is_checker(x)}
        users = defaultdict(list)
        for module in others & self._modules:
            for used in uses(module):
                users[used].append(module)
        tied = closure(fixed, users.__getitem__) | {x for x in others if not may_be_helper(x)}

        def needs(path: str) -> set[str]:
            return {*uses(path), *(f"{x}/__init__.py" for x in parents(path))} & self._code

        return closure(tied & self._code, needs)

    def _uses(self) -> Callable[[str], set[str]]:
        """From a module to what it imports or opens. A runner opens tests, so that ties none to it."""
        by_name = {module_of(x): x for x in self._modules}
        folders = filter(self._layout.is_inside, self.observed.search_path)
        roots = [x for x in folders if not self._layout.is_test(f"{x}/.")]
        opened = defaultdict(set)
        for path, readers in self.observed.readers.items():
            for reader in readers if path not in self._tests else ():
                opened[reader].add(path)

        @cache
        def uses(path: str) -> set[str]:
            names = imported(path, self._sources[path], roots) if path in self._modules else set()
            return {by_name[x] for x in names & by_name.keys()} | opened[path]

        return uses
