"""The form in which a state is stored: layers, each of which is a pax tar of the paths that changed.

Owners, modes, times, links and pipes are tar's own fields. Extended attributes, which include ACLs, are
`SCHILY.xattr.*` records as GNU tar writes them. Deletions are marked as overlayfs marks them: a deleted
path is a character device, and a folder that hides the one below it has the attribute `user.overlay.opaque`.

A file of more than INLINE_BYTES has no data in the tar. Its record `PROBE.chunks` names the pieces that the
StateStore holds, each with its offset, so that equal content is stored once and holes are not stored at all.
"""

import io
import json
import os
import tarfile
from collections.abc import Iterable, Iterator
from decimal import Decimal
from typing import Literal, NamedTuple
from urllib.parse import quote, unquote_to_bytes

INLINE_BYTES = 1024
OPAQUE = "user.overlay.opaque"

Kind = Literal["file", "folder", "link", "hard link", "pipe", "socket", "deleted"]
_TAR_TYPES: dict[Kind, bytes] = {
    "file": tarfile.REGTYPE,
    "folder": tarfile.DIRTYPE,
    "link": tarfile.SYMTYPE,
    "hard link": tarfile.LNKTYPE,
    "pipe": tarfile.FIFOTYPE,
    "deleted": tarfile.CHRTYPE,
}
_KINDS = {tar_type: kind for kind, tar_type in _TAR_TYPES.items()}
_ATTRIBUTE = "SCHILY.xattr."
_FILE_TYPE = "SCHILY.filetype"  # tar has no type for a socket, so it is a pipe with this record
_SIZE, _CHUNKS, _SPARSE = "PROBE.size", "PROBE.chunks", "PROBE.sparse"


class Chunk(NamedTuple):
    offset: int
    name: str  # in the StateStore


class Member(NamedTuple):
    """One path of a layer, with all that a file system holds about it."""

    path: str  # absolute
    kind: Kind
    mode: int = 0o644
    uid: int = 0
    gid: int = 0
    mtime_ns: int = 0
    atime_ns: int = 0
    attributes: tuple[tuple[str, bytes], ...] = ()
    is_opaque: bool = False  # a folder that shows nothing of the layers below
    target: str = ""  # of a link. That of a hard link is another member of the same layer.
    size: int = 0
    data: bytes = b""  # a file's content, unless it has chunks
    chunks: tuple[Chunk, ...] = ()
    is_sparse: bool = False  # or else the disk has room reserved even where there is no data


def pack_layer(members: Iterable[Member]) -> bytes:
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w", format=tarfile.PAX_FORMAT, encoding="utf-8") as tar:
        for member in members:
            tar.addfile(_header_of(member), io.BytesIO(member.data))
    return packed.getvalue()


def unpack_layer(packed: bytes) -> list[Member]:
    """Raises ValueError for anything that `pack_layer` would not have written."""
    try:
        with tarfile.open(fileobj=io.BytesIO(packed), mode="r:", encoding="utf-8") as tar:
            return [_member_of(header, packed) for header in tar]
    except (tarfile.TarError, KeyError, TypeError, ArithmeticError) as error:
        raise ValueError(f"it is not a layer: {error!r}") from error


def flatten(layers: Iterable[Iterable[Member]]) -> list[Member]:
    """One layer with the effect of all these, which are given from the bottom up. Parents come first."""
    root = _Place()
    for layer in layers:
        for member in layer:
            root.below(member.path).put(member)
    return list(root.members())


class _Place:
    """A path in a tree of members. It has no member where only paths below it changed."""

    def __init__(self) -> None:
        self._member: Member | None = None
        self._children: dict[str, _Place] = {}

    def below(self, path: str) -> "_Place":
        place = self
        for name in filter(None, path.split("/")):
            if name not in place._children:
                place._children[name] = _Place()
            place = place._children[name]
        return place

    def put(self, new: Member) -> None:
        old = self._member
        if new.kind != "folder" or new.is_opaque:
            self._children = {}
        elif old and (old.kind != "folder" or old.is_opaque):  # what that hid stays hidden
            new = new._replace(is_opaque=True)
        self._member = new

    def members(self) -> Iterator[Member]:
        ahead = [self]
        while ahead:
            place = ahead.pop()
            if place._member:
                yield place._member
            ahead += reversed(place._children.values())


def plain_header(member: Member) -> tarfile.TarInfo:
    """The member's name, kind, mode, owner and target, as tar has them."""
    header = tarfile.TarInfo(f".{member.path}")
    header.type = _TAR_TYPES["pipe" if member.kind == "socket" else member.kind]
    header.mode, header.uid, header.gid = member.mode, member.uid, member.gid
    header.linkname = f".{member.target}" if member.kind == "hard link" else member.target
    return header


def _header_of(member: Member) -> tarfile.TarInfo:
    header = plain_header(member)
    header.size = len(member.data)
    records = {"mtime": _as_seconds(member.mtime_ns), "atime": _as_seconds(member.atime_ns)}
    for name, value in member.attributes:
        records[_ATTRIBUTE + quote(os.fsencode(name))] = value.decode(errors="surrogateescape")
    if member.is_opaque:
        records[_ATTRIBUTE + OPAQUE] = "y"
    if member.kind == "socket":
        records[_FILE_TYPE] = "socket"
    if member.size != len(member.data):
        records[_SIZE] = str(member.size)
        records[_CHUNKS] = json.dumps(member.chunks)
    if member.is_sparse:
        records[_SPARSE] = "y"
    header.pax_headers = records
    return header


def _member_of(header: tarfile.TarInfo, packed: bytes) -> Member:
    records = header.pax_headers
    kind = "socket" if records.get(_FILE_TYPE) == "socket" else _KINDS[header.type]
    attributes = {}
    for key, value in records.items():
        if key.startswith(_ATTRIBUTE):
            name = os.fsdecode(unquote_to_bytes(key.removeprefix(_ATTRIBUTE)))
            attributes[name] = value.encode(errors="surrogateescape")
    is_opaque = attributes.pop(OPAQUE, None) == b"y"
    chunks = [Chunk(int(offset), str(name)) for offset, name in json.loads(records.get(_CHUNKS, "[]"))]
    return Member(
        path=_absolute(header.name),
        kind=kind,
        mode=header.mode,
        uid=header.uid,
        gid=header.gid,
        mtime_ns=_as_nanoseconds(records["mtime"]),
        atime_ns=_as_nanoseconds(records["atime"]),
        attributes=tuple(attributes.items()),
        is_opaque=is_opaque,
        target=_absolute(header.linkname) if kind == "hard link" else header.linkname,
        size=int(records.get(_SIZE, header.size)),
        data=packed[header.offset_data : header.offset_data + header.size],
        chunks=tuple(chunks),
        is_sparse=_SPARSE in records,
    )


def _absolute(name: str) -> str:
    names = [each for each in name.split("/") if each not in ("", ".")]
    if ".." in names:
        raise ValueError(f"{name!r} leads out of its layer")
    return "/" + "/".join(names)


def _as_seconds(nanoseconds: int) -> str:
    return f"{Decimal(nanoseconds).scaleb(-9):f}"


def _as_nanoseconds(seconds: str) -> int:
    return int(Decimal(seconds).scaleb(9))
