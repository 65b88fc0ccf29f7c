"""What an unfinished trial goes on from. It is deleted when the trial is scored.

steps.jsonl     each reply, command and saved state, in order; it is only ever appended to
DIGEST          the content of a sandbox's file, under its SHA-256
"""

import hashlib
import json
import os
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from probe_resume.pipeline.core.cache import remove
from probe_resume.pipeline.core.files import write_whole

_STEPS = "steps.jsonl"


class Damaged(Exception):
    """A file's content is missing, or is not what was stored."""


class CheckpointUpdate(NamedTuple):
    offset: int
    steps: bytes
    contents: dict[str, bytes]
    gone: list[str]


@dataclass(frozen=True)
class CheckpointFolder:
    path: Path

    def has_replies(self) -> bool:
        return any(any(step["usage"].values()) for step in self.steps())

    def length(self) -> int:
        """Of the steps, in bytes."""
        try:
            return (self.path / _STEPS).stat().st_size
        except FileNotFoundError:
            return 0

    def steps(self) -> Iterator[Any]:
        with suppress(FileNotFoundError), (self.path / _STEPS).open("rb") as lines:
            for line in lines:
                with suppress(ValueError):  # torn by a kill
                    yield from json.loads(line)

    def add_steps(self, steps: Iterable[object]) -> None:
        """All or none of them. The line's end comes first, so that a torn line spoils no other."""
        self._append(b"\n" + json.dumps(list(steps), separators=(",", ":")).encode())

    def store(self, data: bytes) -> str:
        """Returns the name to `load` it by."""
        name = hashlib.sha256(data).hexdigest()
        if not (self.path / name).exists():
            self.path.mkdir(parents=True, exist_ok=True)
            write_whole(self.path / name, data)
        return name

    def load(self, name: str) -> bytes:
        file = self.path / Path(name).name
        if file.is_file() and hashlib.sha256(data := file.read_bytes()).hexdigest() == name:
            return data
        file.unlink(missing_ok=True)
        raise Damaged(name)

    def names(self) -> set[str]:
        """Of the stored contents."""
        return set(os.listdir(self.path)) - {_STEPS} if self.path.is_dir() else set()

    def keep_only(self, names: Collection[str]) -> None:
        for name in self.names().difference(names):
            (self.path / name).unlink()

    def discard(self) -> None:
        (self.path / _STEPS).unlink(missing_ok=True)  # first, since the rest is no use without it
        remove(self.path)

    def update_since(self, length: int = 0, names: Collection[str] = ()) -> CheckpointUpdate:
        """For a copy on another machine, which has that much of the steps and those contents."""
        steps, now = b"", self.names()
        with suppress(FileNotFoundError), (self.path / _STEPS).open("rb") as file:
            file.seek(length)
            steps = file.read()
        new = {name: (self.path / name).read_bytes() for name in now.difference(names)}
        return CheckpointUpdate(length, steps, new, [name for name in names if name not in now])

    def apply(self, update: CheckpointUpdate) -> None:
        """Doing it twice is harmless."""
        for data in update.contents.values():
            self.store(data)
        if 0 <= (known := self.length() - update.offset) < len(update.steps):
            self._append(update.steps[known:])
            for name in self.names().intersection(update.gone):
                (self.path / name).unlink()

    def _append(self, data: bytes) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        with (self.path / _STEPS).open("ab") as file:
            file.write(data)
