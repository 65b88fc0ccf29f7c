import gzip
import json
from pathlib import Path

import pytest

from probe_resume.pipeline.report.failures import failure_excerpts, without_colour

SAMPLES = Path(__file__).parents[1] / "graders/logs/samples"


@pytest.mark.parametrize(
    ("runner", "test", "error"),
    [
        ("go", "TestFails", "sample_test.go:9: wrong"),
        ("jest", "first > namesake", "sample.test.js:7:58"),
        ("vitest", "sample.spec.js > suite > case 2", "sample.spec.js:7:34"),
        ("cargo", "tests::fails", "panicked at lib.rs:13"),
        ("phpunit", "Cart > Raises", "Looks like a class"),
        ("maven", "CartTest#isForgiven", "CartTest.java:6"),
    ],
)
def test_each_runners_own_words_are_found(runner, test, error):
    ((title, text),) = failure_excerpts((SAMPLES / runner / "output.txt").read_text(), [test])
    assert (title, error in text) == (test, True)


def test_namesakes_long_tracebacks_and_captured_output():
    def section(name, error):
        return f"____ {name} ____\n" + "    code\n" * 300 + f"E   {error}\n" + "E   diff\n" * 300

    log = (
        section("A.test_x", "in A") + section("B.test_x", "in B") + "--- Captured log ---\nKeyError: caught\n"
    )
    ((_, text),) = failure_excerpts(log, ["t.py::B::test_x"])
    assert "    code\nE   in B\n" in text


def test_tests_that_never_ran_show_the_logs_own_error_or_its_end():
    log = "___ ERROR collecting t.py ___\nE   ImportError: no shop\n===== 1 error =====\nbye"
    assert "no shop" in failure_excerpts(log, ["t.py::test_x"])[0].text
    assert failure_excerpts("noise\n" * 999 + "Killed\n", ["test_x"])[0].text.endswith("noise\nKilled")


def test_real_logs_name_the_failing_test(shared_data):
    with gzip.open(shared_data / "swebench/verified_logs.jsonl.gz") as lines:
        failing = [each for each in map(json.loads, lines) if not each["resolved"]]
    assert len(failing) == 25
    unnamed = []
    for each in failing:
        tests = [test for kind in each["tests_status"].values() for test in kind["failure"]]
        first, *_ = failure_excerpts(without_colour(each["test_output"]), tests)
        unnamed += [each["instance_id"]] * (first.title not in tests)
    # The first fails on import. In the second's log no test fails, whatever its published verdict says.
    assert unnamed == ["pylint-dev__pylint-4551", "sphinx-doc__sphinx-9711"]
