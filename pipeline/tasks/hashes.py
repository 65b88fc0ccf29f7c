"""What makes a task the same task, when a run is continued, regraded or compared."""

import os
import re
import subprocess
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any

from probe_resume.pipeline.core.plain import digest
from probe_resume.pipeline.environments.sources import folder_contents, source_key
from probe_resume.pipeline.environments.spec import (
    BuiltEnvironment,
    Environment,
    FolderSource,
    GitSource,
    Source,
)
from probe_resume.pipeline.tasks.formats.rows import IMAGE_SHELL
from probe_resume.pipeline.tasks.loaded import LoadedTask


def task_hashes(tasks: Iterable[LoadedTask], cache_folder: Path) -> dict[str, str]:
    """By content: a task set may move, and its tiers and labels may be assigned anew."""
    contents = cache(lambda origin: _content(origin, cache_folder))
    places = {"build_context": True, "source": {"folder", "withheld", "git"}}
    # Format 1 did not read a task's memory, disk and network.
    unplaced: Any = dict.fromkeys(("tier", "repo", "labels", "memory_mb", "disk_mb", "network"), True)
    unplaced["environment"] = places
    return {
        each.task.instance_id: digest(
            _as_stated(each).task.model_dump(mode="json", exclude=unplaced, exclude_defaults=True),
            *map(contents, _origins(each.task.environment)),
            each.key.model_dump(mode="json", exclude_defaults=True),
        )
        for each in tasks
    }


def _as_stated(loaded: LoadedTask) -> LoadedTask:
    """A row does not state the image's own shell, and format 1 hashed such rows without it."""
    environment = loaded.task.environment
    if isinstance(environment, BuiltEnvironment) or environment.shell_setup != IMAGE_SHELL:
        return loaded
    return loaded.in_environment(environment.model_copy(update={"shell_setup": ""}))


def _origins(environment: Environment) -> list[Source | Path | None]:
    if isinstance(environment, BuiltEnvironment):
        return [environment.source]
    return (
        [environment.build_context, environment.source] if environment.source else [environment.build_context]
    )


def _content(origin: Source | Path | None, cache_folder: Path) -> str | None:
    """Of what lies on this machine, where it can change under the same name."""
    match origin:
        case Path() if os.path.isdir(origin):
            return digest(folder_contents(origin))
        case FolderSource() if os.path.isdir(origin.folder):
            return source_key(origin, cache_folder)  # only what enters a sandbox
        case GitSource() if origin.git.startswith("/") and not re.fullmatch("[0-9a-f]{7,}", origin.commit):
            name = ("--verify", "--end-of-options", f"{origin.commit}^{{commit}}")
            found = subprocess.run(["git", "-C", origin.git, "rev-parse", *name], capture_output=True)
            return found.stdout.decode()
    return None
