"""`go test`, with `-v` or with `-json`."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from probe_resume.graders.logs.findings import Finding
from probe_resume.pipeline.core.records import TestStatus

_WORDS: dict[str, TestStatus] = {"pass": "passed", "fail": "failed", "skip": "skipped"}
# Not anchored: it follows whatever a test printed without a line end.
_RESULT = re.compile(r"--- (PASS|FAIL|SKIP): (\S++) \([\d.]++ ?s(?:econds)?\)")


def read_go(lines: list[str]) -> Iterator[Finding]:
    """`go test -v`. Ids are test names, with subtests as `Test/sub`."""
    for line in lines:
        for word, test in _RESULT.findall(line):
            yield test, _WORDS[word.lower()]


def read_go_events(lines: list[str]) -> Iterator[Finding]:
    """`go test -json`. Ids are `package > Test/sub`."""
    started: set[str] = set()
    ended: set[str] = set()
    printed: dict[str, list[str]] = defaultdict(list)  # by package
    for event in filter(None, map(_event, lines)):
        action, package = str(event["Action"]), str(event.get("Package"))
        test = f"{package} > {event.get('Test')}"
        if action == "output":
            printed[package].append(str(event.get("Output")))
        elif action == "run":
            started.add(test)
        elif action in _WORDS and "Test" in event:
            ended.add(test)
            yield test, _WORDS[action]
    # Before 1.20, Go itself overlooks a result that follows output with no line end.
    overlooked = started - ended
    for package, pieces in printed.items():
        for name, status in read_go(["".join(pieces)]):
            if f"{package} > {name}" in overlooked:
                yield f"{package} > {name}", status


def events_as_text(log: str) -> str:
    """A log of `go test -json`, as `go test -v` would have printed it."""
    pieces = []
    for line in log.split("\n"):
        event = _event(line)
        pieces.append(str(event.get("Output", "")) if event else f"{line}\n")
    return "".join(pieces)


def _event(line: str) -> dict[str, Any] | None:
    if not line.startswith('{"'):
        return None
    try:
        event: dict[str, Any] = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return event if "Action" in event else None
