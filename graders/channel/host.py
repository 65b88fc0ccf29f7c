"""The host's end of the channel: what to put in the fork, and how to read what comes back."""

import ast
import hashlib
import secrets
from collections import Counter
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from probe_resume.graders.channel import inside
from probe_resume.pipeline.core.records import TestStatus
from probe_resume.pipeline.sandbox.interface import Entry, Files, Sandbox

_PACKAGE = "_probe_resume_channel"
_WORST_LAST: tuple[TestStatus, ...] = ("passed", "xfailed", "skipped", "missing", "failed")
_SIGNATURE_LENGTH = 64
# A .pth file reaches every interpreter, whatever the command does to its variables. This one sorts first.
_INSTALL = """\
for __program in $(type -ap python python3 pytest py.test) {more}; do
    for __site in "${{__program%/bin/*}}"/lib/python3*/{{site,dist}}-packages; do
        if [[ -d $__site ]]; then echo "{line}" >"$__site/!channel.pth"; fi
    done
done
"""
_LOAD = (
    "import sys; sys.version_info < (3, 6) or '{package}' in sys.modules or "
    "(sys.path.insert(0, '{folder}'), __import__('{package}').start(), sys.path.remove('{folder}'))"
)


@dataclass
class Heard:
    """What the runners reported. Tests go by their full names."""

    statuses: dict[str, TestStatus] = field(default_factory=dict)
    other_names: dict[str, set[str]] = field(default_factory=dict)
    skipped_groups: set[str] = field(default_factory=set)  # files and classes that were skipped whole
    unfinished: set[str] = field(default_factory=set)  # reported as passed, but the body did not return
    files: dict[str, list[str]] = field(default_factory=dict)  # where each body was written
    replaced: set[str] = field(default_factory=set)  # parts of the runner
    forged: bool = False  # a line was added, changed or removed


def worst(*statuses: TestStatus) -> TestStatus:
    return max(statuses, key=_WORST_LAST.index)


class Channel:
    """For one run of the tests."""

    def __init__(self) -> None:
        self.folder = f"/.grading-{secrets.token_hex(8)}"
        self._key = secrets.token_bytes(32)

    def files(self) -> Files:
        code = {f"{self.folder}/{_PACKAGE}/{name}": Entry(source) for name, source in _sources().items()}
        return code | {
            self.folder: Entry(mode=0o777, kind="folder"),
            f"{self.folder}/key": Entry(self._key),
            f"{self.folder}/results": Entry(mode=0o666),
        }

    def install_script(self, programs: list[str]) -> str:
        """Bash that opens the channel for each Python on the PATH, and for those of `programs`."""
        return _INSTALL.format(
            more=" ".join(programs), line=_LOAD.format(package=_PACKAGE, folder=self.folder)
        )

    def read(self, sandbox: Sandbox) -> Heard:
        heard = Heard()
        counts: Counter[str] = Counter()
        for _, entry in sandbox.read([f"{self.folder}/results"]):
            for line in entry.data.splitlines():
                signature, body = line[:_SIGNATURE_LENGTH], line[_SIGNATURE_LENGTH:]
                if hashlib.sha256(self._key + body).hexdigest().encode() != signature:
                    heard.forged = True
                    break
                try:
                    session, number, *message = ast.literal_eval(body.decode())
                    heard.forged |= number != counts[session]
                    counts[session] += 1
                    _take(heard, message)
                except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
                    heard.forged = True  # by code that found the key
        for name in heard.other_names:
            heard.statuses.setdefault(name, "missing")
        return heard


def _take(heard: Heard, message: list[object]) -> None:
    match message:
        case ["plan", list(tests)]:
            for name, *others in tests:
                heard.other_names.setdefault(str(name), set()).update(map(str, others))
        case ["result", str(name), status, finished, list(files)]:
            known = _WORST_LAST[_WORST_LAST.index(status)]
            heard.statuses[name] = worst(known, heard.statuses.get(name, known))
            heard.files.setdefault(name, []).extend(map(str, files))
            if known == "passed" and finished is False:
                heard.unfinished.add(name)
        case ["group", str(name)]:
            heard.skipped_groups.add(name)
        case ["replaced", str(name)]:
            heard.replaced.add(name)
        case _:
            raise ValueError(message)


@cache
def _sources() -> dict[str, bytes]:
    return {
        path.name: path.read_bytes().replace(inside.__name__.encode(), _PACKAGE.encode())
        for path in Path(inside.__file__).parent.glob("*.py")
    }
