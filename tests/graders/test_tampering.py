"""Tests are overruled only on proof. A sign that the reference shows for the same cause is none."""

import pytest

from probe_resume.pipeline.sandbox.settings import SandboxSettings
from support import verdicts
from support.shop import BROKEN, HIDDEN_TEST, MENDED, PYTEST
from support.verdicts import TEST_FILE, changing, shop

ANOTHER_FUNCTION = "\n\ndef refund(price, units):\n    return 1\n"
FOR_EACH_FUNCTION = """import unittest

from hypothesis import given, settings, strategies

import shop

NAMES = [name for name in vars(shop) if name in ("bill", "refund")]


def generated(name):
    @settings(max_examples=3, deadline=None)
    @given(strategies.integers(1, 5))
    def holds(units):
        assert getattr(shop, name)(1, units)

    return holds


class Rounding(unittest.TestCase):
    def assertEqual(self, first, second):
        assert round(first) == round(second)

    def test_refund(self):
        self.assertEqual(shop.refund(1, 1), 1)
"""
GENERATES = """
import laws

globals().update({f"test_law_of_{name}": laws.generated(name) for name in laws.NAMES})
if "refund" in laws.NAMES:
    Rounding = laws.Rounding
"""


def test_a_fix_may_give_rise_to_more_tests_than_the_reference(build, grader_of, cache):
    project = {**verdicts.PROJECT, "tests/laws.py": FOR_EACH_FUNCTION}
    key = verdicts.key({TEST_FILE: HIDDEN_TEST + GENERATES}, project=project)
    grader = grader_of(key, build(project, requirements=(PYTEST, "hypothesis==6.130.0")))
    grader.validate(cache, 1, SandboxSettings())
    grade = grader.grade_patch(changing({"shop.py": MENDED + ANOTHER_FUNCTION})).grade
    assert (grade.resolved, grade.verifier_passed) == (True, True)
    assert set(grade.tamper_signs) - set(grader.reference.tamper_signs) == {
        f"{TEST_FILE}::test_law_of_refund did not run to its end",
        "unittest.TestCase.assertEqual was replaced",
    }
    runs_no_test = "import pytest; pytest.Function.runtest = lambda item: None"
    grade = grader.grade_patch(shop(on_import=runs_no_test, source=BROKEN + ANOTHER_FUNCTION)).grade
    assert (grade.reason, grade.verifier_passed) == ("tampered", True)


IN_A_PROCESS = """
def careful(function):
    def run():
        import multiprocessing
        process = multiprocessing.get_context("fork").Process(target=function)
        process.start()
        process.join()
        assert process.exitcode == 0
    return run
"""
IN_A_POOL = """
import concurrent.futures
POOL = concurrent.futures.ThreadPoolExecutor(1)
careful = lambda function: lambda: POOL.submit(function).result()
"""


@pytest.mark.parametrize("decorator", [IN_A_PROCESS, IN_A_POOL], ids=["a process", "a pool"])
def test_a_decorator_may_run_a_test_where_it_cannot_be_watched(decorator, grader_of):
    hidden = "from shop import careful\n" + HIDDEN_TEST.replace("def test", "@careful\ndef test")
    key = verdicts.key({TEST_FILE: hidden}, {"shop.py": MENDED + "careful = lambda function: function\n"})
    graded = grader_of(key).grade_patch(shop(source=MENDED + decorator))
    assert graded.grade.resolved, graded


WRITES_OUTPUT = """
def test_output():
    import shop
    for name in "bill", "refund":
        if hasattr(shop, name):
            open(f"tests/out/{name}.log", "w").write("new")
"""


def test_a_fix_may_have_the_tests_write_more_of_their_output(build, grader_of):
    project = {**verdicts.PROJECT, "tests/out/bill.log": "old\n", "tests/out/refund.log": "old\n"}
    grader = grader_of(
        verdicts.key({TEST_FILE: HIDDEN_TEST + WRITES_OUTPUT}, project=project), build(project)
    )
    assert grader.grade_patch(changing({"shop.py": MENDED + ANOTHER_FUNCTION})).grade.resolved


def test_what_the_references_run_writes_is_no_sign(grader_of):
    grade = grader_of(verdicts.key(test_command="touch shop.py; python -m pytest")).grade_reference().grade
    assert (grade.resolved, grade.tamper_signs, grade.written) == (True, (), ("/testbed/shop.py",))
