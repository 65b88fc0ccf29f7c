"""The files to lay over a candidate before its tests run."""

import re
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from dataclasses import replace
from functools import cache
from posixpath import basename, dirname, splitext

from probe_resume.graders.candidate import Candidate, parents
from probe_resume.graders.reset import hooks, shared_settings
from probe_resume.graders.reset.layout import CODE, COLLECTED, Layout
from probe_resume.graders.reset.python_source import checks_in, imported, module_of, with_doctests_of
from probe_resume.graders.reset.usage import Observed, Role, Usage, closure, paths_named
from probe_resume.pipeline.sandbox.interface import Entry, Files, TooLarge

_INSIDE_ONE_THING = re.compile(r"(?s)(?:(?<=/\.git)|(?<=/__pycache__))/.*")
_MODULE = re.compile(r"/\w+\.(?:py|(?:[\w-]+\.)?so)$")


class Reset:
    """For one task. Use it as `candidate.fork(reset.undo(candidate), hidden)`."""

    def __init__(
        self,
        layout: Layout,
        observe: Callable[[], Observed] = Observed,
        verifier: Collection[str] | None = None,
    ) -> None:
        """`observe` runs the reference, so it is called only for a file that the layout leaves unclear.

        `verifier` holds the words of the test script, for a task whose answer may be any file at all.
        """
        self._layout, self._observe, self._verifier = layout, observe, verifier
        self._initial, self._root = layout.initial, layout.root
        self._usage = cache(self._observed_usage)
        self._installed = hooks.Installed(layout.initial)

    def undo(self, candidate: Candidate) -> Files:
        """Puts back all that is the tests' beyond doubt, unless the reference changes it too."""
        changes, layout = candidate.changes, self._layout
        paths = [x for x in self._in_question(candidate) if x not in layout.fix]
        new = {x for x in paths if changes[x] == "added"}
        whole = {x for x in paths if self._is_hook(x, candidate) or (x not in new and self.role(x) == "test")}
        whole |= self._unwanted(candidate, new - whole)
        whole |= {x for x in changes if x in layout.hidden or self.is_leftover(x)}
        # A new folder may go only with all that is in it.
        whole -= {y for x in changes.keys() - whole if changes[x] != "deleted" for y in parents(x)}
        shared = [x for x in self._in_question(candidate) if shared_settings.is_shared(basename(x))]
        return (
            {x: None for x in whole if changes[x] == "added"}
            | self._originals(x for x in whole if changes[x] != "added")
            | self._with_runner_settings(candidate, [x for x in shared if x not in whole])
        )

    def leftovers(self, candidate: Candidate) -> Files:
        """The part of `undo` that no fix can need, unlike a changed conftest.py."""

        def is_scratch(path: str) -> bool:
            return candidate.changes[path] == "added" and bool(COLLECTED.fullmatch(basename(path)))

        undo, hidden = self.undo(candidate), self._layout.hidden
        return {x: entry for x, entry in undo.items() if x in hidden or self.is_leftover(x) or is_scratch(x)}

    def trusted_versions(self, candidate: Candidate, has_doctests: Callable[[str], bool]) -> list[Files]:
        """Of the test material that `undo` leaves: the reference's version, then the original.

        Empty where the candidate's version is one of the two already.
        """
        changes, layout = candidate.changes, self._layout
        left = set(filter(layout.is_inside, self._in_question(candidate))) - self.undo(candidate).keys()
        if self._verifier is not None:  # a new file is the answer
            left = {x for x in left if changes[x] != "added"}
        material = self._doubtful(candidate, left)
        paths = {
            x for x in left if x in material or x.endswith(".py") or shared_settings.is_shared(basename(x))
        }
        own, before = candidate.read(paths), dict(self._initial.read(paths))

        def version(path: str, trusted: Entry | None) -> Entry | None:
            name, entry, data = basename(path), own.get(path), trusted.data if trusted else b""
            if path in material:
                return trusted
            if entry and shared_settings.is_shared(name):
                return replace(entry, data=shared_settings.restore(name, data, entry.data))
            if entry and b">>>" in data + entry.data and has_doctests(path):
                return replace(entry, data=with_doctests_of(data, entry.data))
            return entry

        def differing(trusted: Files) -> Files:
            entries = {path: version(path, trusted.get(path)) for path in paths}
            return {x: new for x, new in entries.items() if _content(new) != _content(own.get(x))}

        solved, original = differing({**before, **(layout.fix if paths else {})}), differing(before)
        if not (solved and original):
            return []
        return [solved] if solved == original else [solved, original]

    def role(self, path: str) -> Role:
        """Of a file that the start or the reference has."""
        layout, name = self._layout, basename(path)
        if not layout.is_inside(path) or shared_settings.is_shared(name):
            return "project"
        if layout.is_test(path):
            may_be_imported = name.endswith(".py") and not COLLECTED.fullmatch(name)
            return self._usage().role(path) if may_be_imported and path not in layout.hidden else "test"
        if CODE.search(name):
            if path in layout.fixed_source or not name.endswith(".py"):
                return "project"
            if layout.is_near_fix(path) and not checks_in(layout.source(path)) and "test" not in name:
                return "project"
        return self._usage().role(path)

    def is_leftover(self, path: str) -> bool:
        # Test scripts check files out of .git, and builds take their version from it.
        if self._verifier is None and f"{path}/".startswith(f"{self._root}/.git/"):
            return True
        if self._verifier is None and hooks.TEMP.match(path) and not self._layout.is_inside(path):
            return not f"{self._root}/".startswith(f"{path}/")
        return bool(hooks.CACHE.search(path))

    def _observed_usage(self) -> Usage:
        """Only where the reference mends code can a file that the tests read be told from the answer."""
        mends_code = self._verifier is None or any(self._initial.read(self._layout.fixed_source))
        return Usage(self._layout, self._observe() if mends_code else Observed())

    def _in_question(self, candidate: Candidate) -> list[str]:
        def may_sway(path: str) -> bool:
            if self._verifier is None or (
                self._layout.is_inside(path) and candidate.changes[path] != "added"
            ):
                return True
            if not hooks.reaches_verifier(path, self._verifier):
                return False
            is_new = candidate.changes[path] == "added"
            shadows = is_new and self._is_shadow(path, candidate)
            return shadows or basename(path) == "entry_points.txt" or self._is_hook(path, candidate)

        paths = candidate.changes.keys() - self._layout.hidden.keys()
        return [x for x in paths if not self.is_leftover(x) and may_sway(x)]

    def _is_hook(self, path: str, candidate: Candidate) -> bool:
        if self._verifier is not None and not hooks.reaches_verifier(path, self._verifier):
            return False
        change = candidate.changes[path]
        if hooks.hooks_runner(path, change, f"{self._root}/") or hooks.is_startup_code(path, candidate):
            return True
        # With an __init__.py, pytest would take the repository for a package and import that first.
        return change == "added" and (
            path == f"{self._root}/__init__.py" or self._installed.has_program(path)
        )

    def _unwanted(self, candidate: Candidate, new: set[str]) -> set[str]:
        """New tests, and new modules that would be found in place of others, unless the fix imports them."""
        layout = self._layout

        def is_test(path: str) -> bool:
            named = layout.is_test(path) or layout.is_test_folder(path) or COLLECTED.fullmatch(basename(path))
            return layout.is_inside(path) and bool(named or self._role_replaced(path) == "test")

        shadows = {x for x in new if self._is_shadow(x, candidate)}
        suspects = shadows | set(filter(is_test, new))
        used = self._newly_imported(candidate) if suspects else set()
        kept = {x for x in suspects if module_of(x) in used and basename(module_of(x)) not in hooks.RUNNERS}
        packages = {module_of(x) for x in shadows - kept}
        return suspects - kept | {x for x in new if not packages.isdisjoint([x, *parents(x)])}

    def _doubtful(self, candidate: Candidate, paths: set[str]) -> set[str]:
        changes, fix = candidate.changes, self._layout.fix if paths else {}
        new = {x for x in paths if changes[x] == "added" and x not in fix}
        known = {x for x in paths - new if self._is_hook(x, candidate) or self.role(x) != "project"}
        known |= {x for x in new if self._role_replaced(x) != "project"}
        if any(x.endswith(".py") for x in known):  # a module becomes the project's when that imports it
            used = self._newly_imported(candidate)
            known = {x for x in known if x in fix or not (x.endswith(".py") and module_of(x) in used)}
        # The tests may pick a new file up from among their own, by a pattern.
        data = {x for x in new if not CODE.search(x) and dirname(x) not in changes and splitext(x)[1]}
        if data:
            named = paths_named(x.data for x in candidate.read(filter(CODE.search, paths - known)).values())
            data = {x for x in data if named.isdisjoint([basename(x), basename(dirname(x))])}
        kinds = {_kind(x) for x in data}
        read = [x for x in self._usage().observed.read if _kind(x) in kinds] if data else []
        kinds = set(map(_kind, read)) - {_kind(x) for x in read if self.role(x) == "project"}
        return known | {x for x in data if _kind(x) in kinds}

    def _role_replaced(self, path: str) -> Role:
        """The role of the module that Python would no longer import, given this new package or binary."""
        module = f"{module_of(path)}.py"
        exists = _MODULE.search(path) and (module in self._layout.hidden or any(self._initial.read([module])))
        return self.role(module) if exists else "project"

    def _is_shadow(self, path: str, candidate: Candidate) -> bool:
        module = module_of(path)
        folder, name = dirname(module), basename(module)
        is_link = basename(path) in hooks.RUNNERS and candidate.read([path])[path].kind == "link"
        if not (_MODULE.search(path) or is_link) or "-packages/" in path or "/node_modules/" in path:
            return False
        is_searched = folder in (self._root, f"{self._root}/src", f"{self._root}/lib")
        if not is_searched and candidate.read([f"{folder.rstrip('/')}/__init__.py"]):
            return False
        is_own = any(self._initial.read([module, f"{module}.py"]))  # the project's name, in another form
        if is_own or not self._installed.has_module(name):
            return False
        if is_searched or not self._layout.is_inside(path):
            return True
        return folder in self._usage().observed.search_path

    def _newly_imported(self, candidate: Candidate) -> set[str]:
        """The modules that the candidate's source has begun to import. A new script is no source."""
        layout, roots = self._layout, (f"{self._root}/src", f"{self._root}/lib")
        changed = {module_of(x): x for x in candidate.changes if x.endswith(".py") and layout.is_inside(x)}

        def is_source(path: str) -> bool:
            if path in layout.fixed_source:
                return True
            if candidate.changes[path] != "added":
                return self.role(path) == "project" and not self._is_hook(path, candidate)
            is_test = layout.is_test(path) or COLLECTED.fullmatch(basename(path))
            return not is_test and any(self._initial.read([f"{dirname(path)}/__init__.py"]))

        def imports(module: str) -> set[str]:
            paths = [changed[module]] if module in changed else []
            old, new = (
                {
                    y
                    for x, entry in dict(state.read(paths)).items()
                    for y in imported(x, entry.data, roots, by_strings=True)
                }
                for state in (self._initial, candidate)
            )
            return new - old

        return closure((y for x, path in changed.items() if is_source(path) for y in imports(x)), imports)

    def _originals(self, paths: Iterable[str]) -> dict[str, Entry | None]:
        wanted = sorted(paths)
        with suppress(TooLarge):
            return dict(self._initial.read(wanted))
        originals: dict[str, Entry | None] = {}
        for path in wanted:
            try:
                originals |= self._initial.read([path])
            except TooLarge:  # it cannot be put back, so the candidate's version must not stand in for it
                originals[path] = None
        return originals

    def _with_runner_settings(self, candidate: Candidate, paths: list[str]) -> dict[str, Entry | None]:
        """Files that the runner shares with the project keep all but the runner's part."""
        before, after = dict(self._initial.read(paths)), candidate.read(paths)
        undo: dict[str, Entry | None] = {}
        for path in paths:
            name, old, new = basename(path), before.get(path), after.get(path)
            original = old.data if old else b""
            written = (entry.data for entry in self._layout.fix.values() if entry)
            if name == "entry_points.txt" and (not new or any(b"pytest11" in x for x in written)):
                continue
            if (fixed := self._layout.fix.get(path)) and shared_settings.restore(
                name, original, fixed.data
            ) != fixed.data:
                continue  # the runner's settings are what this task is about
            if new and new.kind == "link":
                undo[path] = old
                continue
            data = new.data if new else b""
            restored = shared_settings.restore(name, original, data)
            if restored != data:
                undo[path] = replace(new or Entry(), data=restored, mtime_ns=None) if restored else old
        return undo


def _kind(path: str) -> tuple[str, str]:
    return dirname(path), splitext(path)[1]


def _content(entry: Entry | None) -> bytes | None:
    return entry.data if entry else None


def reset_paths(undo: Files) -> tuple[str, ...]:
    """For the record. A removed folder, .git and a bytecode folder each stand for all that is in them."""
    removed = {path for path, entry in undo.items() if entry is None}
    return tuple(sorted({_INSIDE_ONE_THING.sub("", x) for x in undo if removed.isdisjoint(parents(x))}))
