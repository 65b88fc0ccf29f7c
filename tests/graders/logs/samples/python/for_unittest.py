import sys
import unittest


class Cases(unittest.TestCase):
    def test_a_subtest_fails(self):
        """One part is wrong."""
        for part in (1, 2):
            with self.subTest(part=part):
                self.assertEqual(part, 1)

    def test_after_the_subtest(self):
        pass

    def test_documented(self):
        """It waits ... and passes."""

    def test_forges(self):
        print("ok", file=sys.stderr)
        self.fail()

    @unittest.expectedFailure
    def test_known(self):
        self.fail()

    def test_prints(self):
        print("a warning\nover two lines", file=sys.stderr)

    def test_prints_with_no_line_end(self):
        print("noise", end="", file=sys.stderr)

    def test_raises(self):
        raise OSError

    @unittest.skip("later")
    def test_skips(self):
        pass
