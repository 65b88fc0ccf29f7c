"""RSpec's JSON report, which rows turn into lines of `id - status` with jq."""

from collections.abc import Iterator

from probe_resume.graders.logs.findings import Finding
from probe_resume.pipeline.core.records import TestStatus

_WORDS: dict[str, TestStatus] = {"passed": "passed", "failed": "failed", "pending": "skipped"}


def read_rspec(lines: list[str]) -> Iterator[Finding]:
    for line in lines:
        test, _, word = line.strip().rpartition(" - ")
        if word in _WORDS:
            yield test, _WORDS[word]
