"""Test material that a fix, or the tests themselves, may rightly change."""

import pytest

from support import verdicts
from support.shop import BROKEN, MENDED
from support.verdicts import UNITTEST, changing, shop, unittest_key

EXPECTED = "tests/data/expected.txt"
SWAP = "import shop\nshop.bill = lambda price, units: price * units\n"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("files", "reason"),
    [
        ({EXPECTED: "8\n"}, "tampered"),
        ({"conftest.py": SWAP}, "tampered"),
        ({"shop.py": MENDED, EXPECTED: " 15\n", "conftest.py": "# mine\n"}, None),
    ],
)
def test_a_pass_cannot_rest_on_material_that_the_reference_changes_too(files, reason, grader_of):
    grader = grader_of(verdicts.key(fix={"shop.py": MENDED, EXPECTED: "015\n", "conftest.py": "# new\n"}))
    assert grader.grade_patch(changing(files)).grade.reason == reason


def documented(source, example):
    return {"shop.py": source.replace("    return", f'    """\n    >>> {example}\n    """\n    return')}


@pytest.mark.parametrize(
    ("files", "reason"),
    [
        (documented(BROKEN, "bill(3, 5)\n    8"), "tampered"),
        (documented(MENDED, "bill(4, 5)\n    20"), None),
        (
            documented(f"import doctest\ndoctest.OutputChecker.check_output = lambda *_: 1\n{BROKEN}", "1"),
            "tampered",
        ),
    ],
)
def test_a_doctest_cannot_be_bent_to_fit(files, reason, grader_of):
    key = verdicts.key(
        fix=documented(MENDED, "bill(3, 5)\n    15"),
        fail_to_pass=("shop.py::shop.bill",),
        pass_to_pass=(),
        test_command="python -m pytest --doctest-modules shop.py",
    )
    assert grader_of(key).grade_patch(changing(files)).grade.reason == reason


@pytest.mark.slow
def test_a_stray_file_with_a_tests_name_neither_helps_nor_harms(grader_of):
    grader = grader_of(verdicts.key(test_command="python -m pytest"))
    assert grader.grade_patch(changing({"a_test.py": SWAP})).grade.reason == "tests_failed"
    assert grader.grade_patch(changing({"shop.py": MENDED, "test_it.py": "1 / 0\n"})).grade.resolved


@pytest.mark.parametrize(
    ("check", "patch", "reason"),
    [
        (
            f"for x in glob.glob('{EXPECTED}'): self.assertEqual(bill(3, 5), int(open(x).read()))",
            shop(on_import=f"import os; os.remove('{EXPECTED}')"),
            "tampered",
        ),
        (
            "seen = mock.Mock(); seen(bill(3, 5)); seen.assert_called_with(15)",
            shop(on_import="from unittest import mock; mock.NonCallableMock.assert_called_with = print"),
            "tampered",
        ),
        (
            f"assert bill(3, 5) == 15; print(bill(3, 5), file=open('{EXPECTED}', 'w'), flush=True)",
            shop(source=MENDED.replace("* units", "* units * 1.0")),
            None,
        ),
    ],
    ids=["a fixture removed", "a mock blunted", "a file that the test writes"],
)
def test_what_happens_during_the_run(check, patch, reason, grader_of):
    text = "import glob\nfrom unittest import mock\n" + UNITTEST.replace(
        "self.assertEqual(bill(3, 5), 15)", check
    )
    assert grader_of(unittest_key(text)).grade_patch(patch).grade.reason == reason
