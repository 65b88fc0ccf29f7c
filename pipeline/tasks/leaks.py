"""Searches a prepared state for its task's answer, by content, and removes what holds it."""

import json
import logging
import posixpath
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from functools import cached_property
from os import fsdecode
from pathlib import Path, PurePosixPath
from shlex import quote
from typing import NamedTuple

from probe_resume.graders.answer_key import AnswerKey, HarborVerifier
from probe_resume.graders.judge import some
from probe_resume.pipeline.core.cache import cached
from probe_resume.pipeline.core.errors import HarnessFault, Ungradable
from probe_resume.pipeline.core.plain import digest
from probe_resume.pipeline.environments.line_index import Contents, LineIndex, Place, squeezed
from probe_resume.pipeline.environments.spec import ImageEnvironment
from probe_resume.pipeline.sandbox.interface import Backend, Snapshot, TooLarge
from probe_resume.pipeline.tasks.answer_lines import Addition, Holder, additions, holders, is_test_code
from probe_resume.pipeline.tasks.loaded import LoadedTask

# Another project may share a small part of a large change, such as a file from the same template.
_MATERIAL_SHARE = 0.1
_VERSION = 3  # of the rules, since results are cached
_SHORTEST_COPY = 40  # characters, without spaces
_SECONDS = 600

log = logging.getLogger(__name__)


class Leak(NamedTuple):
    where: str  # the file, and its name in an archive
    remove: str  # the file, its archive, or the whole package that it is part of
    original: str = ""  # the repository's own version of that package
    is_committed: bool = False  # so git would still have it


def without_leaks(
    loaded: LoadedTask,
    initial: Snapshot,
    backend: Backend,
    validate: Callable[[Snapshot], object],
    cache: Path,
) -> tuple[Snapshot, tuple[str, ...]]:
    """The state for agents to start in, which the caller closes, and the paths that were removed from it.

    Raises Ungradable where the answer is there and the task does not `validate` without what holds it.
    """
    leaks = find_leaks(loaded, initial, cache)
    if not leaks:
        return initial, ()
    found = f"The prepared state holds the answer, in {some(sorted({leak.where for leak in leaks}))}"
    if any(leak.is_committed for leak in leaks):
        raise Ungradable("invalid_task", f"{found} It is in the repository's history too.")
    removed, failures = tuple(sorted({leak.remove for leak in leaks})), []
    # Tools need some of those packages: pip vendors Requests, and conda imports it.
    scripts = (_removal_script(leaks, stand_in) for stand_in in (r"/_vendor/[^/]+$", ""))
    for script in dict.fromkeys(scripts):
        with ExitStack() as on_failure:
            try:
                validate(cleaned := on_failure.enter_context(backend.derive(initial, script, _SECONDS)))
            except Ungradable as problem:
                failures.append(problem)
                continue
            on_failure.pop_all()
        log.info("%s: removed, for holding the answer: %s", loaded.task.instance_id, some(removed, 3))
        return cleaned, removed
    try:
        validate(initial)
    except Ungradable as anyway:
        raise Ungradable(anyway.reason, f"{anyway.detail} {found}", anyway.log) from None
    detail = f"{found} Without that, the task does not validate. {failures[0].detail}"
    raise Ungradable("invalid_task", detail, failures[0].log)


def find_leaks(loaded: LoadedTask, state: Snapshot, cache: Path) -> list[Leak]:
    key, statement, environment = loaded.key, loaded.task.statement, loaded.task.environment

    def search(entry: Path) -> None:
        entry.write_text(json.dumps(sorted(set(_Search(key, statement, state, cache).leaks()))))

    # What we build keeps its identity when it is built anew, and may then hold later releases.
    is_pulled = isinstance(environment, ImageEnvironment) and environment.image
    builds = [] if is_pulled else [name for name, _ in state.stored_layers()]
    name = digest(state.identity, key, statement, _VERSION, *builds)
    entry = cached(cache / "searches" / f"{name}.json", search)
    return [Leak(*leak) for leak in json.loads(entry.read_bytes())]


def _removal_script(leaks: list[Leak], stand_in: str) -> str:
    """A package whose path matches `stand_in` is replaced by the repository's own, as it is at the start."""
    lines = ["set -e"]
    for path in sorted({PurePosixPath(leak.remove) for leak in leaks}):
        bytecode = f"{quote(f'{path.parent}/__pycache__/{path.stem}')}.*.pyc {quote(f'{path}c')}"
        lines.append(f"rm -rf -- {quote(str(path))} {bytecode if path.suffix == '.py' else ''}")
    replaced = {
        leak.remove: leak.original for leak in leaks if leak.original and re.search(stand_in, leak.remove)
    }
    lines += [f"cp -R -- {quote(original)} {quote(path)} || :" for path, original in sorted(replaced.items())]
    return "\n".join(lines)


class _Search:
    def __init__(self, key: AnswerKey, statement: str, state: Snapshot, cache: Path) -> None:
        self._key, self._statement, self._state = key, statement, state
        self._contents = Contents(
            [LineIndex.cached(name, files, cache) for name, files in state.stored_layers()]
        )
        self._additions = additions(key)
        self._changed = {self._in_repository(each.path) for each in self._additions if each.path}
        solution = key.solution.values() if isinstance(key, HarborVerifier) else ()
        self._told = statement + "\n" + b"\n".join(solution).decode(errors="replace")

    def leaks(self) -> Iterator[Leak]:
        for is_test in (False, True):
            found = {each: self._holders(each) for each in self._additions if each.is_test == is_test}
            held = sum(max((x.lines for x in holding), default=0) for holding in found.values())
            is_material = held >= _MATERIAL_SHARE * sum(len(each.added) for each in found if each.path)
            for addition, holding in found.items():
                same_file = "/" + re.sub("^(?:src|lib)/", "", addition.path)
                for place in (holder.place for holder in holding):
                    if is_material or f"/{place.member or place.path}".endswith(same_file):
                        yield Leak(str(place), *self._copy_around(place, addition))
        for text, even_if_given in self._key_files():
            if len(whole := squeezed(text)) < _SHORTEST_COPY:
                continue
            for place in self._contents.holding([whole]):
                is_meant = place.path in self._statement or (
                    not even_if_given and self._is_to_be_worked_on(place)
                )
                if not is_meant and self._read(place.path) is not None:
                    yield Leak(str(place), place.path, is_committed=place.path in self._committed)

    def _holders(self, addition: Addition) -> list[Holder]:
        is_given = self._is_in_repository if addition.path else self._is_to_be_worked_on
        start = self._read(self._in_repository(addition.path)) if addition.path else b""
        found = holders(addition, start or b"", self._statement, self._contents, is_given)
        return [holder for holder in found if self._read(holder.place.path) is not None]

    def _key_files(self) -> Iterator[tuple[bytes, bool]]:
        """Those whose copies count, and whether they do even among the files to be worked on."""
        key = self._key
        if isinstance(key, HarborVerifier):
            scripts = (
                text for name, text in key.solution.items() if name.endswith(("solve.sh", ".patch", ".diff"))
            )
            yield from ((text, True) for text in scripts)
            hides_tests = not re.search(r"test", self._statement, re.I)
            yield from ((text, hides_tests) for name, text in key.tests.items() if is_test_code(name))
        else:
            yield from ((getattr(key, name, b""), True) for name in ("reference_patch", "test_patch"))

    def _is_in_repository(self, place: Place) -> bool:
        """What the task's own repository holds at its start is the agent's to read."""
        if place.path in self._changed:
            return True
        if not place.path.startswith(f"{self._state.workdir.rstrip('/')}/"):
            return False
        return place.path in self._committed if self._committed else self._is_to_be_worked_on(place)

    def _is_to_be_worked_on(self, place: Place) -> bool:
        """Where the answer is a script: the working folder, and files that it or the statement names."""
        folder, name = posixpath.split(place.path)
        is_named = name in self._told and re.search(
            rf"{re.escape(folder)}/?(?:{re.escape(name)}|[\s'\"`;]|$)", self._told
        )
        is_at_hand = is_named or place.path.startswith(f"{self._state.workdir}/")
        return bool(is_at_hand) and self._read(place.path) is not None

    @cached_property
    def _committed(self) -> set[str]:
        listing = "/tmp/committed-files"
        # Naming the repository passes git's check of who owns the folder.
        command = f"git --git-dir=.git --work-tree=. ls-files -z --recurse-submodules >{listing}"
        with self._state.fork() as sandbox:
            if sandbox.shell.run(f"mkdir -p /tmp; {command}", _SECONDS).timed_out:
                raise HarnessFault("listing the repository's files timed out")
            names = dict(sandbox.read([listing]))[listing].data.split(b"\0")[:-1]
        return {self._in_repository(fsdecode(name)) for name in names}

    def _copy_around(self, place: Place, addition: Addition) -> tuple[str, str]:
        """What to remove, and its original. The rest of a later release tells of the fix in other words."""
        top, changed = PurePosixPath(place.path), PurePosixPath(self._in_repository(addition.path))
        while addition.path and not place.member and top.parts[-2:] == changed.parts[-2:]:
            is_package = self._read(f"{top.parent}/__init__.py") is not None
            if not is_package or top.parent == changed.parent or str(changed.parent) == self._state.workdir:
                break
            top, changed = top.parent, changed.parent
        return str(top), "" if str(top) == place.path else str(changed)

    def _in_repository(self, name: str) -> str:
        return posixpath.normpath(posixpath.join(self._state.workdir, name))

    def _read(self, path: str) -> bytes | None:
        """None where it is no file. An index does not know that a later layer deleted it."""
        with suppress(TooLarge):
            return next((entry.data for _, entry in self._state.read([path]) if entry.kind == "file"), None)
        return b""
