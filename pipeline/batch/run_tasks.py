"""The tasks of a run that exists already, loaded again."""

from collections.abc import Collection, Iterable
from pathlib import Path

from probe_resume.pipeline.core.errors import InputError
from probe_resume.pipeline.runs.manifest import RunManifest
from probe_resume.pipeline.tasks.hashes import task_hashes
from probe_resume.pipeline.tasks.load import tasks_of_run
from probe_resume.pipeline.tasks.loaded import LoadedTask


def find_tasks(
    manifest: RunManifest, ids: Collection[str], source: str | None, *, need_all: bool
) -> dict[str, LoadedTask]:
    """By id, for a command whose --tasks gives `source`."""
    try:
        tasks = {each.task.instance_id: each for each in tasks_of_run(manifest, ids, source)}
        if need_all and (lacking := set(ids) - tasks.keys()):
            raise InputError(f"Task {min(lacking)!r} is not in {source or manifest.source}.")
    except InputError as problem:
        raise InputError(f"{problem} If the run's tasks have moved, name them with --tasks.") from None
    return tasks


def changed_since(manifest: RunManifest, tasks: Iterable[LoadedTask], cache: Path) -> list[str]:
    """The ids of those whose content is not the run's."""
    return [name for name, now in task_hashes(tasks, cache).items() if now != manifest.tasks.get(name)]
