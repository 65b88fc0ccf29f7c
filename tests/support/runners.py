"""Small projects whose tests are run by real Go, Cargo, Jest and Vitest, in the images of .ci/runner-images.

A test changes one with `dataclasses.replace`, and gives it to a fixture: `runner_grader` for a validated
grader, `runner_start` for its prepared states, or `runner_row` for a row of a task file.
"""

import subprocess
from contextlib import ExitStack
from dataclasses import dataclass

import pytest

from probe_resume.graders.answer_key import ListedTests
from probe_resume.graders.choose import grader_for
from probe_resume.pipeline.sandbox.prepare import prepare
from probe_resume.pipeline.sandbox.settings import SandboxSettings
from probe_resume.pipeline.tasks.formats.environment_column import EnvironmentColumn
from support.needs import lacking
from support.task_rows import write_files
from support.verdicts import changing

GO_IMAGE = "probe-resume-test-go:1"
RUST_IMAGE = "probe-resume-test-rust:1"
JS_IMAGE = "probe-resume-test-js:1"  # Jest and Vitest are in /node_modules, and on the PATH


@dataclass(frozen=True)
class Project:
    """A repository whose `area` adds where it should multiply, with the fix and the hidden tests."""

    image: str
    files: dict[str, str]
    fix: dict[str, str]
    hidden: dict[str, str]
    command: str
    log_parser: str
    fail_to_pass: tuple[str, ...]
    pass_to_pass: tuple[str, ...]
    install: str | None = None

    def patch(self, files):
        """The patch that gives the project these files."""
        return changing(files, self.files)

    def key(self):
        return ListedTests(
            reference_patch=self.patch(self.fix),
            test_patch=self.patch(self.hidden),
            fail_to_pass=self.fail_to_pass,
            pass_to_pass=self.pass_to_pass,
            test_command=self.command,
            log_parser=self.log_parser,
        )


def mend(path):
    """The command with which an agent fixes any of these projects."""
    return f"sed -i 's/width + height/width * height/' {path}"


def _mended(source):
    return source.replace("width + height", "width * height")


def go_test(name, condition):
    return f'\nfunc {name}(t *testing.T) {{\n\tif !({condition}) {{\n\t\tt.Error("no")\n\t}}\n}}\n'


GO_SOURCE = "package floor\n\nfunc Area(width, height int) int {\n\treturn width + height\n}\n"
GO_TESTS = 'package floor\n\nimport "testing"\n' + go_test("TestSquare", "Area(2, 2) == 4")
GO = Project(
    image=GO_IMAGE,
    files={
        "go.mod": "module rooms.test/rooms\n\ngo 1.19\n",
        "floor/floor.go": GO_SOURCE,
        "floor/floor_test.go": GO_TESTS,
    },
    fix={"floor/floor.go": _mended(GO_SOURCE)},
    hidden={"floor/floor_test.go": GO_TESTS + go_test("TestOblong", "Area(3, 5) == 15")},
    command="go test -v ./...",
    log_parser="parse_log_gotest",
    fail_to_pass=("TestOblong",),
    pass_to_pass=("TestSquare",),
)


def rust_test(name, condition):
    return f"#[test]\nfn {name}() {{\n    assert!({condition});\n}}\n"


RUST_SOURCE = "pub fn area(width: u32, height: u32) -> u32 {\n    width + height\n}\n"
CARGO = Project(
    image=RUST_IMAGE,
    files={
        ".gitignore": "/target\n/Cargo.lock\n",
        "Cargo.toml": '[package]\nname = "rooms"\nversion = "1.0.0"\nedition = "2021"\n',
        "src/lib.rs": RUST_SOURCE,
        "tests/square.rs": rust_test("square", "rooms::area(2, 2) == 4"),
    },
    fix={"src/lib.rs": _mended(RUST_SOURCE)},
    hidden={"tests/oblong.rs": rust_test("oblong", "rooms::area(3, 5) == 15")},
    command="cargo test --offline --no-fail-fast",
    log_parser="parse_log_cargo",
    fail_to_pass=("oblong",),
    pass_to_pass=("square",),
)


def js_test(title, call, value):
    return f"test('{title}', () => {{\n  expect({call}).toBe({value});\n}});\n"


JEST_SOURCE = "module.exports.area = (width, height) => width + height;\n"
JEST_TESTS = "const { area } = require('./floor');\n" + js_test("square", "area(2, 2)", 4)
JEST = Project(
    image=JS_IMAGE,
    files={
        ".gitignore": "node_modules/\n",
        "package.json": '{"name": "rooms"}\n',
        "floor.js": JEST_SOURCE,
        "floor.test.js": JEST_TESTS,
    },
    fix={"floor.js": _mended(JEST_SOURCE)},
    hidden={"floor.test.js": JEST_TESTS + js_test("oblong", "area(3, 5)", 15)},
    command="jest --verbose",
    log_parser="parse_log_jest",
    fail_to_pass=("oblong",),
    pass_to_pass=("square",),
)

VITEST_SOURCE = "export const area = (width, height) => width + height;\n"
VITEST_IMPORTS = "import { describe, expect, test } from 'vitest';\nimport { area } from './floor.js';\n"
VITEST_TESTS = VITEST_IMPORTS + js_test("square", "area(2, 2)", 4)
VITEST = Project(
    image=JS_IMAGE,
    files={
        ".gitignore": "node_modules/\n",
        "package.json": '{"name": "rooms", "type": "module"}\n',
        "floor.js": VITEST_SOURCE,
        "floor.test.js": VITEST_TESTS,
    },
    fix={"floor.js": _mended(VITEST_SOURCE)},
    hidden={"floor.test.js": VITEST_TESTS + js_test("oblong", "area(3, 5)", 15)},
    command="vitest run --reporter=verbose",
    log_parser="parse_log_vitest",
    fail_to_pass=("floor.test.js > oblong",),
    pass_to_pass=("floor.test.js > square",),
)


def commit(folder, files, message):
    """Commits these files, in a new repository if need be, and returns the commit's hash."""
    write_files(folder, files)
    git = ["git", "-C", folder, "-c", "user.name=Tests", "-c", "user.email=tests@example.invalid"]
    for arguments in (["init", "-q"], ["add", "-A"], ["commit", "-qm", message]):
        subprocess.run([*git, *arguments], check=True)
    return subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip()


@pytest.fixture(scope="session")
def runner_images(docker_settings):
    images = [GO_IMAGE, RUST_IMAGE, JS_IMAGE]
    if subprocess.run(["docker", "image", "inspect", *images], capture_output=True).returncode:
        lacking("The private engine lacks the images of .ci/runner-images")


@pytest.fixture(scope="session")
def runner_row(runner_images, tmp_path_factory):
    def runner_row(project, instance_id="rooms"):
        folder = tmp_path_factory.mktemp("rooms")
        return {
            "instance_id": instance_id,
            "problem_statement": "A room of 3 by 5 metres has an area of 15 square metres, and we say 8.",
            "base_commit": commit(folder, project.files, "Measure rooms"),
            "patch": project.patch(project.fix).decode(),
            "test_patch": project.patch(project.hidden).decode(),
            "FAIL_TO_PASS": project.fail_to_pass,
            "PASS_TO_PASS": project.pass_to_pass,
            "log_parser": project.log_parser,
            "environment": {
                "source": {"git": str(folder)},
                "image": project.image,
                "install": project.install,
                "test_command": project.command,
            },
        }

    return runner_row


@pytest.fixture(scope="session")
def runner_start(runner_row, backend, tmp_path_factory):
    """Projects with the same image, files and `install` share their prepared states."""
    starts = {}
    with ExitStack() as stack:

        def runner_start(project):
            name = (project.image, project.install, *project.files.items())
            if name not in starts:
                row = runner_row(project)
                column = EnvironmentColumn.model_validate(row["environment"])
                environment = column.built("rooms", tmp_path_factory.getbasetemp(), row["base_commit"])
                starts[name] = stack.enter_context(prepare(environment, backend))
            return starts[name]

        yield runner_start


@pytest.fixture(scope="session")
def runner_grader(runner_start, cache):
    def runner_grader(project, repeats=1):
        start = runner_start(project)
        grader = grader_for(project.key(), start.base, start.initial, 300)
        grader.validate(cache, repeats, SandboxSettings())
        return grader

    return runner_grader
