"""Verdicts on projects that real Go, Cargo, Jest and Vitest test."""

import pytest

from support.runners import CARGO, GO, JEST, VITEST


@pytest.mark.parametrize("project", [GO, CARGO, JEST, VITEST], ids=lambda project: project.log_parser)
def test_the_fix_is_resolved(project, runner_grader):
    grade = runner_grader(project).grade_patch(project.patch(project.fix)).grade
    assert grade.resolved
    assert grade.fail_to_pass == dict.fromkeys(project.fail_to_pass, "passed")
