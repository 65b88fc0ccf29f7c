"""PHPUnit with `--testdox`. Ids are `Class title > Test title`."""

import re
from collections.abc import Iterator

from probe_resume.graders.logs.findings import Finding
from probe_resume.pipeline.core.records import TestStatus

_MARKS: dict[str, TestStatus] = {
    "✔": "passed",
    "✘": "failed",
    "⚠": "failed",  # a warning, and below a risky test: SWE-bench counts neither as a pass
    "☢": "failed",
    "↩": "skipped",
    "∅": "skipped",
}
_QUALIFIED_CLASS = re.compile(r" \(\w++(?:\\\w++)++\)$")
_BARE_CLASS = re.compile(r"\w[\w ]*+")
_TIME = re.compile(r" \[[\d.]++ ms\]$")
MAX_CLASS_TITLE = 500  # it is repeated in every id, so a longer one would multiply the log


def read_phpunit(lines: list[str]) -> Iterator[Finding]:
    suite = ""
    for before, line, after in zip(["", *lines], lines, [*lines[1:], ""], strict=False):
        if status := _status(line):
            yield f"{suite} > {_TIME.sub('', line.lstrip()[1:].lstrip())}", status
        elif line[:1].strip() and len(line) <= MAX_CLASS_TITLE:
            if qualified := _QUALIFIED_CLASS.search(line):
                suite = line[: qualified.start()]
            elif not before.strip() and _BARE_CLASS.fullmatch(line) and _status(after):
                suite = line  # a class in no namespace


def _status(line: str) -> TestStatus | None:
    return _MARKS.get(line.lstrip()[:1])
