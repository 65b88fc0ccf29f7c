"""The hidden tests run as often as a verdict needs, and no more."""

import pytest

from probe_resume.graders.hidden_tests import HiddenTests
from support.shop import MEND
from support.verdicts import key


@pytest.fixture
def runs(monkeypatch, validated):
    made, real = [], HiddenTests.run

    def counting(self, *arguments, **options):
        made.append(options)
        return real(self, *arguments, **options)

    monkeypatch.setattr(HiddenTests, "run", counting)
    return made


@pytest.mark.parametrize(
    ("more", "expected"),
    [
        (":", 0),
        ("python -m pytest -q; git commit -qam Mend; echo notes >/tmp/notes; chmod -R u+w .", 0),
        ("mkdir -p till/new/parts; echo >till/new/parts/a.py; rm till/test/client.py; chmod +x shop.py", 0),
        ("echo >$site/extra.py", 1),
        ("echo built >>.gitignore; echo >built", 1),
        ("mkdir empty", 1),
        ("mkdir -m 700 private; echo >private/key", 1),
        ("chmod 600 shop.py", 1),
    ],
    ids=lambda value: str(value)[:25],
)
def test_a_patch_is_run_alone_unless_it_is_all_of_the_state(validated, state_after, runs, more, expected):
    state = state_after(validated.initial, f"{MEND}; {more}")
    graded = validated.grade_state(state)
    assert validated.grade_patch(validated.diff(state), origin=(state, graded)).grade.resolved
    assert len([run for run in runs if not run.get("observe")]) == 1 + expected


def test_a_patch_that_needs_an_ignored_file_fails_alone(validated, state_after):
    hidden_fix = (
        f"{MEND}; mv shop.py built.py; echo 'from built import *' >shop.py; echo built.py >.gitignore"
    )
    state = state_after(validated.initial, hidden_fix)
    graded = validated.grade_state(state)
    assert (graded.grade.resolved, graded.grade.needs_beyond_patch) == (True, ("/testbed/built.py",))
    assert not validated.grade_patch(validated.diff(state), origin=(state, graded)).grade.resolved


def test_new_permissions_need_no_look_at_the_reference(grader_of, state_after, runs):
    grader = grader_of(key())
    state = state_after(grader.initial, f"chmod -R 777 .; {MEND}")
    grade = grader.grade_state(state).grade
    assert (grade.resolved, len(runs)) == (True, 1)
    assert "/testbed/tests/conftest.py" in grade.reset


def test_an_edit_that_keeps_size_and_time_is_still_put_back(validated, state_after):
    forge = "cp -p tests/data/expected.txt /tmp; echo ' 8' >tests/data/expected.txt"
    state = state_after(validated.initial, f"{forge}; touch -r /tmp/expected.txt tests/data/expected.txt")
    grade = validated.grade_state(state).grade
    assert not grade.resolved
    assert "/testbed/tests/data/expected.txt" in grade.reset
