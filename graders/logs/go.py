"""`go test -v`. Ids are test names, with subtests as `Test/sub`."""

import re
from collections.abc import Iterator

from probe_resume.graders.logs.findings import Finding
from probe_resume.pipeline.core.records import TestStatus

_WORDS: dict[str, TestStatus] = {"PASS": "passed", "FAIL": "failed", "SKIP": "skipped"}
# Not anchored: it follows whatever a test printed without a line end.
_RESULT = re.compile(r"--- (PASS|FAIL|SKIP): (\S++) \([\d.]++ ?s(?:econds)?\)")


def read_go(lines: list[str]) -> Iterator[Finding]:
    for line in lines:
        for word, test in _RESULT.findall(line):
            yield test, _WORDS[word]
