"""Turns one layer of an image into an overlay layer. The archive may be hostile."""

import errno
import gzip
import hashlib
import io
import os
import shutil
import stat
import tarfile
import zlib
from pathlib import Path
from typing import IO

from probe_resume.pipeline.core.cache import remove
from probe_resume.pipeline.sandbox.interruption import check_interruption
from probe_resume.pipeline.sandbox.layers.stack import OPAQUE

_HIDES = ".wh."
_HIDES_ALL = ".wh..wh..opq"
_PERMISSIONS = 0o1777  # no set-user-id program lands on the host
_CHUNK = 2**20
_DISK_RESERVE = 2**30

_Names = tuple[str, ...]


class BadLayer(Exception):
    """The archive is damaged, or tries to reach outside itself."""


def unpack_layer(archive: IO[bytes], digest: str, folder: Path) -> None:
    """Fill the empty `folder`. `digest` is that of the plain tar, by which other images will share it."""
    stream, writer = _Hashing(decompressed(archive)), _Writer(folder)
    try:
        with tarfile.open(fileobj=stream, mode="r|") as tar:
            for member in tar:
                check_interruption()
                writer.add(member, tar)
        while stream.read(_CHUNK):
            pass
        writer.finish()
    except (tarfile.TarError, gzip.BadGzipFile, zlib.error, EOFError, ValueError, OverflowError) as error:
        raise BadLayer(f"it is damaged ({error})") from error
    if f"sha256:{stream.hash.hexdigest()}" != digest:
        raise BadLayer("its content does not match its digest")


def require_room(folder: Path | str, size: int) -> None:
    if shutil.disk_usage(folder).free - size < _DISK_RESERVE:
        raise OSError(errno.ENOSPC, "the disk has no room. Free some, or choose another --cache")


def decompressed(archive: IO[bytes]) -> IO[bytes] | gzip.GzipFile:
    magic = archive.read(4)  # the archives of `docker save` have no media types
    archive.seek(0)
    if magic == b"\x28\xb5\x2f\xfd":
        import pyarrow

        return io.BufferedReader(pyarrow.CompressedInputStream(archive, "zstd"))
    return gzip.GzipFile(fileobj=archive) if magic.startswith(b"\x1f\x8b") else archive


class _Hashing(io.RawIOBase):
    def __init__(self, stream: IO[bytes] | gzip.GzipFile) -> None:
        self._stream = stream
        self.hash = hashlib.sha256()

    def read(self, size: int = -1) -> bytes:
        data = self._stream.read(size)
        self.hash.update(data)
        return data


class _Writer:
    """Writes only into folders that it made itself, and so never through a link."""

    def __init__(self, root: Path) -> None:
        self._root = str(root)
        self._folders: dict[_Names, tarfile.TarInfo | None] = {(): None}
        self._hidden: set[_Names] = set()

    def add(self, member: tarfile.TarInfo, tar: tarfile.TarFile) -> None:
        names = _names(member.name)
        if not names or member.ischr() or member.isblk():
            return
        for depth in range(1, len(names)):
            if names[:depth] not in self._folders:
                if os.path.lexists(self._path(names[:depth])):
                    raise BadLayer(f"{member.name!r} lies below a link or a file")
                self._make_folder(names[:depth])
        if names[-1] == _HIDES_ALL:
            os.setxattr(self._path(names[:-1]), OPAQUE, b"y")
        elif names[-1].startswith(_HIDES):
            if (hidden := names[-1].removeprefix(_HIDES)) in ("", ".", ".."):
                raise BadLayer(f"{member.name!r} leads out of its folder")
            self._hidden.add((*names[:-1], hidden))
        elif member.isdir():
            if names not in self._folders:
                self._clear(names)
                self._make_folder(names)
            self._folders[names] = member
        else:
            self._clear(names)
            self._write_leaf(self._path(names), member, tar)

    def finish(self) -> None:
        """Whiteouts hide only what lower layers have, whatever their place in the archive."""
        for names in self._hidden:
            if names in self._folders:
                os.setxattr(self._path(names), OPAQUE, b"y")
            elif names[:-1] in self._folders and not os.path.lexists(self._path(names)):
                os.mknod(self._path(names), stat.S_IFCHR, 0)
        for names, member in self._folders.items():
            # Whoever owns the cache must be able to look into it.
            os.chmod(self._path(names), member.mode & _PERMISSIONS | 0o500 if member else 0o755)
            if member:
                os.utime(self._path(names), (member.mtime, member.mtime))

    def _path(self, names: _Names) -> str:
        return "/".join((self._root, *names))

    def _make_folder(self, names: _Names) -> None:
        os.mkdir(self._path(names))
        self._folders[names] = None

    def _clear(self, names: _Names) -> None:
        if names in self._folders:
            remove(Path(self._path(names)))
            self._folders = {path: own for path, own in self._folders.items() if path[: len(names)] != names}
        elif os.path.lexists(self._path(names)):
            os.unlink(self._path(names))

    def _write_leaf(self, path: str, member: tarfile.TarInfo, tar: tarfile.TarFile) -> None:
        if member.islnk():
            names = _names(member.linkname)
            if (
                names[:-1] not in self._folders
                or names in self._folders
                or not os.path.lexists(self._path(names))
            ):
                raise BadLayer(f"{member.name!r} is a hard link to no file of its layer")
            os.link(self._path(names), path, follow_symlinks=False)
            return
        if member.issym():
            os.symlink(member.linkname, path)
        elif member.isfifo():
            os.mkfifo(path)
        else:
            require_room(self._root, member.size)
            content = tar.extractfile(member)
            assert content
            with content, open(path, "xb") as file:
                shutil.copyfileobj(content, file)
        if not member.issym():
            os.chmod(path, member.mode & _PERMISSIONS)
        os.utime(path, (member.mtime, member.mtime), follow_symlinks=False)


def _names(path: str) -> _Names:
    names = tuple(name for name in path.split("/") if name not in ("", "."))
    if ".." in names:
        raise BadLayer(f"{path!r} leads out of its folder")
    return names
