"""SymPy's `bin/test --verbose`. Ids are bare function names."""

import re
from collections.abc import Iterator

from probe_resume.graders.logs.findings import Finding
from probe_resume.pipeline.core.records import TestStatus

_MARKS: dict[str, TestStatus] = {
    "ok": "passed",
    "X": "passed",  # though expected to fail
    "F": "failed",
    "E": "failed",
    "T": "failed",  # timed out
    "K": "failed",  # interrupted
    "f": "xfailed",
    "s": "skipped",
    "w": "skipped",  # slow
}
_NAME = re.compile(r"test_\w++(?= |$)")
_BLAME = re.compile(r"_*+ [^\s:]++(?<=\.py):(test_\w++)[ _]*+$")


def read_sympy(lines: list[str]) -> Iterator[Finding]:
    running = ""
    for line in lines:
        if blamed := _BLAME.match(line):
            yield blamed[1], "failed"
            continue
        # The last test of a file shares its line with the file's own result.
        words = line.rstrip().removesuffix("[OK]").removesuffix("[FAIL]").split()
        if name := _NAME.match(line):
            running = name[0]
        elif len(words) != 1:  # after what a test printed, its mark stands alone
            continue
        if running and (status := _MARKS.get(words[-1])):
            yield running, status
            running = ""
