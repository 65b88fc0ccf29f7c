"""What is refused before anything is built or spent."""

from collections.abc import Iterable, Mapping
from pathlib import Path

from probe_resume.graders.answer_key import Unsupported
from probe_resume.pipeline.core.errors import InputError
from probe_resume.pipeline.environments.spec import ImageEnvironment, local_folder
from probe_resume.pipeline.sandbox.backends import Backends
from probe_resume.pipeline.tasks.loaded import LoadedTask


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


def require_a_backend(tasks: Iterable[LoadedTask], backends: Backends) -> None:
    """Where no task at all can run, that is one message rather than an error for each."""
    first_problem = None
    for loaded in tasks:
        if not isinstance(loaded.key, Unsupported):
            try:
                backends.choose(loaded.task.environment, loaded.task.may_need_services)
                return
            except InputError as problem:
                first_problem = first_problem or problem
    if first_problem:
        raise first_problem
