"""Java, PHP and Ruby runners."""

import re
from collections import deque
from collections.abc import Iterator

from probe_resume.graders.logs.findings import Finding
from probe_resume.pipeline.core.records import TestStatus

_SELECTION = re.compile(r"-Dtest=([^\s']++)")
# Only a module's totals: a class's own line goes on to give a time, and counts tries that were repeated.
_TOTALS = re.compile(
    r"Tests run: (\d++), Failures: (\d++), Errors: (\d++), Skipped: (\d++)(?:, Flakes: \d++)?$"
)
_NOTHING_RAN = ("Tests are skipped.", "No tests to run.")


def read_maven(lines: list[str]) -> Iterator[Finding]:
    """Maven, run once for each id as `-Dtest=ID` under `set -x`, since it names no test that passes."""
    waiting: deque[str] = deque()  # the shell's trace can run ahead of Maven's piped output
    latest = ""
    seen: set[TestStatus] = set()
    for line in map(str.rstrip, lines):
        if line.startswith("+") and len(selected := _SELECTION.findall(line)) == 1:
            if not waiting or waiting[-1] != selected[0]:  # a wrapper's trace repeats the command
                waiting.append(selected[0])
            latest = selected[0]
        elif totals := _TOTALS.search(line):
            run, failures, errors, skipped = totals.groups()
            seen.add(
                "failed" if (failures, errors) != ("0", "0") else "skipped" if run == skipped else "passed"
            )
        elif line.endswith(_NOTHING_RAN):
            seen.add("skipped")
        elif line.endswith(("BUILD SUCCESS", "BUILD FAILURE")):
            # A build also succeeds where the pom skips tests or ignores their failures.
            if line.endswith("FAILURE") or "failed" in seen:
                yield waiting.popleft() if waiting else latest, "failed"
            elif waiting:
                yield waiting.popleft(), "skipped" if seen == {"skipped"} else "passed"
            seen.clear()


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
    """PHPUnit with `--testdox`. Ids are `Class title > Test title`."""
    suite = ""
    for before, line, after in zip(["", *lines], lines, [*lines[1:], ""], strict=False):
        if status := _status(line):
            yield f"{suite} > {_TIME.sub('', line.lstrip()[1:].lstrip())}", status
        elif line[:1].strip() and len(line) <= MAX_CLASS_TITLE:
            if qualified := _QUALIFIED_CLASS.search(line):
                suite = line[: qualified.start()]
            elif not before.strip() and _BARE_CLASS.fullmatch(line) and _status(after):
                suite = line  # a class in no namespace


def steady_phpunit_id(test: str) -> str:
    return _TIME.sub("", test)


def _status(line: str) -> TestStatus | None:
    return _MARKS.get(line.lstrip()[:1])


_RSPEC_WORDS: dict[str, TestStatus] = {"passed": "passed", "failed": "failed", "pending": "skipped"}


def read_rspec(lines: list[str]) -> Iterator[Finding]:
    """RSpec's JSON report, which rows turn into lines of `id - status` with jq."""
    for line in lines:
        test, _, word = line.strip().rpartition(" - ")
        if word in _RSPEC_WORDS:
            yield test, _RSPEC_WORDS[word]
