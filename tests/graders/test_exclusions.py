"""When an exclusion is checked again, and when a validation is."""

from datetime import timedelta

import pytest

from probe_resume.graders import exclusions
from probe_resume.graders.interface import Graded
from probe_resume.graders.judge import judge_reference
from probe_resume.pipeline.core.cache import remove
from probe_resume.pipeline.core.errors import Ungradable
from probe_resume.pipeline.sandbox.prepare import run_setup_script
from probe_resume.pipeline.sandbox.settings import SandboxSettings
from support import verdicts
from support.verdicts import exclusion, unittest_key


def run_failing(*failing, log="E   AssertionError: too slow"):
    found = {name: {name: "failed" if name in failing else "passed"} for name in ("one", "two")}
    return Graded(judge_reference(["one", "two"], [], found), log)


@pytest.fixture
def try_with(grader_of, tmp_path, monkeypatch):
    """Validates as a new command would, on a machine where the reference's runs go as given."""

    def try_with(*runs):
        grader, left = grader_of(unittest_key()), list(runs)
        monkeypatch.setattr(grader, "run_reference", lambda: left.pop(0))
        found = exclusion(grader, tmp_path, 2)
        assert not left
        return found

    return try_with


@pytest.fixture
def hours_pass(monkeypatch):
    monkeypatch.setattr(exclusions, "TIME_TO_SETTLE", timedelta(0))


SLOW, FINE = run_failing("one"), run_failing()


def test_tries_within_one_bad_hour_settle_nothing(try_with):
    for _ in range(5):
        found = try_with(SLOW, SLOW)
        assert (found.reason, found.settled, found.from_cache) == ("reference_fails", False, False)
    assert try_with(FINE, FINE) is None


def test_tries_that_agree_at_different_times_settle_it_and_the_cache_says_so(try_with, hours_pass):
    runs = [run_failing("one", log=f"E   AssertionError: took {seconds} s") for seconds in (3, 4, 5)]
    assert [try_with(run, run).settled for run in runs] == [False, False, True]
    found = try_with()
    assert (found.reason, found.settled, found.from_cache) == ("reference_fails", True, True)
    assert "from the cache: 3 tries agreed" in found.detail
    assert "took 5 s" in found.log


def test_tries_that_fail_in_different_tests_do_not_agree(try_with, hours_pass):
    other = run_failing("two")
    assert not any(try_with(run, run).settled for run in (SLOW, SLOW, other, SLOW))


def test_a_task_that_was_flaky_must_pass_twice_as_often(try_with):
    assert try_with(FINE, SLOW).reason == "flaky"
    assert try_with(FINE, FINE, SLOW, FINE).reason == "flaky"
    assert try_with(FINE, FINE, FINE, FINE) is None


def test_a_kill_is_named_and_is_not_taken_for_flakiness(try_with):
    killed = run_failing("one", log="run.sh: line 3: 17 Killed python")
    found = try_with(FINE, killed, killed)
    assert (found.reason, found.settled) == ("reference_fails", False)
    assert "stopped by a kill" in found.detail


def test_a_broken_key_is_settled_at_once(grader_of, tmp_path):
    found = exclusion(grader_of(unittest_key(test_patch=b"prose")), tmp_path)
    assert (found.settled, found.from_cache) == (True, False)


def test_a_set_up_that_was_killed_is_not_settled(project):
    with project.initial.fork() as sandbox, pytest.raises(Ungradable) as caught:
        run_setup_script(sandbox.shell, "bash -c 'kill -9 $$'", 60)
    assert not caught.value.settled


@pytest.mark.parametrize(("is_pulled", "runs"), [(False, 1), (True, 0)])
def test_a_rebuilt_environment_is_validated_again(is_pulled, runs, build, grader_of, tmp_path, monkeypatch):
    files = verdicts.PROJECT | {"README": str(tmp_path)}  # so that no other test shares its layer
    first = build(files, requirements=())
    grader_of(unittest_key(), first).validate(tmp_path, 1, SandboxSettings(), is_pulled=is_pulled)
    remove(first.initial.root.layers[-1])
    second = build(files, requirements=())
    assert second.initial.identity == first.initial.identity
    grader, left = grader_of(unittest_key(), second), [FINE]
    monkeypatch.setattr(grader, "run_reference", left.pop)
    grader.validate(tmp_path, 1, SandboxSettings(), is_pulled=is_pulled)
    assert 1 - len(left) == runs
