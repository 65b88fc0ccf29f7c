"""The images that are unpacked in a layer store. Layers are stored once, however many images have them."""

import platform
from contextlib import suppress
from functools import partial
from pathlib import Path

from filelock import FileLock
from pydantic import ValidationError

from probe_resume.pipeline.core.errors import HarnessFault, InputError, Ungradable
from probe_resume.pipeline.core.files import write_whole
from probe_resume.pipeline.core.phases import phase
from probe_resume.pipeline.core.plain import Plain, digest
from probe_resume.pipeline.sandbox.images.source import Delivery, ImageConfig, Source
from probe_resume.pipeline.sandbox.images.unpacking import BadLayer, unpack_layer
from probe_resume.pipeline.sandbox.layers.store import LayerStore, is_built

_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}


class _Record(Plain):
    version: str | None
    config: ImageConfig
    blobs: dict[str, int]


class Catalogue:
    def __init__(self, store: LayerStore) -> None:
        self._store = store
        self._folder = store.root / "images"

    def find(self, name: str, source: Source) -> ImageConfig | None:
        """The image, if all of it is here and its source has no other version."""
        record = self._complete(self._folder / f"{digest(name)}.json")
        return record.config if record and source.version() in (None, record.version) else None

    def get(self, name: str, source: Source) -> ImageConfig:
        if config := self.find(name, source):
            return config
        self._folder.mkdir(exist_ok=True)
        path = self._folder / f"{digest(name)}.json"
        with phase("pulling"), FileLock(path.with_suffix(".lock")):
            if config := self.find(name, source):
                return config
            if obstacle := source.obstacle():
                raise InputError(obstacle)
            record = self._unpack(name, source)
            write_whole(path, record.model_dump_json().encode())
            return record.config

    def layers(self, config: ImageConfig) -> tuple[Path, ...]:
        """From the bottom up. An overlay takes no folder twice, and only a layer's last use shows."""
        topmost_first = dict.fromkeys(reversed(config.layers))
        return tuple(self._store.root / digest(layer) for layer in reversed(topmost_first))

    def _complete(self, path: Path) -> _Record | None:
        with suppress(FileNotFoundError):
            record = _Record.model_validate_json(path.read_bytes())
            if all(map(is_built, self.layers(record.config))):
                return record
        return None

    def _unpack(self, name: str, source: Source) -> _Record:
        records = filter(None, map(self._complete, self._folder.glob("*.json")))
        unwanted = {blob: size for record in records for blob, size in record.blobs.items()}
        version, scratch = source.version(), self._store.new_folder()
        try:
            with source.deliver(scratch, unwanted) as delivery:
                _require_our_architecture(name, delivery.config)
                for position, layer in enumerate(delivery.config.layers):
                    self._store.layer(digest(layer), partial(_fill, delivery, position))
                return _Record(version=version, config=delivery.config, blobs=dict(delivery.blobs))
        except BadLayer as problem:
            raise Ungradable("invalid_task", f"a layer of {name} was refused: {problem}") from problem
        except (ValidationError, IndexError) as error:
            raise Ungradable("invalid_task", f"{name} has a broken configuration: {error}") from error
        except OSError as error:
            raise HarnessFault(f"{name} could not be unpacked into {self._store.root}: {error}") from error
        finally:
            self._store.release([scratch])


def _fill(delivery: Delivery, position: int, folder: Path) -> None:
    with delivery.open_layer(position) as archive:
        unpack_layer(archive, delivery.config.layers[position], folder)


def _require_our_architecture(name: str, config: ImageConfig) -> None:
    ours = _ARCHITECTURES.get(platform.machine(), platform.machine())
    if config.architecture not in (ours, platform.machine()):
        raise InputError(
            f"{name} is built for {config.architecture}, and this machine is {ours}. "
            "Use --backend docker, with an engine that emulates it."
        )
