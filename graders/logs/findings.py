"""What every reader gives, and how several findings about one id become one status."""

from collections.abc import Callable, Iterable, Iterator

from probe_resume.pipeline.core.records import TestStatus

Finding = tuple[str, TestStatus]
Reader = Callable[[list[str]], Iterator[Finding]]  # takes lines without colours or line ends

# A failure stands whatever else is printed. A namesake that was skipped hides no test that ran.
_WEAKEST_FIRST: tuple[TestStatus, ...] = ("missing", "skipped", "xfailed", "passed", "failed")


def one_status(statuses: Iterable[TestStatus]) -> TestStatus:
    return max(statuses, key=_WEAKEST_FIRST.index, default="missing")


def settle(findings: Iterable[Finding]) -> dict[str, TestStatus]:
    statuses: dict[str, TestStatus] = {}
    for test, status in findings:
        statuses[test] = one_status([status, statuses.get(test, status)])
    return statuses
