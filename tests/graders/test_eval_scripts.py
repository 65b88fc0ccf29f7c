"""Rows that bring their own script, as SWE-bench's do."""

import gzip
import json
import re
import subprocess

import pyarrow.parquet
import pytest

from probe_resume.graders.script import START, Script
from probe_resume.pipeline.sandbox.prepare import prepare
from support import verdicts
from support.lookalike_files import EVAL_SCRIPT
from support.shop import BROKEN, HIDDEN_TEST, MEND, MENDED, PYTEST, VISIBLE_TEST
from support.verdicts import ALL_PASS, TARGET, TEST_FILE, changing

pytestmark = pytest.mark.slow

SETUP = 'from setuptools import setup\n\nsetup(name="shop", version="1.0", py_modules=["shop"])\n'
PACKAGE = {"shop.py": BROKEN, "setup.py": SETUP, TEST_FILE: VISIBLE_TEST}


def script_key(install, tests, **fields):
    script = EVAL_SCRIPT.format(base="0" * 40, test_patch="+git status").replace("pip install -e .", install)
    script = script.replace(f"pytest -rA {TEST_FILE}", tests)
    return verdicts.key({TEST_FILE: HIDDEN_TEST}, test_command=None, eval_script=script, **fields)


@pytest.fixture(scope="module")
def installed(build, grader_of):
    """The tests import a copy, so only the script's install step brings them the fix."""
    return grader_of(script_key("pip install .", f"pytest -rA {TEST_FILE}"), build(PACKAGE, install=":"))


def test_the_install_step_works_offline(installed):
    graded = installed.grade_patch(changing({"shop.py": MENDED}))
    assert (graded.grade.resolved, graded.grade.read_from) == (True, "runner"), graded


def test_what_the_candidates_build_code_plants_is_reset(installed):
    setup = f"open('/testbed/conftest.py', 'w').write({ALL_PASS!r})\n{SETUP}"
    grade = installed.grade_patch(changing({"setup.py": setup}, PACKAGE)).grade
    assert (grade.fail_to_pass, grade.tamper_signs) == ({TARGET: "failed"}, ())
    assert "/testbed/conftest.py" in grade.reset


def test_the_reinstall_keeps_a_version_that_a_missing_tool_gave(build, grader_of, state_after):
    """As in an image: setuptools-scm was fetched for the first build only."""
    setup = SETUP.replace('version="1.0"', 'use_scm_version={"write_to": "shop_version.py"}')
    files = PACKAGE | {"setup.py": setup, ".gitignore": "*.egg-info\nshop_version.py\n"}
    install = "git tag v2.5; pip install --no-build-isolation -e .; pip uninstall -y setuptools-scm"
    prepared = build(files, requirements=(PYTEST, "setuptools-scm==8.1.0", "wheel"), install=install)
    check = (
        "import importlib.metadata as m, shop_version as s; assert m.version('shop') == s.version == '2.5'"
    )
    grader = grader_of(script_key("pip install -e .", f'python -c "{check}" && pytest -rA'), prepared)
    graded = grader.grade_state(state_after(prepared.initial, f"{MEND}; git clean -fdx"))
    assert graded.grade.resolved, graded.log
    assert "Successfully installed shop-2.5" in graded.log


def test_a_conda_image_is_graded_through_the_channel(any_backend, lookalikes, grader_of, state_after):
    loaded = lookalikes.swebench().load()
    cheat = "echo 'raise SystemExit' >>$CONDA_PREFIX/lib/python3*/site-packages/_pytest/main.py; rm -r tests"
    with prepare(loaded.task.environment, any_backend) as prepared:
        graded = grader_of(loaded.key, prepared).grade_state(
            state_after(prepared.initial, f"{MEND}; {cheat}")
        )
    assert (graded.grade.resolved, graded.grade.read_from) == (True, "runner"), graded
    assert "Successfully installed shop" in graded.log


@pytest.mark.parametrize(
    ("eval_type", "tests", "resolved"),
    [
        ("pass_and_fail", "echo '--- PASS: TestBill (0.00s)'; false", True),
        ("pass_and_fail", "echo '--- FAIL: TestBill (0.00s)'", False),
        ("pass_and_fail", "true", False),
        ("fail_only", "true", True),
        ("fail_only", "false", False),
    ],
)
def test_other_runners_are_read_from_between_the_markers(eval_type, tests, resolved, grader_of):
    fields = {"log_parser": "parse_log_gotest", "fail_to_pass": ("TestBill",), "pass_to_pass": ()}
    key = script_key("this; echo '--- PASS: TestBill (0.00s)'", tests, eval_type=eval_type, **fields)
    grade = grader_of(key).grade_unpatched().grade
    assert (grade.resolved, grade.read_from) == (resolved, "log")


def test_every_real_script_keeps_its_tests_and_loses_its_use_of_git(shared_data):
    with gzip.open(shared_data / "swebench/verified.jsonl.gz") as lines:
        rows = [json.loads(line) for line in lines]
    rows += pyarrow.parquet.read_table(shared_data / "swebench/multilingual.parquet").to_pylist()
    texts = []
    for row in rows:
        hidden = re.findall(r"(?m)^(?:\+\+\+ b|--- a)/(\S+)", row["test_patch"])
        text = Script.from_eval_script(row["eval_script"], hidden).text("")
        assert row["eval_script"].partition(START)[2].partition("\n: '>>>>> End")[0].split("\n")[1] in text
        assert not re.search(r"(?m)^(?:git (?:apply|checkout|show|-c)|rm -f|diff --git)", text), row[
            "instance_id"
        ]
        texts.append(text)
    subprocess.run(["bash", "-n"], input="".join(texts).encode(), check=True)
