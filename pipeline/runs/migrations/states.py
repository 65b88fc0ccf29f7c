"""The states of format 2: a tar.gz of each claim's changed files, and a checkpoint's loose contents.

Neither has owners, hard links, pipes, ACLs or the modes of old folders. So a claim's state is converted as
inexact, and a checkpoint's is dropped. Its steps are no checkpoints, so that trial goes back to its start.
"""

import logging
import posixpath
import tarfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from probe_resume.pipeline.core.files import write_whole
from probe_resume.pipeline.core.scratch import scratch_folder
from probe_resume.pipeline.runs.checkpoint_folder import STEPS
from probe_resume.pipeline.runs.state_layers import Member
from probe_resume.pipeline.runs.state_store import CHUNK_BYTES, CannotSave, StateStore
from probe_resume.pipeline.runs.trial_folder import StoredState, TrialFolder, is_stored

_log = logging.getLogger(__name__)
_MAX_BYTES = 512 * 2**20  # twice the most that was ever written
_DAMAGE = (tarfile.TarError, OSError, EOFError, zlib.error, KeyError, ValueError)


def upgrade_states(trial: TrialFolder) -> None:
    for tarball in sorted(trial.path.glob("claim-*.state")):
        if is_stored(tarball) and (stored := _converted(tarball, trial.states)):
            write_whole(tarball.with_suffix(".state.json"), stored.model_dump_json().encode())
            tarball.unlink()
    if not trial.checkpoint.path.is_symlink():
        for content in trial.checkpoint.path.glob("*"):
            if content.name != STEPS:
                content.unlink()


@contextmanager
def earlier_state(trial: TrialFolder, number: int) -> Iterator[tuple[StoredState, StateStore] | None]:
    """A claim's state in a folder that has not been upgraded, which stays as it is. None if it has none."""
    tarball = trial.path / f"claim-{number}.state"
    if not is_stored(tarball):
        yield None
        return
    with scratch_folder() as scratch:
        store = StateStore(Path(scratch))
        stored = _converted(tarball, store)
        yield (stored, store) if stored else None


def _converted(tarball: Path, store: StateStore) -> StoredState | None:
    try:
        return StoredState(layers=(store.add_layer(_members(tarball, store)),), is_exact=False)
    except (*_DAMAGE, CannotSave) as problem:
        _log.warning("%s cannot be converted, and is not used: %s", tarball, problem)
        return None


def _members(tarball: Path, store: StateStore) -> list[Member]:
    members = []
    with tarfile.open(tarball) as archive:
        for header in archive:
            if header.offset_data + header.size > _MAX_BYTES or header.issparse():
                raise ValueError("it is larger than any that was written")
            members.append(_member(header, archive, store))
        assert archive.fileobj
        archive.fileobj.read(2**20)  # to its end, where gzip checks its sum
    # All that lay in a deleted folder was listed too.
    ends = {member.path for member in members if member.kind != "folder"}
    return [member for member in members if posixpath.dirname(member.path) not in ends]


def _member(header: tarfile.TarInfo, archive: tarfile.TarFile, store: StateStore) -> Member:
    path = f"/{header.name}"
    if header.ischr():
        return Member(path, "deleted")
    when = int(header.pax_headers["PROBE.mtime_ns"])
    member = Member(path, "folder", header.mode, mtime_ns=when, atime_ns=when)
    if header.issym():
        return member._replace(kind="link", target=header.linkname)
    if header.isfile() and (content := archive.extractfile(header)):
        pieces = ((offset, content.read(CHUNK_BYTES)) for offset in range(0, header.size, CHUNK_BYTES))
        return store.with_content(member._replace(kind="file", size=header.size), pieces)
    return member
