"""Finds FAIL_TO_PASS and PASS_TO_PASS by running the hidden tests with and without the fix."""

from probe_resume.graders.answer_key import ListedTests
from probe_resume.graders.candidate import Candidate
from probe_resume.graders.evidence import network_line, telling_line
from probe_resume.graders.hidden_tests import HiddenTests, Run
from probe_resume.graders.patches.apply import key_files
from probe_resume.pipeline.core.errors import Ungradable
from probe_resume.pipeline.sandbox.interface import Snapshot

_RUNS = 2  # of each state. A test whose result varies goes in neither list.


def discover(key: ListedTests, initial: Snapshot, timeout: float) -> ListedTests:
    """The key with both lists filled in. Raises Ungradable where no test shows the fix."""
    fix = key_files(key.reference_patch, "fix", initial)
    tests = HiddenTests(
        key, initial, key_files(key.test_patch, "test patch", initial), fix, timeout, listen=True
    )
    fixed = [tests.run(Candidate(initial, files=fix)) for _ in range(_RUNS)]
    unfixed = [tests.run(Candidate(initial)) for _ in range(_RUNS)]
    if any(run.timed_out for run in (*fixed, *unfixed)):
        raise Ungradable("invalid_task", f"The tests did not finish in {timeout:g} seconds.")
    steady = [test for test in fixed[0].heard.statuses if _passes(test, fixed) == _RUNS]
    targets = tuple(test for test in steady if not _passes(test, unfixed))
    if not targets:
        raise _no_target(fixed[0], bool(steady))
    kept = tuple(test for test in steady if _passes(test, unfixed) == _RUNS)
    return key.model_copy(update={"fail_to_pass": targets, "pass_to_pass": kept})


def _passes(test: str, runs: list[Run]) -> int:
    return sum(run.heard.statuses.get(test) == "passed" for run in runs)


def _no_target(fixed: Run, some_pass: bool) -> Ungradable:
    failures = [test for test, status in fixed.heard.statuses.items() if status == "failed"]
    if some_pass and not failures:
        return Ungradable("passes_unpatched", "Every test that passes with the fix passes without it too.")
    if line := network_line(fixed.log, failures):
        return Ungradable("network", f"The tests need a network. Log: {line}")
    line = telling_line(fixed.log, failures)
    return Ungradable("reference_fails", f"The fix makes no test pass. Log: {line}")
