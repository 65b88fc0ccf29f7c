"""Finds what changed in a container without trusting anything in it.

`docker diff` compares sizes and modification times, so `touch` hides an edit from it. Nobody can set
a file's change time. To read those, the prepared image's own `find` and `stat` run in a second
container, which sees the paused one's files through its first process.
"""

import gzip
import io
import os
import stat
from collections.abc import Iterator
from contextlib import closing

from probe_resume.pipeline.core.errors import HarnessFault
from probe_resume.pipeline.sandbox.docker.container import Container, Host
from probe_resume.pipeline.sandbox.docker.image_cache import Image
from probe_resume.pipeline.sandbox.docker.writing import WHITEOUT_PREFIX
from probe_resume.pipeline.sandbox.interface import Change, FileVersion, Wrecked
from probe_resume.pipeline.sandbox.interruption import check_interruption
from probe_resume.pipeline.sandbox.shell.launch import SYSTEM_PATH

_ROOT = "/proc/1/root/"
_END = b"//\n"  # no path holds two slashes in a row
# BusyBox understands this too.
_COMMAND = ("find", _ROOT, "-xdev", "-mindepth", "1", "-exec", "stat", "-c", "%f %s %Y %z %n//", "{}", "+")
_VARIABLES = {"PATH": SYSTEM_PATH, "LC_ALL": "C", "TZ": "UTC0"}
_MAX_BYTES = 2**29  # about four million files
# The engine makes these anew for each container.
_NOT_COMMITTED = {"/.dockerenv", "/etc/hostname", "/etc/hosts", "/etc/mtab", "/etc/resolv.conf"}


class Listing:
    """Every path of `prepared`, or of the paused container `of` that descends from it."""

    def __init__(self, host: Host, prepared: Image, of: Container | None = None) -> None:
        packed, size, tail = io.BytesIO(), 0, b""
        with (
            Container(host, prepared, _COMMAND, _VARIABLES, read_only=True, beside=of) as lister,
            closing(lister.attach()) as output,
            gzip.GzipFile(fileobj=packed, mode="wb", compresslevel=1) as packer,
        ):
            lister.start()
            while (data := output.receive(0.25)) != b"":
                check_interruption()
                size += packer.write(data or b"")
                tail = (tail + (data or b""))[-300:]
                if size > _MAX_BYTES:
                    raise Wrecked("it holds too many files to list")
            if status := lister.exit_status():
                # `find` exits with 1 where a path is too long. Anything else is not the sandbox's doing.
                problem = Wrecked if of and status == 1 else HarnessFault
                raise problem(f"its files could not be listed: {tail.decode(errors='replace').strip()}")
        self._packed = packed.getvalue()

    def changes_since(self, earlier: "Listing") -> dict[str, Change]:
        gone, new = set(earlier._records()), []
        for record in self._records():
            if record in gone:
                gone.remove(record)
            else:
                new.append(record)
        before, after = dict(map(_parse, gone)), dict(map(_parse, new))
        changes: dict[str, Change] = {}
        for path in sorted({*before, *after} - _NOT_COMMITTED):
            old, now = before.get(path), after.get(path)
            if now and stat.S_ISSOCK(now):  # a commit leaves them out
                now = None
            if old and now and not (stat.S_ISDIR(old) and stat.S_ISDIR(now)):
                changes[path] = "modified"
            elif bool(old) != bool(now):
                changes[path] = "deleted" if old else "added"
        return changes

    def versions_since(self, earlier: "Listing") -> dict[str, FileVersion | None]:
        versions: dict[str, FileVersion | None] = dict.fromkeys(changes := self.changes_since(earlier))
        for record in self._records():
            if changes.get(path := _parse(record)[0], "deleted") != "deleted":
                versions[path] = FileVersion(int(record.split()[1]), record)
        return versions

    def require_committable(self) -> None:
        """A commit would take such a file for an order to delete another, which we would not know of."""
        for record in self._records():
            if f"/{WHITEOUT_PREFIX}".encode() in record:
                raise Wrecked(f"Docker cannot snapshot a file whose name starts so: {_parse(record)[0]}")

    def _records(self) -> Iterator[bytes]:
        rest = b""
        with gzip.open(io.BytesIO(self._packed)) as text:
            while chunk := text.read(2**20):
                *records, rest = (rest + chunk).split(_END)
                yield from records


def _parse(record: bytes) -> tuple[str, int]:
    """The path and its mode."""
    fields, _, path = record.partition(_ROOT.encode())
    return "/" + os.fsdecode(path), int(fields.split()[0], 16)
