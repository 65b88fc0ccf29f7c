"""unittest and Django at verbosity 2.

A test is `name (module.Class)`. One with a docstring is also given under the docstring's first line,
which is how rows list it.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from probe_resume.graders.logs.findings import Finding
from probe_resume.pipeline.core.records import TestStatus

_WORDS: dict[str, TestStatus] = {
    "ok": "passed",
    "FAIL": "failed",
    "ERROR": "failed",
    "unexpected success": "failed",
    "expected failure": "xfailed",
}
_TEST = r"\w++ \(\w++(?:\.[\w<>]++)++\)"
_START = re.compile(rf"(?<!\w)({_TEST})(?: \.\.\.(?: |$)|$)")
_SUBTEST = re.compile(rf"  ({_TEST}) [(\[]")
_BLAME = re.compile(rf"(?:FAIL|ERROR|UNEXPECTED SUCCESS): ({_TEST})")
_END_OF_DOCSTRING = re.compile(rf" \.\.\. (?=(?:{'|'.join(_WORDS)})$|skipped ['\"]|{_TEST})")
_END_OF_RUN = re.compile(r"Ran \d+ tests? in ")


@dataclass
class _Running:
    """A test that has started. What it prints comes between its name and its result."""

    ids: list[str] = field(default_factory=list)
    likely: TestStatus | None = None  # stands only if the runner is seen to go on

    def hear(self, text: str) -> Iterator[Finding]:
        status = _status(text)
        if status and status != "failed":
            self.likely = status
            yield from self.finish()
        elif status or text.endswith("ok"):  # the test's own words, or a result stuck to their end
            self.likely = status or "passed"

    def finish(self) -> Iterator[Finding]:
        if self.likely:
            yield from ((test, self.likely) for test in self.ids)
        self.ids, self.likely = [], None


def read_unittest(lines: list[str]) -> Iterator[Finding]:
    running = _Running()
    docstrings: dict[str, str] = {}
    named = ""  # a test whose name ended the last line, so that this line is its docstring
    for line in map(str.rstrip, lines):
        if named and (parts := _split_docstring(line)):
            docstrings[named], line = parts
            running.ids.append(docstrings[named])
        named = ""
        if blamed := _BLAME.match(line):
            yield blamed[1], "failed"
            yield docstrings.pop(blamed[1], ""), "failed"
        elif subtest := _SUBTEST.match(line):
            if status := _status(line.rpartition(" ... ")[2]):
                yield subtest[1], status
        elif _END_OF_RUN.match(line):
            yield from running.finish()
        else:
            # Before Python 3.11, a test with a failed subtest prints no result and no line end.
            position = 0
            for start in _START.finditer(line):
                yield from running.finish()
                running.ids, position = [start[1]], start.end()
                named = start[1] if start.end(1) == len(line) else ""
            rest = line[position:]
            if running.ids:
                yield from running.hear(rest)
            else:  # a doctest, or another test that describes itself
                description, _, result = rest.rpartition(" ... ")
                if status := _status(result):
                    yield description.strip(), status
    if running.likely == "failed":
        yield from running.finish()


def _split_docstring(line: str) -> tuple[str, str] | None:
    if end := _END_OF_DOCSTRING.search(line):
        return line[: end.start()].strip(), line[end.end() :]
    docstring, dots, rest = f"{line} ".partition(" ... ")
    return (docstring.strip(), rest.rstrip()) if dots else None


def _status(text: str) -> TestStatus | None:
    return "skipped" if text.startswith(("skipped '", 'skipped "')) else _WORDS.get(text)
