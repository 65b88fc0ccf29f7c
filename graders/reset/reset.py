"""The files to lay over a candidate before its tests run."""

import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from posixpath import basename

from probe_resume.graders.candidate import Candidate, parents
from probe_resume.graders.reset import shared_settings
from probe_resume.graders.reset.python_source import with_doctests_of
from probe_resume.graders.reset.roles import Roles
from probe_resume.pipeline.sandbox.interface import Entry, Files, Snapshot, TooLarge

_INSIDE_ONE_THING = re.compile(r"(?s)(?:(?<=/\.git)|(?<=/__pycache__))/.*")
_NEW_FOLDER = Entry(mode=0o755, kind="folder")


class Reset:
    """For one task. Use it as `candidate.fork(reset.undo(candidate), hidden)`."""

    def __init__(self, roles: Roles) -> None:
        self.roles, self._layout, self._initial = roles, roles.layout, roles.layout.initial

    def narrowed(self, candidate: Candidate) -> Candidate:
        """Without the changes that can sway no test. Tests stay in, since nose skips executable ones."""
        harmless = (x for x in candidate.opened_up() if "test" not in basename(x).lower())
        return replace(candidate, harmless=frozenset(harmless))

    def leaves_only(self, files: Files, state: Snapshot) -> bool:
        """Is `state`, but for its leftovers, the start with `files` laid over it?"""
        if not all(map(self.roles.is_leftover, state.special_changes())):
            return False
        folders = {x for path, entry in files.items() if entry for x in parents(path)}
        new_folders = dict.fromkeys(folders - dict(self._initial.read(folders)).keys(), _NEW_FOLDER)
        patched = Candidate(self._initial, files={**new_folders, **files})
        paths = [x for x in state.changes().keys() | files.keys() if not self.roles.is_leftover(x)]
        with suppress(TooLarge):
            return Candidate(self._initial, state).hashed(paths) == patched.hashed(paths)
        return False

    def undo(self, candidate: Candidate) -> Files:
        changes, whole = candidate.changes, self.roles.certain(candidate)
        # A new folder may go only with all that is in it.
        whole -= {y for x in changes.keys() - whole if changes[x] != "deleted" for y in parents(x)}
        shared = [x for x in self.roles.in_question(candidate) if shared_settings.is_shared(basename(x))]
        return (
            {x: None for x in whole if changes[x] == "added"}
            | self._originals(x for x in whole if changes[x] != "added")
            | self._with_runner_settings(candidate, [x for x in shared if x not in whole])
        )

    def leftovers(self, candidate: Candidate) -> Files:
        """The part of `undo` that no fix can need, unlike a changed conftest.py."""
        return {
            path: entry
            for path, entry in self.undo(candidate).items()
            if path in self._layout.hidden
            or self.roles.is_leftover(path)
            or (entry is None and basename(path).startswith("test_") and path.endswith(".py"))
        }

    def trusted_versions(
        self, candidate: Candidate, has_doctests: Callable[[str], bool]
    ) -> list[list[Files]]:
        """Of the test material that `undo` leaves. The tests must pass with one version from each list.

        First comes the original of what the reference leaves alone. Where it changes more, its own version
        or the original will do. That is a run apart, since the reference's version may hold its whole fix.
        """
        layout = self._layout
        left = set(filter(layout.is_inside, self.roles.in_question(candidate))) - self.undo(candidate).keys()
        if self.roles.is_open_ended:  # a new file is the answer
            left = {x for x in left if candidate.changes[x] != "added"}
        if not left:
            return []
        material = self.roles.doubtful(candidate, left)
        paths = material | {x for x in left if x.endswith(".py") or shared_settings.is_shared(basename(x))}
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

        solved, original = differing({**before, **layout.fix}), differing(before)
        apart = {x: entry for x, entry in original.items() if x not in layout.fix}
        is_trusted = apart in (solved, original)  # the candidate's version is one of the two already
        runs: list[list[Files]] = [[apart]] if apart else []
        return runs if is_trusted else [*runs, [solved, original]]

    def lacking(self, candidate: Candidate) -> Files:
        """Test material that the reference brings beside its source, and the candidate does not."""
        layout = self._layout
        if self.roles.is_open_ended or not (candidate.changes and layout.fixed_source):
            return {}
        paths = (x for x in layout.fix.keys() - layout.hidden.keys() if not self.roles.is_leftover(x))
        material = [x for x in paths if self.roles.of(x) == "test"]
        own = candidate.read(material)
        return {x: layout.fix[x] for x in material if _content(layout.fix[x]) != _content(own.get(x))}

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


def _content(entry: Entry | None) -> bytes | None:
    return entry.data if entry else None


def reset_paths(undo: Files) -> tuple[str, ...]:
    """For the record. A removed folder, .git and a bytecode folder each stand for all that is in them."""
    removed = {path for path, entry in undo.items() if entry is None}
    return tuple(sorted({_INSIDE_ONE_THING.sub("", x) for x in undo if removed.isdisjoint(parents(x))}))
