"""Rows of each set, graded in a look-alike of an official image."""

import pytest

import probe_resume
from support.lookalike_files import CANARIES
from support.shop import BROKEN, MEND, VISIBLE_TEST, patch
from support.task_rows import write_rows

WORSE = BROKEN.replace("+", "-")


@pytest.fixture
def open_row(lookalikes, cache, tmp_path):
    def open_row(**columns):
        row = lookalikes.swebench().row | {"eval_script": None, "log_parser": None} | columns
        tasks = write_rows(tmp_path / "tasks.jsonl", row)
        return probe_resume.open_task(tasks, row["instance_id"], backend="local", cache=cache, repeats=1)

    return open_row


def resolves(task, sandbox):
    with sandbox.snapshot() as state:
        return task.grade(state).resolved


@pytest.mark.slow
@pytest.mark.parametrize(
    "columns",
    [
        {"test_command": "python -m pytest -rA tests/test_shop.py"},
        {"install_config": {"test_cmd": "pytest -rA", "install": "pip install -e ."}},
        {"test_cmds": ["python -m pytest -rA"], "log_parser": "pytest"},
        {"repo": "iterative/dvc"},
    ],
    ids=["test_command", "rebench", "live", "gym"],
)
def test_agents_and_tests_get_the_images_python(open_row, columns):
    with open_row(**columns) as task, task.initial.fork() as sandbox:
        assert (
            sandbox.shell.run("command -v python", 60).output == "/opt/miniconda3/envs/testbed/bin/python\n"
        )
        # The tests get the image's .bashrc, not the agent's.
        sandbox.shell.run(f"{MEND}; echo 'export PYTEST_ADDOPTS=--version' >>~/.bashrc", 60)
        assert resolves(task, sandbox)


@pytest.mark.slow
def test_smith_starts_with_the_bug_and_no_trace_of_the_code_before(open_row):
    columns = {
        "instance_id": "acme__shop.0123abcd.func_basic__x1",
        "repo": "swesmith/acme__shop.0123abcd",
        "patch": patch("shop.py", BROKEN, WORSE),
        "test_patch": None,
        "FAIL_TO_PASS": ["tests/test_shop.py::test_two_at_two"],
        "PASS_TO_PASS": [],
    }
    with open_row(**columns) as task, task.initial.fork() as sandbox:
        look = "cat shop.py; git status --short; git log --all --oneline | wc -l; find . -name 'test_sh*'"
        assert sandbox.shell.run(look, 60).output == f"{WORSE}1\n"
        objects = sandbox.shell.run("git cat-file --batch-all-objects --batch", 60).output
        assert WORSE in objects
        assert not [secret for secret in (BROKEN, VISIBLE_TEST, *CANARIES) if secret in objects]
        sandbox.shell.run("mkdir -p tests; echo 'def test_two_at_two(): pass' >tests/test_shop.py", 60)
        assert not resolves(task, sandbox)
        sandbox.shell.run("sed -i 's/ - / + /' shop.py", 60)
        assert resolves(task, sandbox)
