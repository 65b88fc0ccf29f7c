"""A claimed state as a file, so that it can still be graded after a crash or a fault."""

import io
import tarfile
from pathlib import Path
from typing import Literal

from probe_resume.pipeline.core.files import replacing
from probe_resume.pipeline.sandbox.interface import Entry, Snapshot, TooLarge

MAX_STATE_BYTES = 256 * 2**20
_TYPES = {"file": tarfile.REGTYPE, "link": tarfile.SYMTYPE, "folder": tarfile.DIRTYPE}
_DELETED = tarfile.CHRTYPE  # as in an overlay


def save_state(state: Snapshot, path: Path) -> None:
    """Raises TooLarge past MAX_STATE_BYTES of changes."""
    changes = state.changes()
    with replacing(path) as file, tarfile.open(fileobj=file, mode="w") as archive:
        for name in (name for name, change in changes.items() if change == "deleted"):
            member = tarfile.TarInfo(name[1:])
            member.type = _DELETED
            archive.addfile(member)
        for name, entry in state.read(name for name, change in changes.items() if change != "deleted"):
            if file.tell() + len(entry.data) > MAX_STATE_BYTES:
                raise TooLarge(f"the changes are over {MAX_STATE_BYTES >> 20} MB")
            member = tarfile.TarInfo(name[1:])
            member.type, member.mode = _TYPES[entry.kind], entry.mode
            member.pax_headers = {"PROBE.mtime_ns": str(entry.mtime_ns or 0)}
            if entry.kind == "link":
                member.linkname = entry.data.decode(errors="surrogateescape")
            member.size = len(entry.data) if entry.kind == "file" else 0
            archive.addfile(member, io.BytesIO(entry.data))


def load_state(path: Path) -> dict[str, Entry | None]:
    """The files that turn the initial state into the saved one."""
    with tarfile.open(path) as archive:
        return {f"/{member.name}": _entry(archive, member) for member in archive}


def _entry(archive: tarfile.TarFile, member: tarfile.TarInfo) -> Entry | None:
    if member.type == _DELETED:
        return None
    kind: Literal["file", "link", "folder"] = "link" if member.issym() else "folder"
    data = member.linkname.encode(errors="surrogateescape")
    if member.isfile() and (content := archive.extractfile(member)):
        kind, data = "file", content.read()
    return Entry(data, member.mode, kind, int(member.pax_headers["PROBE.mtime_ns"]) or None)
