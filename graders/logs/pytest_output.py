"""pytest, with `-rA` or `-v`."""

import re
from collections.abc import Iterator

from probe_resume.graders.logs.findings import Finding
from probe_resume.pipeline.core.records import TestStatus

_WORDS: dict[str, TestStatus] = {
    "PASSED": "passed",
    "XPASS": "passed",  # a strict one is printed as FAILED
    "FAILED": "failed",
    "ERROR": "failed",
    "SKIPPED": "skipped",
    "XFAIL": "xfailed",
}
_WORD = "|".join(_WORDS)
_WORD_FIRST = re.compile(rf"(?:\[gw\d+\] (?:\[[ \d%/]+\] )?)?({_WORD}) ++(.+)")
_WORD_AFTER_NAME = re.compile(rf" ({_WORD})(?: |$)")
_WORD_AFTER_PARAMETERS = re.compile(rf"(?<=\])(?: <- \S++)? ({_WORD})(?: |$)")
_NODE = re.compile(r"(?<!\S)[^\s:]++::")
_MAX_GUESSES = 8  # a subtest's label comes before the id, and may itself look like one


def read_pytest(lines: list[str]) -> Iterator[Finding]:
    for line in lines:
        for test, status in _read_line(line.rstrip()):
            yield test, status
            yield test.partition(" ")[0], status  # SWE-bench's rows cut ids at the first space


def read_with_short_paths(lines: list[str]) -> Iterator[Finding]:
    """Some rows keep only the last part of a parameter that is an absolute path."""
    for test, status in read_pytest(lines):
        yield test, status
        name, _, rest = test.partition("[")
        parameters, closed, _ = rest.rpartition("]")
        if closed:
            if parameters.startswith("/") and not parameters.startswith("//") and "*" not in parameters:
                parameters = parameters[parameters.rindex("/") :]
            yield f"{name}[{parameters}]", status


def read_with_button_numbers(lines: list[str]) -> Iterator[Finding]:
    """Matplotlib's rows name mouse buttons by number."""
    for test, status in read_pytest(lines):
        yield test, status
        yield test.replace("MouseButton.LEFT", "1").replace("MouseButton.RIGHT", "3"), status


def _read_line(line: str) -> Iterator[Finding]:
    if match := _WORD_FIRST.match(line):
        word, rest = match.groups()
        if word == "PASSED":  # even `[100%]`, which a few rows list as a test
            yield rest, "passed"
        elif not rest.startswith("["):  # progress, or a count of skips
            yield _without_message(rest), _WORDS[word]
    elif line.startswith("SUBFAIL") or ") SUBFAIL " in line or "] SUBFAIL " in line:
        # pytest goes on to report the test that holds the failed subtest as PASSED.
        for node in list(_NODE.finditer(line))[:_MAX_GUESSES]:
            yield _without_message(line[node.start() :]), "failed"
    elif _NODE.match(line):
        has_parameters = "[" in line.partition(" ")[0]
        if match := (_WORD_AFTER_PARAMETERS if has_parameters else _WORD_AFTER_NAME).search(line):
            yield line[: match.start()].partition(" <- ")[0], _WORDS[match[1]]


def _without_message(text: str) -> str:
    """The id in `id - message`. Parameters may hold the same dash."""
    head = text.partition(" - ")[0]
    if "[" not in head:
        return head
    name, closed, _ = text.partition("] - ")
    return f"{name}]" if closed else text
