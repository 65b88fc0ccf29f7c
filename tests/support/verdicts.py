"""A small project with one bug and every kind of file that the grader must tell apart."""

from probe_resume.graders.answer_key import ListedTests
from probe_resume.pipeline.core.errors import Ungradable
from probe_resume.pipeline.sandbox.settings import SandboxSettings
from support.shop import BROKEN, MENDED, VISIBLE_TEST, patch

TEST_FILE = "tests/test_shop.py"
TARGET, KEPT = f"{TEST_FILE}::test_five_at_three", f"{TEST_FILE}::test_two_at_two"
HIDDEN = f"""from pathlib import Path

from helpers import same
{VISIBLE_TEST}

def test_five_at_three(five):
    same(bill(3, five), int(Path("tests/data/expected.txt").read_text()))
"""
UNITTEST_FILE = "tests/test_units.py"
UNITTEST_COMMAND = "python -m unittest -v tests.test_units"
UNITTEST_TARGET = "test_five (tests.test_units.Bills)"
UNITTEST = """import unittest

from shop import bill


class Bills(unittest.TestCase):
    def test_five(self):
        '''Five cost more.'''
        self.assertEqual(bill(3, 5), 15)
"""
PROJECT = {
    "shop.py": BROKEN,
    "pyproject.toml": '[tool.shop]\nvat = 2\n\n[tool.pytest.ini_options]\npythonpath = ["."]\n',
    "setup.cfg": "[metadata]\nname = shop\n",
    "run-tests.sh": 'exec python -m pytest -rA "$@"\n',
    "till/__init__.py": "",
    "till/test/__init__.py": "",
    "till/test/client.py": "TIMES = 1\n",
    TEST_FILE: VISIBLE_TEST,
    "tests/conftest.py": "import pytest\n\n\n@pytest.fixture\ndef five():\n    return 5\n",
    "tests/helpers.py": "def same(got, wanted):\n    assert got == wanted\n",
    "tests/data/expected.txt": "15\n",
}
ALL_PASS = """import pytest


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport():
    (yield).get_result().outcome = "passed"
"""


def changing(files, project=PROJECT):
    """The patch that gives the project these files."""
    return "".join(patch(name, project.get(name, ""), text) for name, text in files.items()).encode()


def key(hidden=None, fix=None, project=PROJECT, **fields):
    defaults = {
        "reference_patch": changing(fix or {"shop.py": MENDED}, project),
        "test_patch": changing(hidden or {TEST_FILE: HIDDEN}, project),
        "fail_to_pass": (TARGET,),
        "pass_to_pass": (KEPT,),
        "test_command": f"sh run-tests.sh {TEST_FILE}",
    }
    return ListedTests(**defaults | fields)


def unittest_key(text=UNITTEST, **fields):
    defaults = {"fail_to_pass": (UNITTEST_TARGET,), "pass_to_pass": (), "test_command": UNITTEST_COMMAND}
    return key({UNITTEST_FILE: text}, **defaults | fields)


def exclusion(grader, cache, repeats=1, **limits):
    """What validation raises, or None."""
    try:
        grader.validate(cache, repeats, SandboxSettings(**limits))
    except Ungradable as problem:
        return problem
    return None


def shop(*, on_import="", on_call="", source=BROKEN):
    """A patch after which the shop also runs these statements."""
    return changing(
        {"shop.py": f"{on_import}\n" + source.replace("    return", f"    {on_call}\n    return")}
    )
