"""Turn a patch into whole files. Nothing runs, nothing is reversed, and context must match."""

import io
import time
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import zip_longest

from probe_resume.graders.candidate import parents
from probe_resume.graders.patches.binary import patched_binary
from probe_resume.graders.patches.parse import LINE_ENDS, BadPatch, Edit, Hunk, PatchReader
from probe_resume.pipeline.core.errors import Ungradable
from probe_resume.pipeline.sandbox.interface import Entry, Files, Snapshot, TooLarge

MAX_PATCH_BYTES = 64 * 2**20
_LINK, _SUBMODULE = 0o120000, 0o160000


@dataclass(frozen=True)
class Applied:
    files: Files  # by absolute path, ready for `fork`
    repairs: tuple[str, ...]


def apply_patch(patch: bytes, onto: Snapshot) -> Applied:
    """Raises BadPatch."""
    if len(patch) > MAX_PATCH_BYTES:
        raise BadPatch(f"The patch is over {MAX_PATCH_BYTES // 2**20} MB.")
    reader = PatchReader(patch)
    edits = reader.edits()
    for edit in edits:
        edit.old, edit.new = (_locate(name, onto.workdir) for name in (edit.old, edit.new))
    named = {path for edit in edits for path in (edit.old, edit.new) if path}
    folders = {parent for path in named for parent in parents(path) if len(parent) > len(onto.workdir)}
    try:
        before = dict(onto.read(named | folders))
    except TooLarge as problem:
        raise BadPatch(str(problem)) from problem
    files: dict[str, Entry | None] = {}
    for edit in edits:
        try:
            _apply_edit(edit, before, files, reader)
        except BadPatch as problem:
            name = (edit.old or edit.new or "/dev/null").removeprefix(f"{onto.workdir}/")
            raise BadPatch(f"{name}: {problem}.") from problem
    after = before | files
    for path in filter(files.get, files):
        if any((above := after.get(parent)) and above.kind != "folder" for parent in parents(path)):
            raise BadPatch(f"{path} lies beyond a symbolic link or a file.")
    return Applied(files, tuple(dict.fromkeys(reader.repairs)))


def key_files(patch: bytes, name: str, initial: Snapshot) -> Files:
    """For a task's own patch, which may be empty and must apply. `name` is for the message."""
    try:
        return apply_patch(patch, initial).files if patch.strip() else {}
    except BadPatch as problem:
        raise Ungradable("invalid_task", f"The {name} does not apply: {problem}") from problem


def _locate(name: str | None, workdir: str) -> str | None:
    if name is None:
        return None
    parts = [part for part in name.split("/") if part not in ("", ".")]
    if name.startswith("/") or not parts or any(part.lower() in ("..", ".git") for part in parts):
        raise BadPatch(f"The path {name!r} is outside the repository's files.")
    sizes = [len(part.encode(errors="replace")) for part in parts]
    if "\0" in name or max(sizes) > 255 or sum(sizes) + len(sizes) > 2048:
        raise BadPatch(f"No file can be named {name[:80]!r}.")
    return "/".join([workdir.rstrip("/"), *parts])


def _apply_edit(
    edit: Edit, before: Mapping[str, Entry], files: dict[str, Entry | None], reader: PatchReader
) -> None:
    def current(path: str | None) -> Entry | None:
        entry = files.get(path, before.get(path)) if path else None
        return entry if entry and entry.kind != "folder" else None

    lines = [line for hunk in edit.hunks for line in hunk.old]
    if edit.mode == _SUBMODULE or (len(lines) == 1 and lines[0].startswith(b"Subproject commit ")):
        reader.repairs.append(f"left out the submodule {edit.new or edit.old}")
        return
    if edit.contentless and edit.new:
        reader.repairs.append(f"left out {edit.new}, whose content is not in the patch")
        return
    moved = bool(edit.old and edit.new and edit.old != edit.new)
    # Renames and copies start from the original, whatever else the patch does to it.
    source = (before.get(edit.old or "") if moved else None) or current(edit.old)
    if edit.old and not source and (lines or not edit.hunks):
        raise BadPatch("there is no such file")
    if edit.new != edit.old and not moved and current(edit.new):
        raise BadPatch("the patch creates it, but it exists")
    source = source or Entry()
    if edit.binary:
        data = patched_binary(source.data, edit.binary)
    else:
        data = _patched_text(source.data, edit.hunks, reader)
    if edit.new is None and data and edit.hunks:
        raise BadPatch("the patch deletes it, but it holds other lines too")
    if edit.old and edit.old != edit.new and not edit.copy and not (moved and files.get(edit.old)):
        files[edit.old] = None
    if edit.new:
        link = edit.mode == _LINK if edit.mode else source.kind == "link"
        if link and (not 0 < len(data) < 4096 or b"\0" in data):
            raise BadPatch("the link has no valid target")
        mode = source.mode if not edit.mode else 0o755 if edit.mode & 0o100 else 0o644
        # Bytecode is trusted by size and whole-second mtime, so the new file must be plainly newer.
        mtime_ns = max(time.time_ns(), (source.mtime_ns or 0) + 10**9)
        files[edit.new] = Entry(data, mode, "link" if link else "file", mtime_ns)


def _patched_text(data: bytes, hunks: list[Hunk], reader: PatchReader) -> bytes:
    lines = io.BytesIO(data).readlines()
    result: list[bytes] = []
    done = drift = 0
    for number, hunk in enumerate(hunks, 1):
        at = _find(hunk, lines, done, hunk.start + drift)
        if at is None:
            raise BadPatch(f"hunk {number} does not match the file")
        found = lines[at : at + len(hunk.old)]
        ends = [line.endswith(b"\r\n") for line in found]
        written = len(found) - hunk.lost
        converted = ends[:written] != [line.endswith(b"\r\n") for line in hunk.old[:written]]
        if converted:
            reader.repairs.append(LINE_ENDS)
        crlf = 2 * sum(ends) >= sum(line.endswith(b"\n") for line in found) and any(ends)
        result += lines[done:at]
        for line in hunk.new:
            if result and not result[-1].endswith(b"\n"):
                raise BadPatch(f"hunk {number} goes on after a last line with no newline")
            if isinstance(line, int):
                result.append(found[line])
            elif (converted or (crlf and reader.converted)) and line.endswith(b"\n"):
                result.append(_bare(line) + (b"\r\n" if crlf else b"\n"))
            else:
                result.append(line)
        done, drift = at + len(found), at - hunk.start
    return b"".join(result + lines[done:])


def _find(hunk: Hunk, lines: list[bytes], first: int, expected: int) -> int | None:
    """The matching place nearest to where the hunk says it is. Only line ends may differ."""
    last = len(lines) - len(hunk.old)
    if not hunk.old:
        return expected if first <= expected <= last else None
    wanted = [_bare(line) for line in hunk.old]
    written = len(wanted) - hunk.lost

    def matches(at: int) -> bool:
        return all(
            _bare(lines[at + i]) == line
            if i < written and i not in hunk.emptied
            else not lines[at + i].strip()
            for i, line in enumerate(wanted)
        )

    middle = max(first, min(expected, last + 1))
    outwards = zip_longest(range(middle, last + 1), range(min(middle - 1, last), first - 1, -1))
    return next((at for pair in outwards for at in pair if at is not None and matches(at)), None)


def _bare(line: bytes) -> bytes:
    return line.removesuffix(b"\n").removesuffix(b"\r")
