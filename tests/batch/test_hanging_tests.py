"""How long the hidden tests may take. The grader here only records the limits that it is given."""

import pytest

from probe_resume.graders.grader import Graded
from probe_resume.pipeline.batch.workshop import ReadyTask
from probe_resume.pipeline.core.records import Grade


class Stopwatch:
    timeout = 1800

    def __init__(self, reference_now):
        self.grade_reference = lambda: Graded(Grade(resolved=True, seconds=reference_now))


@pytest.mark.parametrize(
    ("validated", "now", "fixed", "limits"),
    [
        (1, 1, False, [60]),
        (10, 11, False, [200]),
        (1, 30, False, [60, 600]),  # the machine has become busy
        (500, 500, False, [1800]),
        (1, 1, True, [1800]),
        (None, 1, False, [1800]),
    ],
)
def test_the_limit_follows_the_reference(validated, now, fixed, limits):
    given = []

    def hang(grader, _):
        given.append(grader.timeout)
        return Graded(Grade(resolved=False, reason="tests_timed_out"))

    reference = Grade(resolved=True, seconds=validated) if validated else None
    ReadyTask("local", Stopwatch(now), reference, fixed).grade(hang)
    assert given == limits
