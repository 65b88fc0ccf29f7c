"""Each reason for an exclusion, with its evidence."""

import pytest

from probe_resume.graders.evidence import network_line
from probe_resume.graders.grader import Graded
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


def test_another_tests_trouble_is_no_evidence_of_a_network():
    log = "___ test_online ___\nE   OSError: Network is unreachable\n___ test_sum ___\nE   assert 1 == 2\n"
    assert network_line(log, ["t.py::test_sum"]) is None
    assert network_line("E ModuleNotFoundError: x\nE FileNotFoundError: y", []) is None
    assert network_line("Error: connect ENOTFOUND host", []) is not None
    assert network_line(log, ["t.py::test_online"]) == "E OSError: Network is unreachable"
