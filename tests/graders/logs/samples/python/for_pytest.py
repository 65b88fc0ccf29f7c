import unittest

import pytest


@pytest.fixture
def breaks_afterwards():
    yield
    raise OSError("in teardown")


def test_passes():
    pass


def test_fails():
    print("\nPASSED for_pytest.py::test_fails")
    raise AssertionError("one - two")


def test_teardown(breaks_afterwards):
    pass


@pytest.mark.xfail(reason="known - old")
def test_known():
    raise AssertionError


@pytest.mark.skip(reason="later")
def test_skips():
    pass


@pytest.mark.parametrize("text", ["a b", "a - bad", "x PASSED bad", "/tmp/deep/leaf"])
def test_text(text):
    assert "bad" not in text


class TestParts(unittest.TestCase):
    def test_one_part_fails(self):
        for part in (1, 2):
            with self.subTest(part=part):
                self.assertEqual(part, 1)
