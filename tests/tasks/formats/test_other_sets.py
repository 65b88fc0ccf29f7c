"""Sets in SWE-bench's shape, each by its own harness's rules."""

import json
import re
import subprocess

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from probe_resume import InputError
from probe_resume.pipeline.tasks.load import load_tasks
from support.task_rows import PATCH, TEST_PATCH, older_row, write_files, write_rows

REBENCH = {
    "environment": "name: testbed\nchannels:\n  - defaults\n",
    "install_config": {
        "test_cmd": "pytest --no-header -rA",
        "install": "pip install -e .[dev]",
        "env_vars": None,
    },
    "docker_image": "swerebench/sweb.eval.x86_64.a_1776_b-1",
}
LIVE = {
    "test_cmds": ["poetry run pytest -rA"],
    "log_parser": "pytest",
    "difficulty": {"files": 1, "lines": 2},
}
SMITH = {
    "instance_id": "Acme__shop.py.0123abcd.func_basic__x1",
    "repo": "swesmith/Acme__shop.py.0123abcd",
    "image_name": "swebench/swesmith.x86_64.acme_1776_shop.py.0123abcd",
    "test_patch": None,
    "PASS_TO_PASS": ["tests/test_cart.py::test_sum"],
}


@pytest.fixture
def load(tmp_path):
    return lambda **columns: load_tasks(write_rows(tmp_path / "tasks.jsonl", older_row(**columns)))[0]


def run_step(loaded):
    return re.search(r"Start Test Output'\n(.*)\n: '>", loaded.key.eval_script, re.S)[1]


@pytest.mark.parametrize("spell", [lambda cell: cell, json.dumps, repr])
def test_rebench_in_a_repository_that_swebench_also_has(load, spell):
    deleted = "diff --git a/old.py b/old.py\ndeleted file mode 100644\n--- a/old.py\n+++ /dev/null\n"
    columns = REBENCH | {"install_config": spell(REBENCH["install_config"]), "interface": "def vat()"}
    loaded = load(repo="sqlfluff/sqlfluff", test_patch=TEST_PATCH + deleted, **columns)
    assert loaded.task.environment.image == REBENCH["docker_image"]
    assert loaded.task.statement.endswith("\n\nInterface:\ndef vat()")
    assert "\npip install -e .[dev]\n" in loaded.key.eval_script
    assert run_step(loaded) == "pytest --no-header -rA tests/test_shop.py"


@pytest.mark.parametrize("spell", [lambda cell: cell, json.dumps])
def test_live(load, spell):
    loaded = load(**LIVE | {name: spell(LIVE[name]) for name in ("test_cmds", "difficulty")})
    assert loaded.task.environment.image == "starryzhang/sweb.eval.x86_64.django_1776_django-1:latest"
    assert (run_step(loaded), loaded.key.log_parser) == ("poetry run pytest -rA", "parse_log_pytest")
    assert (loaded.task.tier, loaded.task.labels) == ("untiered", {"version": "3.0"})


def test_gym(load):
    monai = load(instance_id="Project-MONAI__MONAI-1", repo="Project-MONAI/MONAI")
    assert monai.task.environment.image == "xingyaoww/sweb.eval.x86_64.project-monai_s_monai-1:latest"
    assert run_step(monai) == "pytest -rA tests/test_shop.py"
    mypy = load(repo="python/mypy", test_patch=TEST_PATCH + "+[case testOne]\n [case test$Two]\n")
    assert run_step(mypy) == "pytest -n0 -rA -k 'testOne or test$Two'"


def test_smith(load):
    loaded = load(**SMITH)
    assert loaded.task.environment.image == SMITH["image_name"]
    assert loaded.task.repo == "Acme/shop.py"
    assert loaded.key.reference_patch.endswith(b"-vat = 20\n+vat = 2\n")
    assert loaded.key.test_command.endswith("--verbose tests/test_cart.py tests/test_shop.py")
    assert loaded.key.removed_tests == ("tests/test_shop.py",)
    assert load(**SMITH, test_command="make check").key.test_command == "make check"


TEXTS = st.lists(st.sampled_from(["a\n", "b\r\n", "-- c\n", "\n", "\x0c\n", "d"]), max_size=9).map("".join)


@pytest.mark.slow
@settings(derandomize=True, max_examples=40, deadline=None)
@given(good=TEXTS, bad=TEXTS)
def test_smiths_reference_undoes_the_bug(tmp_path_factory, good, bad):
    folder = tmp_path_factory.mktemp("smith")
    for side, text in {"a": good, "b": bad}.items():
        (folder / side).mkdir()
        (folder / side / "shop.py").write_bytes(text.encode())
    bug = subprocess.run(["diff", "-u", "a/shop.py", "b/shop.py"], cwd=folder, capture_output=True).stdout
    assume(bug)
    [loaded] = load_tasks(write_rows(folder / "t.jsonl", older_row(**SMITH, patch=bug.decode())))
    subprocess.run(["git", "apply"], input=loaded.key.reference_patch, cwd=folder / "b", check=True)
    assert (folder / "b/shop.py").read_bytes() == good.encode()


@pytest.mark.parametrize(
    ("columns", "cause"),
    [
        (REBENCH | {"docker_image": None}, "no image"),
        (SMITH | {"problem_statement": ""}, "no problem statement"),
        (SMITH | {"FAIL_TO_PASS": ["tests::it_works"], "PASS_TO_PASS": []}, "only Python"),
        (SMITH | {"patch": "Binary files a/x and b/x differ\n"}, "no diff of text"),
        ({"image_assets": json.dumps({"test_patch": [{"path": "a.png"}]})}, "binary files"),
    ],
)
def test_a_row_that_cannot_be_graded_is_excluded_with_the_cause(load, columns, cause):
    key = load(**columns).key
    assert (key.reason, cause in key.detail) == ("invalid_task", True)


def test_pictures_in_a_statement_exclude_nothing(load):
    assert load(image_assets={"problem_statement": ["a.png"], "test_patch": []}).key.kind == "listed"


@pytest.mark.parametrize(
    ("columns", "name"),
    [
        (REBENCH | {"install_config": {"test_cmd": ["make"], "base_image_name": "c"}}, "SWE-rebench V2"),
        (LIVE | {"log_parser": "def parser(log): ..."}, "MultiLang"),
        ({"fix_patch": PATCH, "f2p_tests": {}}, "Multi-SWE-bench"),
        ({"instance_id": None, "parsed_commit_content": "{}", "expected_output_json": "{}"}, "R2E-Gym"),
        ({"meta": {}, "license": "MIT", "environment_setup_commit": "c0ffee"}, "SWE-bench-extra"),
        ({"repo": "chartjs/Chart.js", "image_assets": "{}"}, "SWE-bench_Multimodal"),
    ],
)
def test_a_set_that_is_not_supported_is_named(load, columns, name):
    with pytest.raises(InputError, match=name):
        load(**columns)


def test_terminal_bench_1_is_named(tmp_path):
    write_files(tmp_path / "hello", {"task.yaml": "", "run-tests.sh": ""})
    with pytest.raises(InputError, match="Terminal-Bench 1"):
        load_tasks(str(tmp_path))
