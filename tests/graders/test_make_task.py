import json
import os
import subprocess

import pytest

from probe_resume.pipeline.core.errors import InputError
from probe_resume.pipeline.sandbox.settings import SandboxSettings
from probe_resume.pipeline.tasks.authoring.commit import FixCommit
from probe_resume.pipeline.tasks.authoring.make_task import Recipe, make_task
from probe_resume.pipeline.tasks.authoring.requirements import declared_requirements
from support.shop import BROKEN, HIDDEN_TEST, MENDED, PYTEST, VISIBLE_TEST
from support.task_rows import write_files

ALWAYS_FAILS = "\n\ndef test_broken():\n    assert False\n"
PYPROJECT = """[project]
name = "My_Shop"
dependencies = ["six>=1"]
optional-dependencies = {test = ["my-shop[x]", "mock"], docs = ["sphinx"]}
"""


@pytest.fixture(scope="module")
def repo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("made") / "my shop"
    history = {
        "start": {"src/shop.py": BROKEN, "tests/test_shop.py": VISIBLE_TEST},
        "fix": {"src/shop.py": MENDED, "tests/test_shop.py": HIDDEN_TEST + ALWAYS_FAILS, "é.bin": "\0"},
        "idle": {"NEWS": "x\n", "tests/test_more.py": VISIBLE_TEST},
        "packaging": {"pyproject.toml": PYPROJECT, "requirements.txt": "-e .\nidna==3.7  # why\n"},
    }
    env = {
        "PATH": os.environ["PATH"],
        "GIT_AUTHOR_NAME": "a",
        "GIT_COMMITTER_NAME": "a",
        "EMAIL": "a@example.invalid",
    }
    for name, files in history.items():
        write_files(folder, files)
        script = "git init -q; git config diff.noprefix true; "
        script += f"git add -A; git commit -qm 'The {name}'; git tag {name}"
        subprocess.run(["sh", "-ec", script], cwd=folder, env=env, check=True)
    return folder


def test_a_fix_commit_becomes_a_task_that_grades(repo, cli, tmp_path):
    tasks = tmp_path / "tasks.jsonl"
    made = cli("make-task", repo / "src", "HEAD~2", "--out", tasks, "--requirement", PYTEST)
    assert made.returncode == 0, made.stderr
    row = json.loads(tasks.read_text())
    assert row["FAIL_TO_PASS"] == ["tests/test_shop.py::test_five_at_three"]
    assert row["PASS_TO_PASS"] == ["tests/test_shop.py::test_two_at_two"]
    assert row["problem_statement"] == "The fix\n"
    assert "tests/" not in row["patch"] and "src/" not in row["test_patch"]
    assert PYTEST in row["environment"]["requirements"]
    graded = cli("grade", tasks, "--predictions", "gold", "--out", tmp_path / "run", "--no-validate")
    assert json.loads((tmp_path / "run/results.jsonl").read_text())["outcome"] == "resolved", graded.stderr


@pytest.mark.parametrize(
    ("commit", "message"), [("idle", "passes without it too"), ("packaging", "changes no test")]
)
def test_a_commit_that_shows_no_fix_is_refused(commit, message, repo, cli):
    made = cli("make-task", repo, commit, "--requirement", PYTEST)
    assert (made.returncode, made.stdout) == (2, "")
    assert message in made.stderr


@pytest.mark.parametrize(
    ("folder", "commit", "message"),
    [("none", "fix", "not a git repository"), (".", "--all", "has no commit"), (".", "start", "no parent")],
)
def test_a_wrong_repository_or_commit_is_named(folder, commit, message, repo, tmp_path):
    with pytest.raises(InputError, match=message):
        FixCommit.find(str(repo / folder), commit, tmp_path)


@pytest.mark.parametrize(
    ("source", "requirement", "message"),
    [("file://{}/none", "six", "not be mirrored"), ("{}", "-e .", "a package")],
)
def test_a_wrong_address_or_requirement_is_bad_input(source, requirement, message, repo, tmp_path):
    with pytest.raises(InputError, match=message):
        make_task(
            source.format(repo), "fix", Recipe(requirements=(requirement,)), SandboxSettings(cache=tmp_path)
        )


def test_requirements_come_from_the_commit(repo, tmp_path):
    commit = FixCommit.find(f"file://{repo}", "packaging", tmp_path)
    assert declared_requirements(commit) == ["six>=1", "mock", "idna==3.7"]
