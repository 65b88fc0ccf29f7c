"""How commands get their tasks: one by its id, or those of a run again, and with no answer in reach."""

from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

from probe_resume.pipeline.core.errors import InputError
from probe_resume.pipeline.environments.spec import ImageEnvironment, local_folder
from probe_resume.pipeline.runs.manifest import RunManifest
from probe_resume.pipeline.tasks.hashes import task_hashes
from probe_resume.pipeline.tasks.load import load_tasks, tasks_of_run
from probe_resume.pipeline.tasks.loaded import LoadedTask
from probe_resume.pipeline.tasks.selection import LoadOptions, TaskOptions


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
    hashes = task_hashes(tasks, cache, like=manifest.tasks)
    return [name for name, now in hashes.items() if now != manifest.tasks.get(name)]


def load_one(source: str, instance_id: str, options: LoadOptions) -> LoadedTask:
    loaded, *others = load_tasks(source, options.part(TaskOptions, only=[instance_id]))
    if others:
        raise InputError(f"{instance_id!r} matches {len(others) + 1} tasks. Give one id.")
    return loaded


def keep_out_of_sandboxes(tasks: Iterable[LoadedTask], places: Mapping[str, Path]) -> None:
    """A `folder` source leaves runs and caches out by itself. A Dockerfile can copy anything."""
    images = (each.task.environment for each in tasks if isinstance(each.task.environment, ImageEnvironment))
    for folder in filter(None, map(local_folder, images)):
        for name, place in places.items():
            if place.resolve().is_relative_to(folder.resolve()):
                raise InputError(
                    f"{name} ({place}) is inside {folder}, which is copied into sandboxes, so agents would "
                    "see answers. Choose a place outside it."
                )
