"""Task sets of our own writing, in which each row is already split into task and key."""

import json
from collections.abc import Sequence
from pathlib import Path

from pydantic import ValidationError

from probe_resume.graders.answer_key import HarborVerifier
from probe_resume.pipeline.core.errors import InputError
from probe_resume.pipeline.core.files import replacing
from probe_resume.pipeline.environments.spec import BuiltEnvironment, FolderSource
from probe_resume.pipeline.tasks.columns import explain
from probe_resume.pipeline.tasks.files import Row
from probe_resume.pipeline.tasks.loaded import LoadedTask


def write_task_set(tasks: Sequence[LoadedTask], path: Path) -> None:
    """Paths in it are absolute, so the file can be moved. It holds the answers."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as file:
        for loaded in tasks:
            row = loaded.task.model_dump(mode="json") | {"answer_key": loaded.key.model_dump(mode="json")}
            file.write(json.dumps(row).encode() + b"\n")


def written_task(place: str, row: Row, folder: Path) -> LoadedTask:
    """A relative source folder starts at `folder`."""
    task = {name: cell for name, cell in row.items() if name != "answer_key"}
    try:
        loaded = LoadedTask.model_validate_json(json.dumps({"task": task, "key": row["answer_key"]}))
    except ValidationError as error:
        raise InputError(f"{place}: {explain(error)}") from None
    if isinstance(loaded.key, HarborVerifier):
        for name in (*loaded.key.tests, *loaded.key.solution):  # a verifier's build writes them on the host
            if "\0" in name or not {"", ".", ".."}.isdisjoint(name.split("/")):
                raise InputError(f"{place}: {name!r:.200} is no path inside tests/ or solution/")
    environment = loaded.task.environment
    if not (isinstance(environment, BuiltEnvironment) and isinstance(environment.source, FolderSource)):
        return loaded
    source = environment.source.model_copy(update={"folder": (folder / environment.source.folder).resolve()})
    return loaded.in_environment(environment.model_copy(update={"source": source}))
