"""Images that a running Docker engine has, or can build."""

import secrets
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from probe_resume.pipeline.core.errors import HarnessFault, InputError
from probe_resume.pipeline.sandbox.docker.building import build_dockerfile
from probe_resume.pipeline.sandbox.docker.engine import Engine, engine_faults
from probe_resume.pipeline.sandbox.images.archives import read_saved
from probe_resume.pipeline.sandbox.images.backoff import BUILDS
from probe_resume.pipeline.sandbox.images.source import Delivery, Source
from probe_resume.pipeline.sandbox.interruption import check_interruption


class EngineImages:
    """Looks images up over one connection, since a plan asks about hundreds."""

    def __init__(self) -> None:
        self._engine: Engine | None = None
        with suppress(InputError):  # none runs
            self._engine = Engine()

    def find(self, image: str) -> "EngineImage | None":
        with suppress(HarnessFault):
            if self._engine and (found := self._engine.find_image(image)):
                return EngineImage(found["Id"])
        return None

    def close(self) -> None:
        if self._engine:
            self._engine.close()


class EngineImage(Source):
    def __init__(self, image_id: str) -> None:
        self._id = image_id

    def version(self) -> str:
        return self._id

    @contextmanager
    def deliver(self, scratch: Path, unwanted: Mapping[str, int]) -> Iterator[Delivery]:
        saved = scratch / "saved.tar"
        with saved.open("wb") as file, closing(Engine()) as engine, engine_faults(f"save {self._id}"):
            for chunk in engine.api.get_image(self._id):
                check_interruption()
                file.write(chunk)
        with read_saved(self._id, saved, scratch) as delivery:
            yield delivery


class Dockerfile(Source):
    registry = BUILDS

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def obstacle(self) -> str | None:
        try:
            Engine().close()
        except InputError:
            return (
                f"Building {self._folder / 'Dockerfile'} needs a Docker engine. Start one, or build it "
                "elsewhere and name the image as `docker_image` in task.toml."
            )
        return None

    @contextmanager
    def deliver(self, scratch: Path, unwanted: Mapping[str, int]) -> Iterator[Delivery]:
        tag = f"probe-resume-unpacking:{secrets.token_hex(8)}"
        with closing(Engine()) as engine:
            with engine_faults(f"build {self._folder / 'Dockerfile'}"):
                # Without the cache, no step belongs to another build as well, so all can be removed.
                build_dockerfile(engine, self._folder, tag, nocache=True)
            try:
                with EngineImage(tag).deliver(scratch, unwanted) as delivery:
                    yield delivery
            finally:
                with engine_faults(f"remove {tag}"):
                    engine.api.remove_image(tag)
