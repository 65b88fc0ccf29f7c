"""Jest with `--verbose`, and Vitest with `--reporter=verbose`. Both print a retried test only once."""

import re
from collections.abc import Iterator

from probe_resume.graders.logs.findings import Finding
from probe_resume.pipeline.core.records import TestStatus

_JEST_MARKS: dict[str, TestStatus] = {
    "✓ ": "passed",
    "✕ ": "failed",
    "○ skipped ": "skipped",
    "✎ todo ": "skipped",
    # Some rows turn `--json` into these lines with jq.
    "[PASSED] ": "passed",
    "[FAILED] ": "failed",
    "[PENDING] ": "skipped",
}
_JEST_TIME = re.compile(r" \([\d.]++ ?m?s\)$")

_VITEST_MARKS: dict[str, TestStatus] = {
    "✓ ": "passed",
    "\N{MULTIPLICATION SIGN} ": "failed",
    "FAIL ": "failed",
    "↓ ": "skipped",
}
_VITEST_NOTES = re.compile(r"(?: \d++ms)?(?: \(re(?:try|peat) x\d++\)){0,2}(?: \[skipped\])?$")
_LAST_NUMBER = re.compile(r" \d++ ?m?s?$")


def read_jest(lines: list[str]) -> Iterator[Finding]:
    """Ids are titles, without their `describe` blocks."""
    for text, status in _marked(lines, _JEST_MARKS):
        yield _JEST_TIME.sub("", text).rstrip(), status


def read_vitest(lines: list[str]) -> Iterator[Finding]:
    """Ids are `file > suite > title`."""
    for text, status in _marked(lines, _VITEST_MARKS):
        test = _VITEST_NOTES.sub("", text)
        yield test, status
        yield _LAST_NUMBER.sub("", test), status  # rows took a title's last number for a time


def _marked(lines: list[str], marks: dict[str, TestStatus]) -> Iterator[Finding]:
    for line in map(str.strip, lines):
        for mark, status in marks.items():
            if line.startswith(mark):
                yield line.removeprefix(mark).lstrip(), status
