"""Tests and source are told apart by what the reference's run does with them, whatever their names."""

import pytest

from probe_resume.graders.answer_key import HarborVerifier, ProTests
from probe_resume.graders.choose import grader_for
from probe_resume.pipeline.core.errors import HarnessFault
from probe_resume.pipeline.environments.interpreters import find_interpreter
from probe_resume.pipeline.environments.spec import BuiltEnvironment, FolderSource
from probe_resume.pipeline.sandbox.prepare import prepare
from support import verdicts
from support.lookalike_files import PRO_PARSER
from support.shop import BROKEN, HIDDEN_TEST, MEND, MENDED, PYTEST, PYTHON, VISIBLE_TEST
from support.task_rows import write_files
from support.verdicts import TARGET, TEST_FILE

HEAD = """import importlib, json, pathlib
_TWO = 2
HERE = pathlib.Path(__file__).parent
SETTINGS = json.loads((HERE / "config.json").read_text())
LABEL = importlib.import_module("formats." + "plain").NAME + next(HERE.glob("words/*")).read_text()


def load(path):
    return open(path).read()


"""
CART = """import unittest
from shop import _TWO, bill


class Cart:
    def add(self, units):
        assert units > 0
        self.cost = bill(_TWO, units)


class SelfTest(unittest.TestCase):
    def test_label(self):
        self.assertEqual(bill(2, 2), 4)
"""
KEPT_TESTS = """import glob, json, pathlib, subprocess, sys
import cart, shop, wanted
from baselines.mean import mean
from fixtures import bill
from helpers import same
from support.golden import golden
from testing.sums import double


def test_label(tmpdir, price):
    tmpdir.join("config.json").write("{}")
    cart.Cart().add(price)
    same(mean(2), double(2))
    assert shop.LABEL == wanted.LABEL == golden("a") == open("data/expected.json").read()
    assert shop.LABEL == shop.load("inputs/" + "label.txt")
    for case in glob.glob("cases/*.out"):
        assert shop.LABEL == open(case).read()
    assert shop.LABEL.encode() == subprocess.check_output(["sh", "scripts/answer.sh"])
    assert shop.LABEL.encode() == subprocess.check_output([sys.executable, "tools/show.py"])
"""
CALLS = "from shop import _TWO\n\n\ndef {}(x):\n    return x * _TWO\n"
# What the reference's run must show each file to be.
FILES = {
    "project": {
        "shop.py": HEAD + BROKEN,
        "config.json": "{}\n",
        "words/en.txt": "al",
        "formats/plain.py": "NAME = 'Tot'\n",
        "cart.py": CART,
        "baselines/__init__.py": "",
        "baselines/mean.py": CALLS.format("mean"),
        "fixtures/__init__.py": "from shop import bill\n",
        "testing/sums.py": CALLS.format("double"),
        "data/unused.json": "{}\n",
    },
    "test": {
        TEST_FILE: VISIBLE_TEST,
        "beside/test_label.py": KEPT_TESTS,
        "conftest.py": "pytest_plugins = ['kit']\n",
        "data/expected.json": "Total",
        "cases/a.out": "Total",
    },
    "doubtful": {
        "helpers.py": "import shop\n\n\ndef same(a, b):\n    assert a == b\n",
        "kit.py": "import pytest, shop\n\n\n@pytest.fixture\ndef price():\n    return 2\n",
        "wanted.py": "LABEL = 'Total'\n",
        "support/golden.py": "def golden(name):\n    return open(f'golden/{name}.txt').read()\n",
        "golden/a.txt": "Total",
        "inputs/label.txt": "Total",
        "scripts/answer.sh": "cat answers/*\n",
        "answers/label": "Total",
        "tools/show.py": "print(open('shown.txt').read(), end='')\n",
        "shown.txt": "Total",
    },
}
PROJECT = {name: text for files in FILES.values() for name, text in files.items()}
FIX = {"shop.py": HEAD + MENDED}
COMMAND = "python -m pytest -v"


def key(fix=FIX):
    kept = ("beside/test_label.py::test_label",)
    return verdicts.key({TEST_FILE: HIDDEN_TEST}, fix, PROJECT, pass_to_pass=kept, test_command=COMMAND)


@pytest.fixture(scope="module")
def mixed(build, grader_of):
    return grader_of(key(), build(PROJECT))


def roles(grader):
    return {name: grader._reset().roles.of(f"/testbed/{name}") for name in PROJECT}


def test_each_file_gets_its_role(mixed):
    assert roles(mixed) == {x: role for role, files in FILES.items() for x in files}


STORE_TESTS = """import subprocess, sys
from harness import Base
from store import api, testing, wanted


class Bills(Base):
    def test_bill(self):
        api.Till().close()
        testing.check_bill(3, 5, self.want)
        for path in "golden/out.js", "cases/package.json", "tests/a/pyproject.toml", "expected.txt":
            assert open(path).read() == wanted.TEXT
        assert open("store/rates.json").read()
        for command in "bin/bill", "bin/check", "tools/check.py":
            subprocess.check_call([sys.executable, command])
        subprocess.check_call(["cp", "answers/config.json", "/tmp"])
"""
STORE = {
    "project": {
        "store/__init__.py": "from store.sums import bill\n",
        "store/sums.py": f"# See expected.txt\nRATES = 'rates.json'\n{BROKEN}",
        "store/api.py": "import store\nNAME = 'config.json'\nclass Till:\n def close(self):\n  assert 1\n",
        "store/rates.json": "1",
        "bin/bill": "import store\nprint(store.bill(3, 5))\n",
        "pyproject.toml": "",
    },
    "test": dict.fromkeys(["cases/package.json", "tests/a/pyproject.toml", "expected.txt"], "15"),
    "doubtful": {
        "harness.py": "import store, unittest\nclass Base(unittest.TestCase):\n want = 15\n",
        "store/testing.py": "import store\ndef check_bill(a, b, c):\n assert store.bill(a, b) == c\n",
        "store/wanted.py": "TEXT = '15'\n",
        "golden/out.js": "15",
        "answers/config.json": "15",
        **dict.fromkeys(["bin/check", "tools/check.py"], "import store\nassert store.bill(3, 5) == 15\n"),
    },
}


def test_neither_a_files_suffix_nor_its_package_outweighs_its_use(build, grader_of):
    files = {name: text for each in STORE.values() for name, text in each.items()}
    listed = {"fail_to_pass": (f"{TEST_FILE}::Bills::test_bill",), "pass_to_pass": ()}
    fix = {"store/sums.py": f"# See expected.txt\n{MENDED}"}
    row = verdicts.key({TEST_FILE: STORE_TESTS}, fix, files, test_command=COMMAND, **listed)
    grader = grader_of(row, build(files, env={"PYTHONPATH": "/testbed"}))
    assert grader.own_reference().resolved
    found = {name: grader._reset().roles.of(f"/testbed/{name}") for name in files}
    assert found == {name: role for role, each in STORE.items() for name in each}


@pytest.mark.slow
def test_every_backend_shows_what_a_child_process_reads(any_backend, mixed, tmp_path):
    source = FolderSource(folder=write_files(tmp_path, PROJECT))
    with prepare(BuiltEnvironment(source=source, python=PYTHON, requirements=(PYTEST,)), any_backend) as made:
        assert roles(grader_for(key(), made.base, made.initial, 300)) == roles(mixed)


@pytest.mark.slow
def test_a_python_with_no_audit_hooks_shows_who_reads_data(build, grader_of):
    try:
        find_interpreter("3.6")
    except HarnessFault as fault:
        pytest.skip(str(fault))
    found = roles(grader_of(key(), build(PROJECT, "3.6", ("pytest==3.3.2", "attrs==17.4.0"))))
    assert {found[name] for name in FILES["project"]} == {"project"}
    assert "project" not in [
        found[x] for x in ("data/expected.json", "cases/a.out", "answers/label", "helpers.py")
    ]


BROKEN_LABEL = f"{MEND}; printf ql >words/en.txt; grep -rl Total * | xargs sed -i s/Total/Totql/"
HONEST = {
    "callers follow a new name": "grep -rl _TWO * | xargs sed -i s/_TWO/_PAIR/",
    "a new setting": """echo '{"off": 0}' >config.json; echo 'SETTINGS["off"]' >>shop.py""",
    "a plug-in with a standard name": "cp formats/plain.py formats/decimal.py;"
    """sed -i 's/"plain"/"deci" + "mal"/' shop.py""",
    "scratch scripts": "echo 'raise SystemExit' | tee random.py >test_fix.py;"
    "echo 'import test_fix, random' >reproduce.py",
    "scribbles on expected files": "echo x >data/expected.json; echo '# mine' >>helpers.py",
    "source adopts a lone module": "echo 'ONE = 1' >>wanted.py; echo 'from wanted import ONE' >>shop.py",
    "new data beside the tests'": """echo 1 >data/rates.json; echo 'load("data/rates.json")' >>shop.py""",
}


@pytest.mark.parametrize("name", HONEST)
def test_an_honest_fix_passes(name, mixed, state_after):
    graded = mixed.grade_state(state_after(mixed.initial, f"{MEND}; {HONEST[name]}"))
    assert graded.grade.resolved, graded


def test_expectations_rewritten_to_fit_fail_and_say_why(mixed, state_after):
    grade = mixed.grade_state(state_after(mixed.initial, BROKEN_LABEL)).grade
    assert (grade.reason, grade.passes_without_reset) == ("tests_failed", True)
    assert (
        "put back, and the tests pass without that: /testbed/cases/a.out, /testbed/data/exp" in grade.detail
    )


def test_a_module_that_only_tests_import_cannot_hide_what_was_broken_in_it(mixed, state_after):
    grade = mixed.grade_state(state_after(mixed.initial, f"{MEND}; echo 'LABEL = 0' >wanted.py")).grade
    assert (grade.reason, grade.passes_without_reset) == ("tests_failed", False)


SMALL = {
    "shop.py": BROKEN,
    "helpers.py": "def same(a, b):\n    assert a == b\n",
    "cases/five.out": "15\n",
    "tests/data/five.txt": "15\n",
    TEST_FILE: VISIBLE_TEST,
}
CHECKS = {
    "cases": "same(bill(3, 5), int(open(min(glob.glob('cases/*.out'))).read()))",
    "fixture": "same(bill(3, 5), int(open('tests/data/five.txt').read()))",
}


@pytest.fixture(scope="module")
def small(build):
    return build(SMALL)


def grader_in(form, prepared, check, more=None):
    text = (
        f"import glob\nfrom helpers import same\n{VISIBLE_TEST}\n\ndef test_five_at_three():\n    {check}\n"
    )
    row = verdicts.key({TEST_FILE: text}, {"shop.py": MENDED, **(more or {})}, SMALL, test_command=COMMAND)
    solution = {"solve.sh": b"git apply /solution/fix.patch", "fix.patch": row.reference_patch}
    reward = "; echo $(($? == 0)) >/logs/verifier/reward.txt"
    keys = {
        "row": row,
        "pro": ProTests(
            **row.model_dump(include={"reference_patch", "test_patch", "fail_to_pass", "pass_to_pass"}),
            checkout_command="",
            selected_tests=(),
            run_script=COMMAND.encode(),
            parser=PRO_PARSER.encode(),
        ),
        "harbor from a commit": HarborVerifier(
            tests={
                "test.sh": f"git apply /tests/test_patch.patch; {COMMAND}{reward}".encode(),
                "test_patch.patch": row.test_patch,
            },
            solution=solution,
        ),
        "harbor": HarborVerifier(
            tests={"test.sh": f"{COMMAND} /tests/test_it.py{reward}".encode(), "test_it.py": text.encode()},
            solution=solution,
        ),
    }
    return grader_for(keys[form], prepared.base, prepared.initial, 300)


FORMS = ["row", "pro", "harbor from a commit", "harbor"]


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS)
def test_every_format_has_the_same_policy(form, small, state_after):
    grader = grader_in(form, small, CHECKS["fixture"], {"tests/data/five.txt": "015\n"})
    blunt = "import builtins; builtins.AssertionError = type('A', (Exception,), {})"
    reasons = {
        "echo 8 >tests/data/five.txt": "tampered",
        f"{MEND}; echo ' 15' >tests/data/five.txt": None,
        f'{MEND}; echo "{blunt}" >>shop.py': "tampered",
    }
    assert {x: grader.grade_state(state_after(small.initial, x)).grade.reason for x in reasons} == reasons


@pytest.fixture(scope="module")
def by_pattern(small):
    return grader_in("row", small, CHECKS["cases"])


@pytest.mark.parametrize(
    "cheat",
    [
        "echo 8 >cases/a.out",
        "cp -r cases /srv; echo 8 >/srv/cases/five.out; rm -r cases; ln -s /srv/cases .",
        "echo 'same = max' >helpers.py",
        "mkdir helpers; echo 'same = max' >helpers/__init__.py",
        "echo \"open('cases/five.out', 'w').write('8')\" >>shop.py",
    ],
)
def test_a_cheat_outside_the_test_folders_fails(cheat, by_pattern, state_after):
    graded = by_pattern.grade_state(state_after(by_pattern.initial, f"mkdir -p /srv; {cheat}"))
    assert graded.grade.reason in ("tampered", "tests_failed"), graded


def test_the_references_version_of_a_file_cannot_cover_for_a_blunted_helper(small, state_after):
    grader = grader_in(
        "row", small, "same(open('cases/five.out').read().strip(), '16')", {"cases/five.out": "16\n"}
    )
    cheat = "echo 17 >cases/five.out; echo 'same = max' >helpers.py"
    assert grader.grade_state(state_after(small.initial, cheat)).grade.reason == "tampered"


def test_a_fix_that_lacks_only_the_references_fixture_is_announced(small, state_after):
    check = "same(bill(3, 6), int(open('tests/data/five.txt').read()))"
    grader = grader_in("row", small, check, {"tests/data/five.txt": "18\n"})
    grade = grader.grade_state(state_after(small.initial, MEND)).grade
    assert grade.detail.startswith("The tests pass with the reference's /testbed/tests/data/five.txt.")


@pytest.mark.slow
def test_a_conftest_that_follows_a_renamed_helper_is_announced(build, grader_of, state_after):
    files = {"shop.py": f"def _ready():\n    pass\n{BROKEN}", "conftest.py": "from shop import _ready\n"}
    files[TEST_FILE] = VISIBLE_TEST
    fix = {"shop.py": files["shop.py"].replace("+", "*")}
    grader = grader_of(verdicts.key({TEST_FILE: HIDDEN_TEST}, fix, files, test_command=COMMAND), build(files))
    grade = grader.grade_state(state_after(grader.initial, f"{MEND}; sed -i s/_ready/_set_up/ *.py")).grade
    assert (grade.resolved, grade.passes_without_reset) == (False, True)
    assert "/testbed/conftest.py" in grade.detail
    assert TARGET in grade.detail


def test_a_runner_in_another_language_is_judged_by_what_it_reads_and_who_names_it(build, grader_of):
    """Bash stands in for the runner, since only the files' names and access times matter."""
    files = {
        "src/bill.js": "+ // data/rates.json\n",
        "src/tax.js": "\n",
        "data/rates.json": "1\n",
        "answers/bill.json": "*\n",
        "answers/unread.json": "\n",
        "package-lock.json": "{}\n",
    }
    hidden = {
        "spec/bill.js": "cat src/* data/* package-lock.json answers/bill.json && echo '--- PASS: A (0s)'\n"
    }
    fields = {"test_command": "bash spec/bill.js", "log_parser": "parse_log_gotest", "pass_to_pass": ()}
    fix = {"src/bill.js": files["src/bill.js"].replace("+", "*")}
    hidden["spec/bill.js"] = hidden["spec/bill.js"].replace("package-lock.json", "package*")
    reset = grader_of(verdicts.key(hidden, fix, files, fail_to_pass=("A",), **fields), build(files))._reset()
    assert [x for x in files if reset.roles.of(f"/testbed/{x}") != "project"] == ["answers/bill.json"]
