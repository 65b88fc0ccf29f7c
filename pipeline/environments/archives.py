"""The text in a file, through any archives that it is packed in. Content tells the format, never a name."""

import bz2
import errno
import gzip
import io
import logging
import lzma
import shutil
import struct
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from typing import IO, Any

StoredFile = tuple[str, IO[bytes] | str]  # a path, with its content or the path that it is a hard link to

_PIECE_BYTES = 8 * 2**20
_MAX_UNPACKED_BYTES = 16 * 2**30  # for each file, over all its levels; test data includes archive bombs
_MAX_DEPTH = 8  # a .conda file is three deep: zip, zstd, tar
_DAMAGE = (
    *(OSError, EOFError, ValueError, RuntimeError, struct.error),
    *(zlib.error, lzma.LZMAError, tarfile.TarError, zipfile.BadZipFile),
)

log = logging.getLogger(__name__)


def texts_in(path: str, content: IO[bytes]) -> Iterator[tuple[str, bytes]]:
    """Pieces of text that end at line ends, each with its name in the archive, which is empty for none."""
    unpacker = _Unpacker(path)
    yield from unpacker.texts(content, "", 0)
    if unpacker.room <= 0:
        log.warning("%s is too large to be searched to its end", path)


def tar_files(stream: IO[bytes], top: str = "") -> Iterator[StoredFile]:
    with tarfile.open(fileobj=stream, mode="r|*") as tar:
        for member in tar:
            path, target = (
                f"{top}/{x.removeprefix('./').lstrip('/')}" for x in (member.name, member.linkname)
            )
            if member.islnk():
                yield path, target
            elif member.isfile() and (content := tar.extractfile(member)):
                yield path, content


class _Unpacker:
    def __init__(self, path: str) -> None:
        self._path = path
        self.room = _MAX_UNPACKED_BYTES

    def texts(self, content: IO[bytes], name: str, depth: int) -> Iterator[tuple[str, bytes]]:
        try:
            head = content.read(8192)
            if unpack := _format_of(head):
                if depth < _MAX_DEPTH:
                    for member, inner in unpack(io.BufferedReader(_Rejoined(head, content, self))):
                        yield from self.texts(inner, member or name, depth + 1)
            elif b"\0" not in head:
                while self.room > 0 and (piece := head + content.read(_PIECE_BYTES)):
                    self.room -= len(piece)
                    yield name, piece + content.readline(_PIECE_BYTES)
                    head = b""
        except _DAMAGE as error:
            if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
                raise  # the disk's fault, not the archive's
            log.debug("%s %s is damaged, and was read only so far: %s", self._path, name, error)


class _Rejoined(io.RawIOBase):
    """A stream with its first bytes put back. It ends early when the unpacker has no room left."""

    def __init__(self, head: bytes, rest: IO[bytes], unpacker: _Unpacker) -> None:
        self._head, self._rest, self._unpacker = io.BytesIO(head), rest, unpacker

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._head.read(len(buffer)) or self._rest.read(max(0, min(len(buffer), self._unpacker.room)))
        self._unpacker.room -= len(data)
        buffer[: len(data)] = data
        return len(data)


_Members = Iterator[tuple[str, Any]]


def _format_of(head: bytes) -> Callable[[IO[bytes]], _Members] | None:
    if head[257:262] == b"ustar":
        return _tar_members
    return next((unpack for magic, unpack in _FORMATS.items() if head.startswith(magic)), None)


def _tar_members(stream: IO[bytes]) -> _Members:
    return ((path[1:], content) for path, content in tar_files(stream) if not isinstance(content, str))


def _zip_members(stream: IO[bytes]) -> _Members:
    with tempfile.SpooledTemporaryFile(8 * _PIECE_BYTES) as seekable:
        shutil.copyfileobj(stream, seekable)
        with zipfile.ZipFile(seekable) as archive:
            for member in archive.infolist():
                try:
                    content = archive.open(member)
                except (RuntimeError, zipfile.BadZipFile) as error:  # encrypted, or packed in an unknown way
                    log.debug("%s cannot be opened: %s", member.filename, error)
                    continue
                with content:
                    yield member.filename, content


def _deb_members(stream: IO[bytes]) -> _Members:
    """An `ar` archive. Its last member holds the files."""
    stream.read(8)
    while (header := stream.read(60)) and not header.startswith(b"data.tar"):
        size = int(header[48:58])
        stream.read(size + size % 2)
    yield "", stream


def _unzstd(stream: IO[bytes]) -> IO[bytes]:
    import pyarrow  # a slow import

    return io.BufferedReader(pyarrow.CompressedInputStream(stream, "zstd"))


def _compressed(opener: Callable[[IO[bytes]], Any]) -> Callable[[IO[bytes]], _Members]:
    def members(stream: IO[bytes]) -> _Members:
        with opener(stream) as content:
            yield "", content

    return members


_FORMATS = {
    b"PK\3\4": _zip_members,
    b"!<arch>\ndebian-binary": _deb_members,
    b"\x1f\x8b": _compressed(gzip.open),
    b"BZh": _compressed(bz2.open),
    b"\xfd7zXZ\0": _compressed(lzma.open),
    b"\x28\xb5\x2f\xfd": _compressed(_unzstd),
}
