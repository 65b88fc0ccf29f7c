"""Builds a task's Dockerfile. Unlike a sandbox, a build has the engine's network."""

import re
from collections import deque
from contextlib import suppress
from pathlib import Path

from docker.errors import APIError

from probe_resume.pipeline.core.errors import HarnessFault
from probe_resume.pipeline.sandbox.docker.engine import Engine, explain
from probe_resume.pipeline.sandbox.docker.image_cache import ImageCache
from probe_resume.pipeline.sandbox.docker.lease import RUN_LABEL
from probe_resume.pipeline.sandbox.interruption import check_interruption

_PULLED = "Status: Downloaded newer image for "
_STEP_DONE = re.compile(r" ---> ([0-9a-f]{12})\n")


def build_dockerfile(engine: Engine, cache: ImageCache, folder: Path, reference: str) -> None:
    earlier = set(engine.api.images(quiet=True, all=True))
    log: deque[str] = deque(maxlen=20)
    steps: list[str] = []
    complaint = ""
    try:
        events = engine.api.build(str(folder), reference, forcerm=True, decode=True, labels={RUN_LABEL: ""})
        for event in events:
            check_interruption()
            complaint = event.get("error", complaint)
            if event.get("status", "").startswith(_PULLED):
                cache.adopt(event["status"].removeprefix(_PULLED), earlier)
            log.append(event.get("stream", ""))
            steps += _STEP_DONE.findall(log[-1])
    except APIError as error:
        complaint = explain(error)
    finally:
        _remove_unused(engine, steps, earlier)
    if complaint:
        why = f"{complaint}\n{''.join(log)[-1500:]}".strip()
        raise HarnessFault(f"{folder / 'Dockerfile'} could not be built: {why}")


def _remove_unused(engine: Engine, steps: list[str], earlier: set[str]) -> None:
    """The steps of a failed build or of an earlier stage. The engine keeps those that an image rests on."""
    for step in reversed(steps):
        found = engine.find_image(step)
        if found and found["Id"] not in earlier and not found["RepoTags"]:
            with suppress(APIError):
                engine.api.remove_image(step, noprune=True)
