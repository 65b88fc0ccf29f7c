"""The rarer runners, read by the swebench package.

It runs in a process of its own: importing it loads `.env`, and some of its parsers print, raise or
take more than linear time.
"""

import difflib
import json
import signal
import subprocess
import sys
from collections.abc import Iterable, Iterator
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from probe_resume.graders.logs.findings import Finding
from probe_resume.pipeline.core.errors import HarnessFault, InputError
from probe_resume.pipeline.core.records import TestStatus

CPU_SECONDS = 60.0
NEEDS_EXTRA = "The rarer runners need the `swebench` extra: pip install '.[swebench]' in the checkout."

_STATUSES: dict[str, TestStatus] = {"PASSED": "passed", "SKIPPED": "skipped", "XFAIL": "xfailed"}
_NEED_THE_VERSION = ("parse_log_lighthouse", "parse_log_next")
# swebench picks between these by a table of instance ids. Their lines differ, so both can be read.
_PARTS = {"parse_log_jekyll": ["parse_log_minitest", "parse_log_cucumber"]}


class NeedsExtra(InputError):
    """The swebench package, which may have the parser, is not installed."""


def require(parser: str, ours: Iterable[str]) -> None:
    if parser in _NEED_THE_VERSION:
        raise InputError(f"log_parser {parser!r} is not supported: its format varies with the row's version.")
    installed = find_spec("swebench") is not None
    theirs = _parsers() if installed else []
    if parser in theirs:
        return
    message = f"There is no reader for log_parser {parser!r}."
    stems = {name.removeprefix("parse_log_"): name for name in (*ours, *theirs)}
    if close := difflib.get_close_matches(parser.removeprefix("parse_log_"), stems, n=1, cutoff=0.8):
        message += f" Did you mean {stems[close[0]]!r}?"
    if not installed:
        raise NeedsExtra(f"{message} {NEEDS_EXTRA}")
    raise InputError(message)


def read(parser: str, lines: list[str]) -> Iterator[Finding]:
    done = _ask([str(CPU_SECONDS), *_PARTS.get(parser, [parser])], "\n".join(lines))
    if done.returncode == -signal.SIGVTALRM:  # the graded code wrote this log, so it is no fault of ours
        return
    if done.returncode:
        raise HarnessFault(f"swebench could not run {parser}: {_last_line(done.stderr)}")
    for test, status in json.loads(done.stdout):
        yield test, _STATUSES.get(status, "failed")


@cache
def _parsers() -> list[str]:
    done = _ask([], "")
    if done.returncode:
        raise InputError(f"The swebench package is installed but does not load: {_last_line(done.stderr)}")
    return list(json.loads(done.stdout))


def _ask(arguments: list[str], log: str) -> subprocess.CompletedProcess[str]:
    command = [sys.executable, "-P", str(Path(__file__).with_name("borrowed_child.py")), *arguments]
    return subprocess.run(command, input=log, capture_output=True, encoding="utf-8", errors="replace")


def _last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2]
