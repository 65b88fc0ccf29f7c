"""The images that a backend pulled or built, kept under a cap."""

import fcntl
import logging
import os
import shutil
import threading
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, Self, TypeVar

from filelock import FileLock

from probe_resume.pipeline.core.files import write_whole
from probe_resume.pipeline.core.plain import Plain, digest
from probe_resume.pipeline.core.text import disk_size
from probe_resume.pipeline.environments.spec import Environment

GB = 2**30
_SHARE_OF_DISK = 2 / 3  # the rest is for sandboxes, downloads, run folders and the user
_CAP_ON_UNSEEN_DISK = 100 * GB
_log = logging.getLogger(__name__)


class Held:
    """Lasts for as long as something needs it. It is made with one holder, and the last calls `drop`."""

    def __init__(self, drop: Callable[[], object], parent: "Held | None" = None) -> None:
        self._drop = drop
        self._parent = parent.hold() if parent else None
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
        if self._parent:
            self._parent.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()


class StoredImage(Plain):
    reference: str
    # Bytes, from the bottom up, under names that are the same in images that share a layer.
    layers: dict[str, int | None] = {}  # None: it is still being made
    download: int | None = None  # the bytes of all its compressed layers, where that is known


@dataclass(frozen=True)
class ImageSizes:
    """What some stored images say about others of their kind, in bytes."""

    measured: int  # how many there were
    shared: int  # all the layers that more than one has
    each: int  # the mean of what one adds to those
    compression: float | None  # bytes to download for a byte on disk

    def fitting_in(self, cap: int) -> int:
        return max(1, (cap - self.shared) // max(1, self.each))


Record = TypeVar("Record", bound=StoredImage)


class ImageStore(ABC, Generic[Record]):
    """A record's date is its last use. Its users, in any process, share a lock on its .use file."""

    def __init__(self, folder: Path, kind: type[Record], max_gb: float | None, disk: Path) -> None:
        self._folder, self._kind, self._max_gb, self._disk = folder, kind, max_gb, disk
        self._shrinks_on_close = self._has_warned = False
        folder.mkdir(exist_ok=True)

    def size(self) -> int:
        return total(self._records())

    def cap(self) -> int:
        return self._cap(self._records())

    def free(self) -> int | None:
        """On its disk. None where that cannot be seen, as with an engine in a virtual machine."""
        with suppress(OSError):
            return shutil.disk_usage(self._disk).free
        return None

    def sizes_of(self, references: Collection[str]) -> ImageSizes | None:
        """From those that are here, with their prepared layers. None where none is."""
        images = [x for x in self.images() if x.reference in references and None not in x.layers.values()]
        if not images:
            return None
        users = Counter(name for image in images for name in image.layers)
        shared = sum(size for name, size in _sizes(images).items() if users[name] > 1)
        pulled = [image for image in images if image.download]
        downloaded, unpacked = sum(x.download or 0 for x in pulled), sum(total([x]) for x in pulled)
        each = (total(images) - shared) // len(images)
        return ImageSizes(len(images), shared, each, downloaded / unpacked if unpacked else None)

    def images(self) -> list[StoredImage]:
        """With the layers that were prepared on each. Those used longest ago come first."""
        return list(self._records())

    def shrink(self, max_bytes: int) -> None:
        """Remove the images that were used longest ago, but none in use. With 0, all the rest."""
        with ExitStack() as afterwards, self._locked():
            records = self._records()
            for record in list(records):
                if max_bytes and total(records) <= max_bytes:
                    break
                if record in records:
                    self._evict(record, records, afterwards)

    def evict(self, reference: str) -> bool:
        """False where it is in use."""
        with ExitStack() as afterwards, self._locked():
            records = self._records()
            return all(self._evict(x, records, afterwards) for x in list(records) if x.reference == reference)

    def close(self) -> None:
        """Images that were in use may have kept the store over its cap."""
        if self._shrinks_on_close:
            self._shrinks_on_close = False
            self.shrink(self.cap())

    @abstractmethod
    def _remove(self, record: Record, records: list[Record], afterwards: ExitStack) -> bool:
        """Remove what no other record lists, or return False. Slow work can wait until `afterwards`."""

    def _use(self, reference: str) -> ExitStack:
        """Until it is closed, nobody removes the image."""
        with ExitStack() as in_use:
            fcntl.flock(self._open_use(reference, in_use), fcntl.LOCK_SH)
            with suppress(FileNotFoundError):
                os.utime(self._path(reference, "json"))
            # The default cap moves with the free disk, and that alone must not cost a prepared image.
            self._shrinks_on_close |= self._max_gb is not None
            return in_use.pop_all()

    def _has_grown(self) -> None:
        self._shrinks_on_close = True
        records = self._records()
        if total(records) > (cap := self._cap(records)):
            self.shrink(cap)
            if not self._has_warned and (size := self.size()) > cap:
                self._has_warned = True
                _log.warning(
                    "The images in use take %s, which is over the cap of %s. They go when their trials end.",
                    disk_size(size),
                    disk_size(cap),
                )

    def _evict(self, record: Record, records: list[Record], afterwards: ExitStack) -> bool:
        with ExitStack() as alone:
            try:
                fcntl.flock(self._open_use(record.reference, alone), fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return False
            if not self._remove(record, records, afterwards):
                return False
            self._path(record.reference, "json").unlink()
        _log.debug("Removed the image %s", record.reference)
        records.remove(record)
        return True

    def _cap(self, records: list[Record]) -> int:
        if self._max_gb is not None:
            return max(1, int(self._max_gb * GB))
        if (free := self.free()) is None:
            return _CAP_ON_UNSEEN_DISK
        return max(1, int(_SHARE_OF_DISK * (free + total(records))))

    def _records(self) -> list[Record]:
        dated = []
        for path in self._folder.glob("*.json"):
            with suppress(FileNotFoundError):
                dated.append((path.stat().st_mtime_ns, path.read_bytes()))
        return [self._kind.model_validate_json(text) for _, text in sorted(dated)]

    def _write(self, record: Record) -> None:
        write_whole(self._path(record.reference, "json"), record.model_dump_json().encode())

    def _locked(self) -> FileLock:
        """While it is held, nothing is removed."""
        return FileLock(self._folder / "shrink.lock")

    def _open_use(self, reference: str, closed_by: ExitStack) -> int:
        descriptor = os.open(self._path(reference, "use"), os.O_RDWR | os.O_CREAT, 0o666)
        closed_by.callback(os.close, descriptor)
        return descriptor

    def _path(self, reference: str, suffix: str) -> Path:
        return self._folder / f"{digest(reference)}.{suffix}"


@dataclass(frozen=True)
class Availability:
    is_cached: bool
    image: str | None = None  # the reference that its image is stored under
    registry: str | None = None  # where that must be pulled from, if it must


class KeepsImages(ABC):
    """A backend that can say what it has, for plans and for the order of trials."""

    images: ImageStore[Any]

    @abstractmethod
    def availability(self, environment: Environment) -> Availability:
        """Builds nothing, and asks no registry."""


def total(images: Iterable[StoredImage]) -> int:
    """A layer that several have counts once."""
    return sum(_sizes(images).values())


def _sizes(images: Iterable[StoredImage]) -> Mapping[str, int]:
    return {name: size for image in images for name, size in image.layers.items() if size}
