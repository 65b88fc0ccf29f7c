"""--image-template: other names for a task set's images, for mirrors and smaller rebuilds."""

import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from probe_resume.graders.answer_key import HarborVerifier
from probe_resume.pipeline.core.errors import InputError
from probe_resume.pipeline.environments.spec import ARCHIVE_PREFIXES, ImageEnvironment, image_from
from probe_resume.pipeline.tasks.formats.harbor_verifier import with_images_renamed
from probe_resume.pipeline.tasks.loaded import LoadedTask

# Docker's rule: a first part with a dot or a port, or `localhost`, is a registry.
_REFERENCE = re.compile(r"(?:(?:[^/]*[.:][^/]*|localhost)/)?([^:@]*)(?::([^@]*))?(?:@.*)?", re.S)


def with_template(tasks: Sequence[LoadedTask], template: str) -> list[LoadedTask]:
    """Tasks that are built here, or that come as an archive, stay as they are."""
    origins = dict[str, str]()

    def name_for(instance_id: str, old: str) -> str:
        if old.startswith(ARCHIVE_PREFIXES):
            return old
        new = _filled(template, old, instance_id)
        if origins.setdefault(new, old) != old:
            raise InputError(f"--image-template gives {new} for both {origins[new]} and {old}.")
        return new

    def renamed(loaded: LoadedTask) -> LoadedTask:
        environment, rename = loaded.task.environment, partial(name_for, loaded.task.instance_id)
        if isinstance(environment, ImageEnvironment) and environment.image:
            loaded = loaded.in_environment(
                environment.model_copy(update={"image": rename(environment.image)})
            )
        if isinstance(loaded.key, HarborVerifier):
            loaded = loaded.model_copy(update={"key": with_images_renamed(loaded.key, rename)})
        return loaded

    return list(map(renamed, tasks))


def _filled(template: str, image: str, instance_id: str) -> str:
    parts = _REFERENCE.fullmatch(image)
    assert parts  # every group may be empty
    if "{instance_id}" in template and not re.fullmatch(r"\w[\w.-]*", instance_id):
        raise InputError(f"--image-template: the id {instance_id!r} cannot be part of an image's name.")
    filled = template.format(
        image=image,
        path=parts[1],
        name=parts[1].rpartition("/")[2],
        tag=parts[2] or "latest",
        instance_id=instance_id.lower(),
    )
    return image_from(Path(), filled)
