"""Mend what happens to a diff on its way from a model, so that git can apply it.

Only the framing is read here. Git reads the paths, modes, renames and binary data.
"""

import codecs
import io
import re
from collections.abc import Callable
from dataclasses import dataclass, field

LINE_ENDS = "converted line ends"
_HUNK = re.compile(rb"@@ -(\d{1,9})(?:,(\d{1,9}))? \+(\d{1,9})(?:,(\d{1,9}))? @@")
_CHANGES_FILE = rb"(?:old|new|deleted file|new file) mode |(?:rename|copy) (?:from|to) |GIT binary patch"
_HEADER = re.compile(_CHANGES_FILE + rb"|(?:dis)?similarity index |index |Binary files ")
_BINARY = re.compile(rb"(?:(?:literal|delta) \d+|[A-Za-z]\S+)?\n")
_LEAVES_DIFF = re.compile(rb"```|~~~|-- ?\n")  # a fence, or a mail's signature
_NEXT_FILE = re.compile(rb"diff |Index: |Only in |Binary files ")
_PROSE = re.compile(rb"(?![-+])|[-+] \S|-{3,}\n")
_NO_NEWLINE = b"\n\\ No newline at end of file\n"


class BadPatch(Exception):
    """The patch cannot be used. The message says why."""


@dataclass
class Hunk:
    old_start: int  # the index of its first line
    new_start: int
    lines: list[bytes]  # each with its sign

    def side(self, sign: bytes) -> list[bytes]:
        return [line[1:] for line in self.lines if line[:1] in (b" ", sign)]

    def text(self) -> bytes:
        old, new = len(self.side(b"-")), len(self.side(b"+"))
        head = b"@@ -%d,%d +%d,%d @@\n" % (self.old_start + bool(old), old, self.new_start + bool(new), new)
        return head + b"".join(line if line.endswith(b"\n") else line + _NO_NEWLINE for line in self.lines)


@dataclass
class FileDiff:
    header: list[bytes] = field(default_factory=list)  # git's own lines, and binary data
    names: list[bytes] = field(default_factory=list)  # the --- and +++ lines
    hunks: list[Hunk] = field(default_factory=list)

    def has(self, pattern: bytes) -> bool:
        return any(re.match(pattern, line) for line in self.header)

    @property
    def changes_file(self) -> bool:
        """Does it say more than its hunks do?"""
        return self.has(_CHANGES_FILE)

    def text(self) -> bytes:
        # A header that adds nothing can only contradict the names.
        header = self.header if self.changes_file else []
        return b"".join([*header, *self.names, *(hunk.text() for hunk in self.hunks), b"\n"])

    def add_prefixes(self, is_folder: Callable[[bytes], bool]) -> None:
        """Give the paths an a/ and b/ if they have none. `is_folder` asks about the repository's top."""
        paths = [line[4:].partition(b"\t")[0].strip() for line in self.names]
        both = self.header[0].removeprefix(b"diff --git ").strip() if self.header else b""
        halves = [both[: len(both) // 2], both[len(both) // 2 + 1 :]]
        if moved := [line.split(b" ", 2)[2].strip() for line in self.header if re.match(rb"\w+ from ", line)]:
            prefixed = not both.startswith(moved[0] + b" ")
        else:
            named = [path.lstrip(b'"') for path in paths if path != b"/dev/null"]
            named = [half.lstrip(b'"') for half in halves] if both and len(named) < 2 else named
            top, *others = {path.partition(b"/")[0] for path in named} or {b""}
            usual = top == b"." or (top in (b"a", b"b") and (len(named) < 2 or not is_folder(top)))
            prefixed = all(b"/" in path for path in named) and (bool(others) or usual)
        if not prefixed:
            self.names = [re.sub(rb'^(... "?)(?!/dev/null|")', rb"\1a/", line) for line in self.names]
            if both:
                self.header[0] = b"diff --git %s %s\n" % tuple(
                    re.sub(rb'^"?', rb"\g<0>a/", x) for x in halves
                )


class Patch:
    """`repairs` says what was mended. Raises BadPatch for a hunk that cannot be read."""

    def __init__(self, text: bytes) -> None:
        self.repairs: list[str] = []
        text = text.removeprefix(codecs.BOM_UTF8)
        first_header = re.search(rb"(?m)^(?:diff --git |\+\+\+ ).*", text)
        self._converted = bool(first_header and first_header[0].endswith(b"\r"))
        if self._converted:
            text = text.replace(b"\r\n", b"\n").removesuffix(b"\r")
            self.repairs.append(LINE_ENDS)
        if not text.endswith(b"\n"):
            self.repairs.append("added the final newline")
            # Stripping takes the CR of a CRLF file's last line too.
            text += b"\r\n" if text.rpartition(b"\n")[0].endswith(b"\r") and text[-1:] != b"\r" else b"\n"
        self._lines, self._at = io.BytesIO(text).readlines(), 0
        self.files = self._files()

    def fit(self, diff: FileDiff, data: bytes, name: str) -> None:
        """Rewrite the hunks in the file's own whitespace, and drop those whose change it has."""
        lines, hunks, diff.hunks = io.BytesIO(data).readlines(), diff.hunks, []
        done = shift = 0
        for number, hunk in enumerate(hunks, 1):
            old, new, expected = hunk.side(b"-"), hunk.side(b"+"), hunk.old_start + shift
            at = _find(old, lines, expected, done)
            if at is None:
                at = _find(old, lines, expected, done, stripped=True)
            if _has_change(hunk, lines, at, expected, done):
                self.repairs.append(f"left out hunk {number} of {name}, which the file has already")
                continue
            if at is None:
                raise BadPatch(f"{name}: hunk {number} does not match the file.")
            fitted = Hunk(at, at, self._in_words_of(lines[at : at + len(old)], hunk))
            lines[at : at + len(old)] = fitted.side(b"+")
            if not all(line.endswith(b"\n") for line in lines[max(0, at - 1) : at + len(new) + 1][:-1]):
                raise BadPatch(f"{name}: hunk {number} goes on after a last line with no newline.")
            diff.hunks.append(fitted)
            done, shift = at + len(new), at + len(new) - len(old) - hunk.old_start

    def _in_words_of(self, found: list[bytes], hunk: Hunk) -> list[bytes]:
        pairs = list(zip(found, hunk.side(b"-"), strict=True))
        if any(_bare(real) != _bare(written) for real, written in pairs):
            self.repairs.append("restored trailing spaces")
        if converted := any(x.endswith(b"\r\n") != y.endswith(b"\r\n") for x, y in pairs if y.strip()):
            self.repairs.append(LINE_ENDS)
        crlf = sum(line.endswith(b"\r\n") for line in found)
        end = b"\r\n" if crlf and 2 * crlf >= sum(line.endswith(b"\n") for line in found) else b"\n"
        convert = converted or self._converted or (crlf and not any(map(bytes.strip, found)))
        real = iter(found)

        def rewritten(line: bytes) -> bytes:
            if line[:1] != b"+":
                return line[:1] + next(real)
            return _bare(line) + end if convert and line.endswith(b"\n") else line

        return list(map(rewritten, hunk.lines))

    def _peek(self, ahead: int = 0) -> bytes:
        return self._lines[self._at + ahead] if self._at + ahead < len(self._lines) else b""

    def _take(self) -> bytes:
        self._at += 1
        return self._peek(-1)

    def _at_names(self) -> bool:
        return self._peek().startswith(b"--- ") and self._peek(1).startswith(b"+++ ")

    def _files(self) -> list[FileDiff]:
        files, in_diff = [], False
        while line := self._peek():
            if line.startswith(b"diff --git ") or self._at_names():
                files.append(self._file())
                in_diff = True
                continue
            self._take()
            in_diff = in_diff and not _LEAVES_DIFF.match(line)
            if line.startswith((b"@@", b"*" * 15)) or (in_diff and not _PROSE.match(line)):
                raise BadPatch(f"Line {self._at} is part of a hunk that cannot be read.")
        if not files:
            raise BadPatch("The text holds no diff.")
        return files

    def _file(self) -> FileDiff:
        diff, start = FileDiff(), self._at + 1
        if not self._at_names():
            diff.header.append(self._take())
            while _HEADER.match(self._peek()):
                diff.header.append(self._take())
            is_binary = diff.has(b"GIT binary")
            while is_binary and _BINARY.fullmatch(self._peek()):
                diff.header.append(self._take())
        if self._at_names() and not diff.has(b"Binary files |GIT binary"):
            diff.names = [self._take(), self._take()]
            while numbers := _HUNK.match(self._peek()):
                self._take()
                diff.hunks.append(self._hunk(*(int(number or 1) for number in numbers.groups())))
        if not (diff.hunks or diff.changes_file or diff.has(b"Binary files ")):
            raise BadPatch(f"The diff at line {start} has no hunk that can be read.")
        diff.hunks = [hunk for hunk in diff.hunks if any(line[:1] != b" " for line in hunk.lines)]
        return diff

    def _hunk(self, old_start: int, old: int, new_start: int, new: int) -> Hunk:
        """Its lines are known by their signs. The counts only settle what could be read in two ways."""
        hunk = Hunk(max(0, old_start - bool(old)), max(0, new_start - bool(new)), [])
        while (line := self._peek()) and not self._ends_hunk(counted=old <= 0 and new <= 0):
            self._take()
            if line.startswith(b"\\") and hunk.lines:
                hunk.lines[-1] = hunk.lines[-1].removesuffix(b"\n")
                continue
            if not _bare(line):
                line = b" " + line
                self.repairs.append("restored blank context")
            elif line[:1] not in b" +-":
                raise BadPatch(f"Line {self._at} is inside a hunk, but starts with no space, + or -.")
            hunk.lines.append(line)
            old, new = old - (line[:1] != b"+"), new - (line[:1] != b"-")
        if old or new:
            self.repairs.append("recounted a hunk")
            while hunk.lines and not hunk.lines[-1].strip():  # or the gap before whatever follows
                hunk.lines.pop()
        while self._peek().isspace():
            self._take()
        return hunk

    def _ends_hunk(self, counted: bool) -> bool:
        line = self._peek()
        if line.startswith((b"@@", b"```", b"~~~")) or _NEXT_FILE.match(line):
            return True
        if self._at_names():  # or a removed "-- x" and an added "++ y"
            old, new = (self._peek(n)[4:].split(b"\t")[0].strip().rpartition(b"/")[2] for n in (0, 1))
            return self._peek(2).startswith(b"@@") and (counted or old == new or b"null" in (old, new))
        if not counted or line.startswith(b"\\"):
            return False
        # The counts are too low if a change follows. After a gap, a list in prose is none.
        ahead = 0
        while self._peek(ahead)[:1] in (b" ", b"\r", b"\n") and ahead < 100:
            ahead += 1
        change = self._peek(ahead)
        is_names = [self._peek(ahead + n)[:3] for n in range(3)] == [b"---", b"+++", b"@@ "]
        is_prose = _PROSE.match(change) and (not _bare(line) or change == b"---\n")
        return bool(change[:1] not in (b"+", b"-") or is_names or is_prose or _LEAVES_DIFF.match(change))


def _find(
    wanted: list[bytes], lines: list[bytes], near: int, done: int, stripped: bool = False
) -> int | None:
    """The nearest match, after the earlier hunks if there is one. Only the ends of lines may differ."""
    bare = [_bare(line) for line in wanted]

    def matches(at: int) -> bool:
        return all(
            line == _bare(lines[at + n]) or (stripped and line == lines[at + n].rstrip())
            for n, line in enumerate(bare)
        )

    places = range(len(lines) - len(bare) + 1)
    if near in places and matches(near):
        return near
    found = filter(matches, places if bare else ())
    return min(found, key=lambda at: (at < done, abs(at - near), -at), default=None)


def _has_change(hunk: Hunk, lines: list[bytes], old_at: int | None, near: int, done: int) -> bool:
    signs, new = b"".join(line[:1] for line in hunk.lines), hunk.side(b"+")
    if old_at is not None:  # only lines added at the edge of the context leave the old side whole
        edge = re.fullmatch(rb"(\+*) +\+*", signs)
        return edge is not None and lines[old_at - len(edge[1]) :][: len(new)] == new
    if (at := _find(new, lines, near, done, stripped=True)) is None:
        return False
    # Lines removed at the edge of the context leave no trace but the edge of the file.
    top = at == 0 or not re.match(rb"-+(?: |$)", signs)
    return top and (at + len(new) == len(lines) or not signs.endswith(b"-"))


def _bare(line: bytes) -> bytes:
    return line.removesuffix(b"\n").removesuffix(b"\r")
