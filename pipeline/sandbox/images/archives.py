"""Images in files, named as skopeo names them: a prefix, a path, and a name if the file holds several."""

import os
import tarfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from pydantic import BaseModel, Field, TypeAdapter, ValidationError

from probe_resume.pipeline.core.errors import HarnessFault
from probe_resume.pipeline.core.plain import digest
from probe_resume.pipeline.sandbox.images import skopeo
from probe_resume.pipeline.sandbox.images.layer_writer import require_room
from probe_resume.pipeline.sandbox.images.source import Delivery, ImageConfig, Source
from probe_resume.pipeline.sandbox.images.unpacking import decompressed
from probe_resume.pipeline.sandbox.interruption import check_interruption


class Archive(Source):
    def __init__(self, image: str) -> None:
        self._image = image
        self._kind, path, *self._name = image.split(":", 2)
        self._path = Path(path).absolute()

    def version(self) -> str | None:
        try:
            status = os.stat(self._path / "index.json" if self._kind == "oci" else self._path)
        except OSError:
            return None
        return digest(status.st_ino, status.st_size, status.st_mtime_ns)

    def obstacle(self) -> str | None:
        if not self.version():
            return f"There is no image archive at {self._path}."
        return None if self._kind == "docker-archive" else skopeo.missing_skopeo()

    @contextmanager
    def deliver(self, scratch: Path, unwanted: Mapping[str, int]) -> Iterator[Delivery]:
        if self._kind == "docker-archive":  # skopeo 1.9 fails on a compressed one
            with read_saved(self._image, self._path, scratch, *self._name) as saved:
                yield saved
            return
        (scratch / "archive").symlink_to(self._path)
        if complaint := skopeo.copy_to_layout(scratch, ":".join([self._kind, "archive", *self._name])):
            raise HarnessFault(f"{self._image} could not be read: {complaint}")
        yield skopeo.read_layout(scratch)


class _Saved(BaseModel, defer_build=True):
    config: str = Field(alias="Config")
    layers: list[str] = Field(alias="Layers")
    tags: list[str] | None = Field(None, alias="RepoTags")


@contextmanager
def read_saved(image: str, path: Path, scratch: Path, tag: str | None = None) -> Iterator[Delivery]:
    """`path` is what `docker save` wrote, compressed or not."""
    try:
        plain = _plain(path, scratch)
        with _member(plain, "manifest.json") as manifest:
            saved = _choose(image, TypeAdapter(list[_Saved]).validate_json(manifest.read()), tag)
        with _member(plain, saved.config) as described:
            config = ImageConfig.model_validate_json(described.read())
        yield Delivery(config, lambda position: _member(plain, saved.layers[position]), {})
    except (tarfile.TarError, zlib.error, EOFError, KeyError, ValidationError) as error:
        raise HarnessFault(f"{image} could not be read as the output of `docker save`: {error}") from error


def _plain(path: Path, scratch: Path) -> Path:
    """A compressed archive is copied, since its members are read out of order."""
    with path.open("rb") as file:
        if (content := decompressed(file)) is file:
            return path
        with (scratch / "plain.tar").open("wb") as copy:
            while chunk := content.read(2**24):
                check_interruption()
                require_room(scratch, len(chunk))
                copy.write(chunk)
    return scratch / "plain.tar"


@contextmanager
def _member(archive: Path, name: str) -> Iterator[IO[bytes]]:
    """Each opens the archive for itself, so that several can be read at once."""
    with tarfile.open(archive, "r:") as tar:
        if not (content := tar.extractfile(name)):
            raise KeyError(name)
        with content:
            yield content


def _choose(image: str, held: list[_Saved], tag: str | None) -> _Saved:
    chosen = [saved for saved in held if not tag or {tag, f"{tag}:latest"} & set(saved.tags or ())]
    if len(chosen) != 1:
        tags = ", ".join(name for saved in held for name in saved.tags or ())
        raise HarnessFault(f"{image} does not name one image. After the path, put a colon and one of: {tags}")
    return chosen[0]
