"""What makes a task the same task, when a run is continued, regraded or compared."""

import os
import re
import subprocess
from collections.abc import Iterable, Mapping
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
from probe_resume.pipeline.runs.migrations.hashes import hash_task
from probe_resume.pipeline.tasks.loaded import LoadedTask

# A task set may move, and its tiers and labels may be assigned anew. What a task declares about the
# network matters only with --network, so the manifest has a hash of that by itself.
_NOT_HASHED: Any = {
    "tier": True,
    "repo": True,
    "labels": True,
    "network": True,
    "environment": {"build_context": True, "source": {"folder", "withheld", "git"}},
}


def task_hashes(
    tasks: Iterable[LoadedTask], cache_folder: Path, like: Mapping[str, str] = {}
) -> dict[str, str]:
    """A hash of each task's content, by id. `like` are the stored hashes that these will be compared with."""
    content_of = cache(lambda origin: _content(origin, cache_folder))
    hashes = {}
    for loaded in tasks:
        name = loaded.task.instance_id
        task = loaded.task.model_dump(mode="json", exclude=_NOT_HASHED, exclude_defaults=True)
        sources = [content_of(origin) for origin in _origins(loaded.task.environment)]
        key = loaded.key.model_dump(mode="json", exclude_defaults=True)
        hashes[name] = hash_task(task, [*sources, key], like.get(name))
    return hashes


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
