"""Where layers live: cached ones from one command to the next, and scratch ones while they are used."""

import itertools
import os
import subprocess
import threading
from collections import Counter
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from filelock import FileLock

from probe_resume.pipeline.core.cache import cached, remove
from probe_resume.pipeline.core.scratch import LockedFolder, abandoned

_MAX_WAITING_DELETIONS = 32
_FILELESS = ".fileless"  # beside a layer that never held a file


def first_file(layer: Path) -> str | None:
    """Any path in it but a folder. If that goes, someone has emptied the layer."""
    folders = [str(layer)]
    while folders:
        with suppress(OSError), os.scandir(folders.pop()) as entries:
            for entry in entries:
                if not entry.is_dir(follow_symlinks=False):
                    return entry.path
                folders.append(entry.path)
    return None


def is_built(layer: Path) -> bool:
    """A cleaner of old files may take a layer's files and leave its folders."""
    return bool(first_file(layer)) or (layer.is_dir() and layer.with_suffix(_FILELESS).exists())


def content_name(layer: Path) -> str:
    """With its date, since a layer that is built anew may hold newer packages."""
    return f"{layer.name} {layer.stat().st_mtime_ns}"


class LayerStore:
    """`owner` is the user whom root gives the files to; None leaves them as they are made."""

    def __init__(self, cache: Path, owner: int | None) -> None:
        self.owner = owner
        self.root = cache.absolute() / f"layers-{os.geteuid() if owner is None else owner}"
        self.root.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.give(self.root)
        self._users: Counter[Path] = Counter()
        self._lock = threading.Lock()
        self._numbers = itertools.count()
        self._remover = ThreadPoolExecutor(1, "remover")
        self._room_in_queue = threading.Semaphore(_MAX_WAITING_DELETIONS)
        self._locked = LockedFolder(self.root, "run-")
        self.scratch = self._locked.path
        self.give(self.scratch)

    def layer(self, key: str, fill: Callable[[Path], object]) -> Path:
        """A cached layer, which `fill` writes into an empty folder the first time."""
        entry = self.root / key

        def build(folder: Path) -> None:
            folder.mkdir()
            fill(folder)
            if not first_file(folder):
                entry.with_suffix(_FILELESS).touch()
            if self.owner is not None:
                subprocess.run(["chown", "-hR", f"{self.owner}:{self.owner}", folder], check=True)

        if entry.exists() and not is_built(entry):
            with FileLock(entry.with_suffix(".lock")):
                if not is_built(entry):
                    remove(entry)
        return cached(entry, build)

    def new_folder(self) -> Path:
        """A scratch folder with one user."""
        folder = self.scratch / str(next(self._numbers))
        self.make_folder(folder)
        with self._lock:
            self._users[folder] = 1
        return folder

    def make_folder(self, folder: Path) -> None:
        folder.mkdir()
        folder.chmod(0o755)  # it may become the sandbox's /, whatever our umask
        self.give(folder)

    def give(self, target: Path | int) -> None:
        if self.owner is not None:
            os.chown(target, self.owner, self.owner)

    def hold(self, folders: Iterable[Path]) -> None:
        with self._lock:
            self._users.update(folders)

    def release(self, folders: Iterable[Path], after: Callable[[], object] = lambda: None) -> None:
        """Once `after` returns, delete those that have no user left. Neither holds up the caller."""

        def work() -> None:
            try:
                after()
                for folder in folders:
                    with self._lock:
                        self._users[folder] -= 1
                        if self._users[folder]:
                            continue
                        del self._users[folder]
                    remove(folder)
            finally:
                self._room_in_queue.release()

        self._room_in_queue.acquire()
        try:
            self._remover.submit(work)
        except RuntimeError:  # the store is closed
            work()

    def sweep(self, before_removing: Callable[[Path], object] = lambda _: None) -> None:
        """Delete the scratch folders of dead processes."""
        for scratch in abandoned(self.root.glob("run-*")):
            before_removing(scratch)
            remove(scratch)

    def close(self) -> None:
        self._remover.shutdown()
        self._locked.close()
