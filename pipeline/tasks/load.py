"""From what the user typed to tasks and their keys."""

import difflib
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from probe_resume.graders.answer_key import ProTests
from probe_resume.pipeline.core.errors import InputError
from probe_resume.pipeline.tasks.loaded import UNTIERED, LoadedTask
from probe_resume.pipeline.tasks.manifest import read_manifest
from probe_resume.pipeline.tasks.pro import GET_CHECKOUT
from probe_resume.pipeline.tasks.sources import Entry, entries

__all__ = [
    "LoadedTask",
    "list_tasks",
    "load_entries",
    "load_tasks",
    "missing_scripts",
    "select",
    "suggestion",
]


def load_tasks(source: str, only: Sequence[str] = (), tiers: Path | None = None) -> list[LoadedTask]:
    """The tasks of a file, a folder, a Hub data set or `starter`, in their order, ready to be graded."""
    tasks = list_tasks(source, only, tiers)
    if problem := missing_scripts(tasks):
        raise InputError(f"{source}: {problem}")
    return tasks


def list_tasks(source: str, only: Sequence[str] = (), tiers: Path | None = None) -> list[LoadedTask]:
    """As `load_tasks`, for callers that grade nothing and so need no SWE-bench Pro checkout."""
    found = _by_id(source)
    tasks = load_entries(_kept(source, found, only))
    if tiers is None:
        return tasks
    named = read_manifest(tiers).tiers
    if not named.keys() & found.keys():
        raise InputError(f"{tiers}: none of its ids is in {source}. Was it made for another task set?")
    return [loaded.in_tier(named.get(loaded.task.instance_id, UNTIERED)) for loaded in tasks]


def select(source: str, only: Sequence[str] = ()) -> list[Entry]:
    return _kept(source, _by_id(source), only)


def load_entries(chosen: Sequence[Entry]) -> list[LoadedTask]:
    with _file_faults_as_input_errors():
        return [entry.load() for entry in chosen]


def missing_scripts(tasks: Sequence[LoadedTask]) -> str | None:
    names = [
        each.task.instance_id for each in tasks if isinstance(each.key, ProTests) and not each.key.parser
    ]
    if not names:
        return None
    return (
        f"grading SWE-bench Pro needs each task's scripts, and those of {len(names)} were not found, "
        f"such as run_scripts/{names[0]}. {GET_CHECKOUT}"
    )


def suggestion(typed: str, known: Collection[str]) -> str:
    close = difflib.get_close_matches(typed[:200], [name for name in known if len(name) <= 200], 1)
    return f" Did you mean {close[0]!r}?" if close else ""


def _by_id(source: str) -> dict[str, Entry]:
    found: dict[str, Entry] = {}
    with _file_faults_as_input_errors():
        for entry in entries(source):
            if (first := found.setdefault(entry.instance_id, entry)) is not entry:
                raise InputError(f"{entry.place}: duplicate id {entry.instance_id!r}, also at {first.place}")
    if not found:
        raise InputError(f"{source}: holds no tasks")
    return found


@contextmanager
def _file_faults_as_input_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"{error.filename}: {error.strerror}") from None


def _kept(source: str, found: dict[str, Entry], only: Sequence[str]) -> list[Entry]:
    for name in only:
        if name not in found:
            raise InputError(
                f"{source}: no task has the id {name!r} given to --only.{suggestion(name, found)}"
            )
    wanted = set(only) or found
    return [entry for name, entry in found.items() if name in wanted]
