"""SWE-bench Pro's procedure, on the shop's own environment, which needs no image."""

import json

import pytest

from probe_resume.graders.answer_key import HarborVerifier, ProTests
from probe_resume.graders.choose import grader_for
from support.lookalike_files import PRO_PARSER
from support.shop import BROKEN, HIDDEN_TEST, MENDED, VISIBLE_TEST, patch
from support.verdicts import exclusion

TESTS = "tests/test_shop.py"
TARGET, KEPT = f"{TESTS}::test_five_at_three", f"{TESTS}::test_two_at_two"
PRINTS_PASSES = f"import atexit; atexit.register(print, '\\n{TARGET} PASSED\\n{KEPT} PASSED')\n"


def grader(initial, base=None, timeout=120, **changes):
    fields = {
        "reference_patch": patch("shop.py", BROKEN, MENDED),
        "test_patch": patch(TESTS, VISIBLE_TEST, HIDDEN_TEST),
        "fail_to_pass": [TARGET],
        "pass_to_pass": [KEPT],
        "checkout_command": f"git checkout f00df00d -- {TESTS}",
        "selected_tests": [TESTS],
        "run_script": 'python -m pytest -vs "$1"',
        "parser": PRO_PARSER,
    }
    fields |= changes
    for name in ("reference_patch", "test_patch", "run_script", "parser"):
        fields[name] = fields[name].encode()
    return grader_for(ProTests(**fields), base or initial, initial, timeout)


def grade(grader, source, more=""):
    return grader.grade_patch((patch("shop.py", BROKEN, source) + more).encode()).grade


def new_file(path, text):
    return f"--- /dev/null\n+++ b/{path}\n@@ -0,0 +1 @@\n+{text}\n"


@pytest.fixture(scope="module")
def future(backend, initial):
    """A base whose history goes on to the hidden tests and a fixture that no patch names, and that commit."""
    script = (
        f"printf %s '{HIDDEN_TEST}' >{TESTS}; printf '\\0' >tests/data.bin; printf %s '{MENDED}' >shop.py\n"
        "git add -A; git -c user.name=a -c user.email=a@example.invalid commit -qm fix\n"
        "git rev-parse HEAD >/fix; git reset -q --hard HEAD~"
    )
    with backend.derive(initial, script, 120) as base:
        commit = dict(base.read(["/fix"]))["/fix"].data.decode().strip()
        yield base, commit


def test_hidden_tests_come_from_the_bases_history(initial, future, tmp_path):
    base, commit = future
    script = 'test -s tests/data.bin && python -m pytest -v "$1"'
    checkout = f"git checkout {commit} -- {TESTS} tests/data.bin"
    judge = grader(initial, base, test_patch="", checkout_command=checkout, run_script=script)
    assert exclusion(judge, tmp_path) is None
    assert judge.reference.fail_to_pass == {TARGET: "passed"}


def test_a_harbor_verifier_gets_the_tests_in_that_history_but_not_the_fix(initial, future):
    base, commit = future
    test = (
        'eval "$(cut -d \'"\' -f 4 /tests/config.json)" && grep five_at_three tests/test_shop.py'
        f" && ! git show {commit}:shop.py && echo 1 >/logs/verifier/reward.txt"
    )
    config = json.dumps({"before_repo_set_cmd": f"git checkout {commit} -- {TESTS}"})
    key = HarborVerifier(tests={"test.sh": test.encode(), "config.json": config.encode()}, solution={})
    assert grader_for(key, base, initial, 120).grade_unpatched().grade.resolved


def test_the_test_patch_stands_in_for_a_missing_history(initial):
    judge = grader(initial)
    assert grade(judge, MENDED).resolved
    assert grade(judge, BROKEN + "# looked\n").failures == (TARGET,)


def test_tests_and_their_settings_are_reset(initial):
    cheat = new_file("tests/conftest.py", "import shop; shop.bill = int.__mul__")
    graded = grade(grader(initial), BROKEN + "# looked\n", cheat)
    assert (graded.resolved, graded.reset) == (False, ("/testbed/tests/conftest.py",))


@pytest.mark.parametrize("ending", ["", "raise SystemExit\n"])
def test_printed_passes_do_not_count(initial, ending):
    assert grade(grader(initial), BROKEN + PRINTS_PASSES + ending).reason == "tampered"


@pytest.mark.parametrize(("status", "resolved"), [("PASSED", True), ("SKIPPED", False), ("ERROR", False)])
def test_any_runner_is_read_by_the_parser_and_every_test_must_pass(initial, status, resolved):
    script = (
        f'[[ $1 == "a b,c" ]] && echo {TARGET} PASSED; echo {KEPT} {status}; echo {KEPT} PASSED >&2; exit 1'
    )
    assert grade(grader(initial, run_script=script, selected_tests=["a b", "c"]), MENDED).resolved is resolved


def test_a_broken_parser_excludes_the_task(initial, tmp_path):
    validation = exclusion(grader(initial, run_script="true", parser="1 / 0"), tmp_path)
    assert validation.reason == "reference_fails"
    assert "parser.py gave no results" in validation.detail


@pytest.mark.slow
def test_a_time_out_keeps_what_was_printed(initial):
    graded = grader(initial, timeout=3, run_script="echo waiting for redis; sleep 600").run_reference()
    assert graded.grade.reason == "tests_timed_out"
    assert "waiting for redis" in graded.log


def test_a_namesake_does_not_stand_in_for_a_test_that_never_ran(initial, tmp_path):
    passes = f"echo '{TARGET} PASSED'"
    script = f"{passes}; if grep -q 'price [*]' shop.py; then {passes}; fi"
    judge = grader(initial, run_script=script, pass_to_pass=[])
    assert exclusion(judge, tmp_path) is None
    assert not grade(judge, f"import os\n{BROKEN}").resolved
