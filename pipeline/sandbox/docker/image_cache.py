"""The images that we pulled or built, kept under a cap. An image that has no record here is the user's."""

import fcntl
import os
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Self

from docker.errors import APIError
from filelock import FileLock

from probe_resume.pipeline.core.errors import HarnessFault
from probe_resume.pipeline.core.files import write_whole
from probe_resume.pipeline.core.plain import Plain, digest
from probe_resume.pipeline.sandbox.docker.engine import Engine, engine_faults, pull

_REPOSITORY = "probe-resume-cache"


class Image:
    """An image that lasts for as long as something needs it.

    It is made with one holder. When the last lets go, `drop` is called, and then the parent is let go.
    """

    def __init__(self, image_id: str, key: str, parent: "Image | None", drop: Callable[[], object]) -> None:
        self.id = image_id
        self.key = key  # names its content; unlike the id, it is the same after a rebuild
        self.parent = parent.hold() if parent else None
        self._drop = drop
        self._holders = 1
        self._lock = threading.Lock()

    def hold(self) -> Self:
        with self._lock:
            self._holders += 1
        return self

    def release(self) -> None:
        with self._lock:
            self._holders -= 1
            if self._holders:
                return
        self._drop()
        if self.parent:
            self.parent.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()


class _Record(Plain):
    reference: str
    id: str | None = None  # None while it is being built
    parent: str | None = None  # the id of the image that we built it on
    layers: dict[str, int] = {}  # sizes, under names that are the same in images that share the layer
    has_steps: bool = False  # built from a Dockerfile, which leaves an unnamed image for each step


class ImageCache:
    """A record's date is its last use. Whoever uses an image holds a shared lock on its .use file."""

    def __init__(self, engine: Engine, home: Path, max_bytes: int) -> None:
        self._engine = engine
        self._max_bytes = max_bytes
        self._tag_prefix = f"{_REPOSITORY}:{home.name}"
        self._folder = home / "images"
        self._folder.mkdir(exist_ok=True)

    def pulled(self, reference: str) -> Image:
        """The engine's image of that name, pulled if it has none."""

        def fetch() -> None:
            earlier = set(self._engine.api.images(quiet=True))
            pull(self._engine, reference)
            self.adopt(reference, earlier)

        return self._get(reference, None, None, fetch)

    def built(self, key: str, parent: Image | None, build: Callable[[str], object]) -> Image:
        """The image that `build` makes under the name it is given, the first time."""
        reference = f"{self._tag_prefix}-{key}"

        def make() -> None:
            record = _Record(reference=reference, parent=parent.id if parent else None, has_steps=not parent)
            self._write(record)  # first, so that it can be freed even if we are killed now
            build(reference)
            self._write(self._measured(record))

        return self._get(reference, key, parent, make)

    def adopt(self, reference: str, earlier: set[str]) -> None:
        """Note an image as pulled by us, unless it is one of the `earlier` ids under a new name."""
        if (record := self._measured(_Record(reference=reference))).id not in earlier:
            self._write(record)

    def size(self) -> int:
        return _total([record for record in self._records() if self._is_there(record)])

    def shrink(self, max_bytes: int) -> None:
        """Remove what was used longest ago, but nothing that is in use. With 0, that is all the rest."""
        with engine_faults("remove cached images"), FileLock(self._folder / "shrink.lock"):
            records = self._records()
            for record in list(records):
                if max_bytes and _total(records) <= max_bytes:
                    break
                if record in records:
                    self._evict(record, records)

    def _get(self, reference: str, key: str | None, parent: Image | None, make: Callable[[], None]) -> Image:
        with ExitStack() as in_use:
            fcntl.flock(in_use.enter_context(self._path(reference, "use").open("a")), fcntl.LOCK_SH)
            if not (found := self._engine.find_image(reference)):
                with FileLock(self._path(reference, "lock")), engine_faults(f"make {reference}"):
                    if not self._engine.find_image(reference):
                        make()
                    found = self._engine.api.inspect_image(reference)
                self.shrink(self._max_bytes)
            with suppress(FileNotFoundError):
                os.utime(self._path(reference, "json"))
            return Image(found["Id"], key or found["Id"], parent, in_use.pop_all().close)

    def _evict(self, record: _Record, records: list[_Record]) -> bool:
        with self._path(record.reference, "use").open("a") as use:
            try:
                fcntl.flock(use, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return False
            children = [child for child in records if record.id and child.parent == record.id]
            if not all(self._evict(child, records) for child in children):
                return False
            if self._is_there(record):
                try:
                    self._engine.api.remove_image(record.reference, noprune=not record.has_steps)
                except APIError:  # a container of the user's needs it
                    return False
            self._path(record.reference, "json").unlink()
        records.remove(record)
        return True

    def _is_there(self, record: _Record) -> bool:
        """False, too, where the user has since given the name to another image."""
        found = self._engine.find_image(record.reference)
        return found is not None and record.id in (None, found["Id"])

    def _measured(self, record: _Record) -> _Record:
        if not (found := self._engine.find_image(record.reference)):
            raise HarnessFault(f"{record.reference} vanished from the engine")
        inherited = self._layers(record.parent) if record.parent else {}
        layers = {name: size for name, size in self._layers(found["Id"]).items() if name not in inherited}
        return record.model_copy(update={"id": found["Id"], "layers": layers})

    def _layers(self, image_id: str) -> dict[str, int]:
        layers, name = {}, ""
        for step in reversed(self._engine.api.history(image_id)):
            name = digest(name, step["Created"], step["CreatedBy"], step["Size"])
            layers[name] = step["Size"]
        return layers

    def _records(self) -> list[_Record]:
        """Those used longest ago come first."""
        dated = []
        for path in self._folder.glob("*.json"):
            with suppress(FileNotFoundError):
                dated.append((path.stat().st_mtime_ns, path.read_bytes()))
        return [_Record.model_validate_json(text) for _, text in sorted(dated)]

    def _write(self, record: _Record) -> None:
        write_whole(self._path(record.reference, "json"), record.model_dump_json().encode())

    def _path(self, reference: str, suffix: str) -> Path:
        return self._folder / f"{digest(reference)}.{suffix}"


def _total(records: list[_Record]) -> int:
    return sum({name: size for record in records for name, size in record.layers.items()}.values())
