"""A claimed state as a file, so that it can be graded after a crash, graded again, studied and entered."""

import io
import logging
import tarfile
import zlib
from collections.abc import Collection
from pathlib import Path
from typing import Literal

from probe_resume.pipeline.core.files import replacing
from probe_resume.pipeline.core.records import LoopRecord
from probe_resume.pipeline.runs.trial_folder import TrialFolder, is_stored
from probe_resume.pipeline.sandbox.interface import Entry, Snapshot, TooLarge, is_within
from probe_resume.pipeline.sandbox.layers.stack import parts

_log = logging.getLogger(__name__)
MAX_STATE_BYTES = 256 * 2**20
_TYPES = {"file": tarfile.REGTYPE, "link": tarfile.SYMTYPE, "folder": tarfile.DIRTYPE}
_DELETED = tarfile.CHRTYPE  # as in an overlay


def save_state(state: Snapshot, folder: TrialFolder, number: int, left_out: Collection[str] = ()) -> None:
    """Raises TooLarge past MAX_STATE_BYTES of changes."""
    path = folder.claim(number).state
    changes = {name: change for name, change in state.changes().items() if not is_within(name, left_out)}
    with replacing(path) as file, tarfile.open(fileobj=file, mode="w:gz", compresslevel=3) as archive:
        for name in (name for name, change in changes.items() if change == "deleted"):
            member = tarfile.TarInfo(name[1:])
            member.type = _DELETED
            archive.addfile(member)
        for name, entry in state.read(name for name, change in changes.items() if change != "deleted"):
            if archive.offset + len(entry.data) > MAX_STATE_BYTES:
                raise TooLarge(f"the changes are over {MAX_STATE_BYTES >> 20} MB")
            member = tarfile.TarInfo(name[1:])
            member.type, member.mode = _TYPES[entry.kind], entry.mode
            member.pax_headers = {"PROBE.mtime_ns": str(entry.mtime_ns or 0)}
            if entry.kind == "link":
                member.linkname = entry.data.decode(errors="surrogateescape")
            member.size = len(entry.data) if entry.kind == "file" else 0
            archive.addfile(member, io.BytesIO(entry.data))


def has_state(folder: TrialFolder, number: int) -> bool:
    """Whether the claim's exact state is kept."""
    return is_stored(folder.claim(number).state)


def restore_files(initial: Snapshot, folder: TrialFolder, number: int) -> Snapshot | None:
    """What is kept of a claim, even if that is not its exact state. Never grade this."""
    return restore_state(initial, folder, number)


def restore_state(initial: Snapshot, folder: TrialFolder, number: int) -> Snapshot | None:
    """The claim's exact state. None where that is not kept, or is damaged."""
    path = folder.claim(number).state
    if not is_stored(path):
        return None
    try:
        files = _files_in(path)
    except (tarfile.TarError, OSError, EOFError, zlib.error, KeyError, ValueError) as problem:
        _log.warning("%s is damaged, and is not used: %s", path, problem)
        return None
    with initial.fork(files) as sandbox:
        return sandbox.snapshot()


def trim_states(folder: TrialFolder, loop: LoopRecord, megabytes: float) -> None:
    """Keep those that fit: the submitted claim's first, and then the others in order."""
    room = megabytes * 2**20
    for number in loop.state_numbers:
        if is_stored(file := folder.claim(number).state):
            if (size := file.stat().st_size) <= room:
                room -= size
            else:
                file.unlink()


def _files_in(path: Path) -> dict[str, Entry | None]:
    files = {}
    with path.open("rb") as file, tarfile.open(fileobj=file) as archive:
        for member in archive:
            if member.offset_data + member.size > 2 * MAX_STATE_BYTES or member.issparse():
                raise ValueError("it is larger than any that we write")
            files["/" + "/".join(parts(f"/{member.name}"))] = _entry(archive, member)
        assert archive.fileobj
        archive.fileobj.read(2**20)  # to its end, where gzip checks its sum
    return files


def _entry(archive: tarfile.TarFile, member: tarfile.TarInfo) -> Entry | None:
    if member.type == _DELETED:
        return None
    kind: Literal["file", "link", "folder"] = "link" if member.issym() else "folder"
    data = member.linkname.encode(errors="surrogateescape")
    if member.isfile() and (content := archive.extractfile(member)):
        kind, data = "file", content.read()
    return Entry(data, member.mode, kind, int(member.pax_headers["PROBE.mtime_ns"]) or None)
