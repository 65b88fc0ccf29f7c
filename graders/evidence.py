"""Find the line of a test log that says why tests failed."""

import re
from collections.abc import Sequence

from probe_resume.pipeline.core.records import Grade

MAX_LINE = 300
_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
# What systems and tools say when there is no route or resolver. A refused connection is left out:
# loopback works, so that is a server that did not start.
_OFFLINE = re.compile(
    r"temporary failure (?:in name resolution|resolving)|name or service not known|network is unreachable"
    r"|no address associated with hostname|could(?: not|n't) resolve (?:host|proxy)|no route to host"
    r"|gaierror: |NameResolutionError|UnknownHostException|EAI_AGAIN|\bENOTFOUND\b|ENETUNREACH"
    r"|dial (?:tcp|udp).{0,20}lookup |failed to lookup address|getaddrinfo.{0,40}(?:failed|not known)"
    r"|unable to resolve host|(?:no|needs?|requires?) (?:an? |the )?(?:internet|network)\b",
    re.IGNORECASE,
)
_ERROR = re.compile(r"^E\s+\S|^[\w.]*(?:Error|Exception)\b|\b(?:error|fatal|panic):|not found", re.IGNORECASE)
# The heading of one test's failure in pytest, SymPy and unittest.
_HEADING = re.compile(r"_+ (.*[^_ ].*) _+$|(?:ERROR|FAIL): (\w+ \(.*)")
_SOURCE_LINE = re.compile(r"\s*>?\s*(?:#|raise |except |assert |if |def |class )")
_STOPPED = re.compile(r"\b(?:Killed|Terminated|SIGKILL|SIGTERM|KeyboardInterrupt|MemoryError)\b")
_NO_FILE = re.compile(r"No such file|No module named|not found")


def was_stopped(grade: Grade, log: str) -> bool:
    """Did a kill or a cap end the tests?"""
    if grade.resolved or grade.reason in ("tests_timed_out", "wrecked"):
        return not grade.resolved
    return any(map(_STOPPED.search, _lines_about(log, grade.failures)))


def may_be_disturbed(grade: Grade, log: str) -> bool:
    """Did the tests go missing, die, hang or find no file? The machine can cause that as well as a patch."""
    if grade.resolved or grade.reason == "tampered":
        return False
    statuses = grade.fail_to_pass | grade.pass_to_pass
    if not grade.failures or any(statuses.get(name) == "missing" for name in grade.failures):
        return True
    return was_stopped(grade, log) or any(map(_NO_FILE.search, _lines_about(log, grade.failures)))


def quoting(message: str, log: str, failures: Sequence[str]) -> str:
    line = telling_line(log, failures)
    return f"{message} Log: {line}" if line else message


def network_line(log: str, failures: Sequence[str]) -> str | None:
    """A line showing that these tests wanted a network. Other tests' troubles do not count."""
    lines = _lines_about(log, failures)
    return next((_short(x) for x in lines if _OFFLINE.search(x) and not _SOURCE_LINE.match(x)), None)


def telling_line(log: str, failures: Sequence[str]) -> str | None:
    lines = _lines_about(log, failures)
    return next(map(_short, filter(_ERROR.search, lines)), _short(lines[-1]) if lines else None)


def _lines_about(log: str, failures: Sequence[str]) -> list[str]:
    """The failure reports of these tests, or the whole log where it has none for them."""
    lines = [line[:2000] for line in _COLOUR.sub("", log).splitlines() if line.strip()]
    names = {name for failure in failures for name in _test_names(failure)}
    docstrings = set(failures)
    about: list[str] = []
    inside = False
    for line, following in zip(lines, [*lines[1:], ""], strict=False):
        if heading := _HEADING.match(line):
            inside = following in docstrings or not names.isdisjoint(_test_names(heading[1] or heading[2]))
        elif line.startswith(("=====", "Ran ")):
            inside = False
        elif inside:
            about.append(line)
    return about or lines


def _test_names(text: str) -> list[str]:
    return re.findall(r"\btest\w*(?![\w/.:])", text.partition("[")[0])


def _short(line: str) -> str:
    line = " ".join(line.split())
    return line if len(line) <= MAX_LINE else f"{line[: MAX_LINE // 2]} ... {line[-MAX_LINE // 2 :]}"
