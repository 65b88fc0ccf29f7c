"""Verdicts and mined tasks on projects that real Go, Cargo, Jest and Vitest test."""

import json
from dataclasses import replace

import pytest

from support.runners import (
    CARGO,
    GO,
    GO_SOURCE,
    GO_TESTS,
    JEST,
    JEST_SOURCE,
    RUST_SOURCE,
    VITEST,
    commit,
    go_test,
    js_test,
    rust_test,
)

GO_WALL = {
    "wall/wall.go": GO_SOURCE.replace("floor", "wall"),
    "wall/wall_test.go": GO_TESTS.replace("floor", "wall") + go_test("TestOblong", "Area(3, 5) > 0"),
}
JEST_WALL = {"wall.test.js": js_test("square", "4", 4) + js_test("oblong", "15", 15)}
WITH_NAMESAKES = {
    "a package that does not build": (
        replace(GO, files=GO.files | GO_WALL),
        {"floor/floor.go": GO_SOURCE.replace("+ height", "* hieght")},
    ),
    "a file that does not load": (
        replace(JEST, files=JEST.files | JEST_WALL),
        {"floor.js": JEST_SOURCE.replace("+ height", "* * height")},
    ),
    "a test binary that dies": (
        replace(
            CARGO,
            files=CARGO.files | {"tests/wall.rs": rust_test("square", "true") + rust_test("oblong", "true")},
        ),
        {"src/lib.rs": RUST_SOURCE.replace("width + height", "std::process::abort()")},
    ),
}


@pytest.mark.parametrize("case", WITH_NAMESAKES)
def test_a_namesake_does_not_stand_in_for_a_test_that_never_ran(case, runner_grader):
    project, broken = WITH_NAMESAKES[case]
    grader = runner_grader(project)
    grade = grader.grade_patch(project.patch(broken)).grade
    assert (grade.resolved, grade.fail_to_pass) == (False, dict.fromkeys(project.fail_to_pass, "missing"))
    assert grader.grade_patch(project.patch(project.fix)).grade.resolved


def test_nor_does_it_without_validation(runner_grader):
    project, broken = WITH_NAMESAKES["a package that does not build"]
    grader = runner_grader(project, repeats=0)
    assert not grader.grade_patch(project.patch(broken)).grade.resolved
    assert grader.grade_patch(project.patch(project.fix)).grade.resolved


def example(condition):
    return f"/// ```\n/// assert!({condition});\n/// ```\n"


EXAMPLE = example("rooms::area(2, 2) == 4")
RUST_FIX = CARGO.fix["src/lib.rs"]
DOCUMENTED = replace(
    CARGO,
    files=CARGO.files | {"src/lib.rs": EXAMPLE + RUST_SOURCE},
    fix={"src/lib.rs": EXAMPLE + example("rooms::area(3, 4) == 12") + RUST_FIX},
    pass_to_pass=("square", "src/lib.rs - area (line 1)"),
)


def test_a_doctest_may_move_and_the_references_new_one_is_not_needed(runner_grader):
    moved = {"src/lib.rs": f"/// A floor's area.\n///\n{EXAMPLE}{RUST_FIX}"}
    assert runner_grader(DOCUMENTED).grade_patch(DOCUMENTED.patch(moved)).grade.resolved


def test_heap_figures_in_a_row_or_a_log_change_no_verdict(runner_grader):
    project = replace(
        VITEST,
        command=f"{VITEST.command} --logHeapUsage",
        pass_to_pass=("floor.test.js > square 77ms 999 MB heap used",),
    )
    assert runner_grader(project).reference.resolved


@pytest.fixture
def mined(cli, runner_images, tmp_path):
    def mined(project, *options):
        commit(tmp_path, project.files, "Measure rooms")
        commit(tmp_path, project.fix | project.hidden, "A room of 3 by 5 has an area of 15")
        return cli("make-task", tmp_path, "HEAD", "--image", project.image, "--test-command", *options)

    return mined


UNIT_TEST = rust_test("inside", "area(2, 3) == 6")
FLOOR = "rooms.test/rooms/floor"


@pytest.mark.parametrize(
    ("project", "command", "targets", "kept"),
    [
        (GO, "go test ./...", [f"{FLOOR} > TestOblong"], [f"{FLOOR} > TestSquare"]),
        (JEST, "jest {tests}", ["floor.test.js > oblong"], ["floor.test.js > square"]),
        (VITEST, "vitest run --logHeapUsage", ["floor.test.js > oblong"], ["floor.test.js > square"]),
        (
            replace(DOCUMENTED, fix={"src/lib.rs": f"\n\n{DOCUMENTED.fix['src/lib.rs']}{UNIT_TEST}"}),
            CARGO.command,
            ["oblong"],
            ["square", "src/lib.rs - area"],
        ),
    ],
    ids=["go", "jest", "vitest", "cargo"],
)
def test_a_mined_task_lists_real_tests_by_steady_ids(project, command, targets, kept, mined):
    made = mined(project, command)
    assert made.returncode == 0, made.stderr
    row = json.loads(made.stdout)
    assert (row["FAIL_TO_PASS"], row["PASS_TO_PASS"]) == (targets, kept)


def test_a_files_summary_makes_no_task(mined):
    made = mined(VITEST, "vitest run", "--log-parser", "vitest")
    assert made.returncode != 0
    assert "The command must print each one" in made.stderr
