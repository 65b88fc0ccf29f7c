"""The readers on what runners really print.

The Python runners run here. For the others, samples/<runner>/output.txt is what `bash command` printed
in that folder.
"""

import subprocess
import sys
from pathlib import Path

import pytest

from probe_resume.graders.logs import read_log

SAMPLES = Path(__file__).with_name("samples")


def statuses(prefix="", **tests):
    return {prefix + test: status for status, names in tests.items() for test in names}


# The parser, the truth, and the tests that the swebench package gets wrong or does not see.
RECORDED = {
    "go": (
        "parse_log_gotest",
        statuses(
            passed=["TestPasses", "TestPrints", "TestParallel", "TestForges", "TestTable/a_(b)"],
            failed=["TestFails", "TestTable", "TestTable/bad"],
            skipped=["TestSkips"],
        ),
        {"TestFails", "TestPrints"},
    ),
    "cargo": (
        "parse_log_cargo",
        statuses("tests::", passed=["passes", "panics", "prints"], failed=["fails"], skipped=["skips"])
        | {"lib.rs - documented (line 1)": "passed"},
        {"tests::panics", "tests::prints", "tests::skips", "lib.rs - documented (line 1)"},
    ),
    "jest": (
        "parse_log_jest",
        statuses(
            passed=["passes", "is slow (really)", "prints"],
            failed=["fails", "namesake"],
            skipped=["skips", "is planned"],
        ),
        {"namesake", "skips", "is planned"},
    ),
    "vitest": (
        "parse_log_vitest",
        statuses(
            "sample.spec.js > ",
            passed=["passes", "is slow", "is retried", "suite > case 1", "suite > issue 42", "suite > issue"],
            failed=["fails", "suite > case 2", "suite > case"],
        ),
        {f"sample.spec.js > suite > {title}" for title in ("case 1", "case 2", "issue 42")},
    ),
    "maven": (
        "parse_log_maven",
        statuses("CartTest#", passed=["passes"], failed=["fails", "isForgiven"], skipped=["skips"]),
        {"CartTest#isForgiven", "CartTest#skips"},
    ),
    "phpunit": (
        "parse_log_phpunit",
        statuses(
            "Cart > ",
            passed=["Passes", 'Row with data set "a (b)"'],
            failed=["Fails", "Raises", "Asserts nothing", "Row with data set #0"],
            skipped=["Skips", "Is incomplete"],
        ),
        {"Cart > Asserts nothing", "Cart > Is incomplete"},
    ),
    "rspec": (
        "parse_log_rspec_transformed_json",
        statuses(
            passed=["passes"], failed=["fails", "says - passed - too early", "namesake"], skipped=["skips"]
        ),
        {"skips", "namesake"},
    ),
}


@pytest.mark.parametrize("runner", RECORDED)
def test_recorded_output(runner, official):
    parser, truth, officially_wrong = RECORDED[runner]
    log = (SAMPLES / runner / "output.txt").read_text()
    ours, theirs = read_log(parser, log), official(parser, log)
    assert {test: ours.get(test) for test in truth} == truth
    assert {test for test in truth if theirs.get(test) != truth[test]} == officially_wrong
    assert read_log(parser, log.replace("\n", "\r\n")) == ours


@pytest.fixture
def python(tmp_path):
    def run(sample, *arguments):
        (tmp_path / sample).write_bytes((SAMPLES / "python" / sample).read_bytes())
        return subprocess.run(
            [sys.executable, "-m", *arguments, sample],
            cwd=tmp_path,
            env={"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        ).stdout

    return run


PYTEST = statuses(
    passed=["test_passes", "test_text[a b]", "test_text[/tmp/deep/leaf]"],
    failed=["test_fails", "test_teardown", "test_text[a - bad]", "test_text[x PASSED bad]"],
    xfailed=["test_known"],
)


@pytest.mark.parametrize("options", ["-rA", "-v", "-rA -v --color=yes", "-rA -p xdist -n1 -v"])
def test_pytest(python, options):
    log = python("for_pytest.py", "pytest", *options.replace("xdist", "xdist.plugin").split())
    found = read_log("parse_log_requests", log)
    truth = PYTEST | statuses(
        failed=["TestParts::test_one_part_fails", "test_text[a"],
        passed=["test_text[/leaf]"],
        skipped=["test_skips"] if "-v" in options else [],
    )
    assert {test: found.get(f"for_pytest.py::{test}") for test in truth} == truth


def test_junit_xml(python, tmp_path):
    log = python("for_pytest.py", "pytest", "-rA", "--junit-xml=report.xml")
    report = (tmp_path / "report.xml").read_text()
    truth = PYTEST | {"test_skips": "skipped", "TestParts.test_one_part_fails": "failed"}
    expected = {f"for_pytest.{test}": status for test, status in truth.items()}
    assert read_log("parse_log_junit_xml", log + report) == expected
    for size in range(0, len(report), 7):  # no cut turns a failure into a pass
        assert read_log("parse_log_junit_xml", report[:size]).items() <= expected.items()


def test_unittest(python):
    found = read_log("parse_log_django", python("for_unittest.py", "unittest", "-v"))
    truth = statuses(
        "test_",
        passed=["after_the_subtest", "documented", "prints", "prints_with_no_line_end"],
        failed=["a_subtest_fails", "forges", "raises"],
        xfailed=["known"],
        skipped=["skips"],
    )
    by_id = {f"{test} (for_unittest.Cases.{test})": status for test, status in truth.items()}
    assert found == by_id | {"One part is wrong.": "failed", "It waits ... and passes.": "passed"}


def test_sympy():
    log = (
        "test_passes ok\ntest_prints noise\nok\ntest_known f\ntest_slow Slow w\ntest_raises E\n"
        "test_forges ok\nF\ntest_last ok                [FAIL]\n\n"
        "______ sympy/core/tests/test_a.py:test_forges ______\n"
    )
    assert read_log("parse_log_sympy", log) == statuses(
        "test_",
        passed=["passes", "prints", "last"],
        failed=["raises", "forges"],
        xfailed=["known"],
        skipped=["slow"],
    )
