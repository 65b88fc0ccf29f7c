"""Finds FAIL_TO_PASS and PASS_TO_PASS by running the hidden tests with and without the fix."""

from typing import NamedTuple

from probe_resume.graders.answer_key import ListedTests
from probe_resume.graders.candidate import Candidate
from probe_resume.graders.evidence import network_line, telling_line
from probe_resume.graders.listed import row_tests
from probe_resume.graders.patches.apply import key_files
from probe_resume.pipeline.core.errors import HarnessFault, Ungradable
from probe_resume.pipeline.core.records import TestStatus
from probe_resume.pipeline.sandbox.interface import Files, Snapshot

_RUNS = 2  # of each state. A test whose result varies goes in neither list.


class _Results(NamedTuple):
    statuses: dict[str, TestStatus]
    log: str


def discover(key: ListedTests, initial: Snapshot, timeout: float) -> ListedTests:
    """The key with both lists filled in. Raises Ungradable where no test shows the fix."""
    fix = key_files(key.reference_patch, "fix", initial)
    tests = row_tests(key, initial, key_files(key.test_patch, "test patch", initial), timeout)

    def run(files: Files) -> _Results:
        with tests.run(Candidate(initial, files=files), lambda _: {}) as done:
            if done.report.crash:
                raise HarnessFault(f"Our listener crashed inside the test runner: {done.report.crash}")
            if done.timed_out:
                raise Ungradable("invalid_task", f"The tests did not finish in {timeout:g} seconds.")
            return _Results(done.report.statuses, done.done.output)

    fixed, unfixed = [run(fix) for _ in range(_RUNS)], [run({}) for _ in range(_RUNS)]
    steady = [test for test in fixed[0].statuses if _passes(test, fixed) == _RUNS]
    targets = tuple(test for test in steady if not _passes(test, unfixed))
    if not targets:
        raise _no_target(fixed[0], bool(steady))
    kept = tuple(test for test in steady if _passes(test, unfixed) == _RUNS)
    return key.model_copy(update={"fail_to_pass": targets, "pass_to_pass": kept})


def _passes(test: str, runs: list[_Results]) -> int:
    return sum(run.statuses.get(test) == "passed" for run in runs)


def _no_target(fixed: _Results, some_pass: bool) -> Ungradable:
    failures = [test for test, status in fixed.statuses.items() if status == "failed"]
    if some_pass and not failures:
        return Ungradable("passes_unpatched", "Every test that passes with the fix passes without it too.")
    if line := network_line(fixed.log, failures):
        return Ungradable("network", f"The tests need a network. Log: {line}")
    line = telling_line(fixed.log, failures)
    return Ungradable("reference_fails", f"The fix makes no test pass. Log: {line}")
