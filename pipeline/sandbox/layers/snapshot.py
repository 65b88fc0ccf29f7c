"""What snapshots made of layers have in common, whatever runs them."""

import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from probe_resume.pipeline.core.errors import HarnessFault
from probe_resume.pipeline.environments.archives import StoredFile
from probe_resume.pipeline.sandbox.interface import Change, Entry, Snapshot, StoredLayer
from probe_resume.pipeline.sandbox.layers.recipes import Root
from probe_resume.pipeline.sandbox.layers.stack import LayerStack, readable
from probe_resume.pipeline.sandbox.layers.store import LayerStore, content_name, first_file


class LayeredSnapshot(Snapshot):
    """A prepared root and the scratch layers `added` on top, which it holds until it is closed."""

    def __init__(self, store: LayerStore, root: Root, added: tuple[Path, ...] = ()) -> None:
        self.store = store
        self.root = root
        self.added = added
        self.layers = (*root.layers, *added)
        self.workdir = root.launch.workdir
        self.identity = root.identity
        self.stack = LayerStack(self.layers)
        self._changes: dict[str, Change] | None = None
        self._held = added
        self._samples = [first_file(layer) or layer for layer in self.layers]
        store.hold(added)
        self._image = ExitStack()
        self._image.enter_context(root.held())

    def check_layers(self) -> None:
        """A layer that was emptied or deleted is a HarnessFault. Its missing files would fail a fix."""
        for layer, sample in zip(self.layers, self._samples, strict=True):
            try:
                os.lstat(sample)
            except FileNotFoundError:
                raise HarnessFault(f"the cached layer {layer} was emptied or deleted while in use") from None
            except PermissionError:  # a folder that its sandbox closed to us
                continue

    def changes(self) -> dict[str, Change]:
        self.check_layers()
        if self._changes is None:
            self._changes = self.stack.changes_since(LayerStack(self.root.layers))
        return dict(self._changes)

    def read(self, paths: Iterable[str]) -> Iterator[tuple[str, Entry]]:
        self.check_layers()
        yield from self.stack.read(paths)
        self.check_layers()

    def stored_layers(self) -> Iterator[StoredLayer]:
        return ((content_name(layer), partial(_files_in, layer)) for layer in self.root.layers)

    def close(self) -> None:
        held, self._held = self._held, ()
        if held:
            self.store.release(held)
        self._image.close()

    def overlay_options(self, folder: Path) -> str:
        """Mount options for a fork that writes to `folder`/upper, with paths relative to the store.

        Relative paths keep the cache's name out of the sandbox and out of the option syntax.
        """
        skip = len(str(self.store.root)) + 1
        lower = ":".join(str(layer)[skip:] for layer in reversed(self.layers))
        own = str(folder)[skip:]
        # Without `volatile`, every unmount would flush the whole disk.
        return f"lowerdir={lower},upperdir={own}/upper,workdir={own}/work,userxattr,volatile"


def _files_in(layer: Path) -> Iterator[StoredFile]:
    linked: dict[int, str] = {}
    for folder, _, names in os.walk(layer):
        for source in (f"{folder}/{name}" for name in names):
            path, status = source.removeprefix(str(layer)), os.lstat(source)
            if not stat.S_ISREG(status.st_mode):
                continue
            if status.st_nlink > 1 and linked.setdefault(status.st_ino, path) != path:
                yield path, linked[status.st_ino]
                continue
            with readable(source, status), open(source, "rb") as file:
                yield path, file
