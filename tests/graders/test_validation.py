"""Each reason for an exclusion, with its evidence."""

import pytest

from probe_resume.graders.evidence import network_line
from probe_resume.graders.interface import Graded
from probe_resume.graders.judge import judge_reference
from probe_resume.pipeline.core.errors import Ungradable
from support import verdicts
from support.verdicts import UNITTEST, UNITTEST_TARGET, exclusion, unittest_key

OFFLINE = "        raise OSError(101, 'Network is unreachable')\n"


@pytest.mark.parametrize(
    ("key", "reason", "evidence"),
    [
        (unittest_key(UNITTEST + OFFLINE), "network", "[Errno 101] Network is unreachable"),
        (unittest_key(UNITTEST.replace("15", "16")), "reference_fails", "15 != 16"),
        (unittest_key(fail_to_pass=("test_none (a.B)",)), "reference_fails", "test_none"),
        (unittest_key(UNITTEST.replace("3, 5), 15", "2, 2), 4")), "passes_unpatched", UNITTEST_TARGET),
        (unittest_key(reference_patch=b"prose"), "invalid_task", "reference patch does not apply"),
        (unittest_key(test_patch=b"prose"), "invalid_task", "test patch does not apply"),
    ],
)
def test_an_exclusion_has_its_reason_and_evidence(key, reason, evidence, grader_of, tmp_path):
    validation = exclusion(grader_of(key), tmp_path)
    assert validation.reason == reason
    assert evidence in validation.detail


def test_a_task_with_no_target_is_invalid(grader_of):
    with pytest.raises(Ungradable, match="names no test"):
        grader_of(verdicts.key(fail_to_pass=("[100%]",)))


@pytest.mark.parametrize("second", ["failed", "skipped"])
def test_a_reference_whose_result_varies_is_flaky(second, grader_of, tmp_path, monkeypatch):
    """Forks share nothing, so no real test can be made to fail on just its second run."""
    grader = grader_of(unittest_key())
    runs = [Graded(judge_reference(["t"], [], {"t": {"t": status}})) for status in (second, "passed")]
    monkeypatch.setattr(grader, "run_reference", runs.pop)
    assert exclusion(grader, tmp_path, 2).reason == "flaky"


def test_validation_is_cached_by_the_keys_content(grader_of, tmp_path, monkeypatch):
    first = grader_of(unittest_key())
    assert exclusion(first, tmp_path) is None
    same, other = grader_of(unittest_key()), grader_of(unittest_key(UNITTEST.replace("15", "16")))
    monkeypatch.setattr(same, "run_reference", pytest.fail)
    assert first.reference.resolved
    assert (exclusion(same, tmp_path), same.reference) == (None, first.reference)
    assert exclusion(other, tmp_path).reason == "reference_fails"


OFFLINE_TESTS = "".join(f"___ test_online[{n}] ___\nE   OSError: Network is unreachable\n" for n in range(20))
ONLINE = [f"t.py::test_online[{n}]" for n in range(20)]
NO_YAML = "___ ERROR collecting u.py ___\nTraceback:\nE   ModuleNotFoundError: No module named 'yaml'\n"
WRONG = "___ test_sum ___\n    note = 'needs the network'\nE   assert 1 == 2\n"
PIP = "WARNING: Retrying after 'Temporary failure in name resolution': /simple/%s/\n"


@pytest.mark.parametrize(
    ("log", "failures", "is_network"),
    [
        (OFFLINE_TESTS + WRONG, ONLINE[:1], True),
        (OFFLINE_TESTS + WRONG, [*ONLINE, "t.py::test_sum"], True),
        (OFFLINE_TESTS + WRONG, ["t.py::test_sum"], False),
        (OFFLINE_TESTS + NO_YAML, ["u.py::test_it"], False),
        (OFFLINE_TESTS + NO_YAML, [*ONLINE[:2], "u.py::test_it"], False),
        (OFFLINE_TESTS, ["u.py::test_that_never_ran"], False),
        (PIP % "pyyaml" + NO_YAML, ["u.py::test_it"], True),
        (PIP % "wheel" + NO_YAML, ["u.py::test_it"], False),
        (PIP % "wheel" + WRONG, [], False),
        (
            "=== RUN   TestA\n  dial tcp: lookup x\n=== RUN   TestB\n  got 1\n--- FAIL: TestB (0s)",
            ["TestB"],
            False,
        ),
        ("Error: connect ENOTFOUND host", [], True),
    ],
)
def test_the_network_is_blamed_only_for_the_listed_tests_own_failures(log, failures, is_network):
    assert bool(network_line(log, failures)) == is_network


def test_an_exclusion_keeps_its_log_and_quotes_the_last_cause(grader_of, tmp_path):
    text = "try:\n    import fast\nexcept ImportError:\n    import slow\n" + UNITTEST
    problem = exclusion(grader_of(unittest_key(text)), tmp_path)
    assert problem.detail.endswith("Log: ModuleNotFoundError: No module named 'slow'")
    assert "Traceback" in problem.log
