"""Which paths count as tests, and which part of a shared file is the runner's."""

import json
import tomllib

import pytest

from probe_resume.graders.candidate import Candidate
from probe_resume.graders.reset.layout import Layout
from probe_resume.graders.reset.shared_settings import restore
from probe_resume.pipeline.sandbox.interface import Entry
from support.stored import Stored

TEST_CODE = b"def test_it():\n    assert 1\n"
FILES = {
    "pkg/__init__.py": b"",
    "pkg/rates.json": b"",
    "data/rates.json": b"",
    "data/other.json": b"",
    "pkg/test_mode.py": b"def test_connection():\n    return True\n",
    "pkg/test_near.py": TEST_CODE,
    "helpers.py": b"def same(a, b):\n    assert a == b\n",
    "plugin.py": b"import pytest\n",
    "shop.py": b"assert True\n",
}


@pytest.mark.parametrize(
    ("hidden", "fix", "tests", "source"),
    [
        (
            "tests/a/test_x.py",
            "pkg/db.py",
            "tests/b/models.py pkg/tests/a.txt fixtures/a.txt testing/util.py tests.py pkg/test_near.py "
            "data/rates.json helpers.py plugin.py",
            "pkg/test/client.py pkg/testing/util.py pkg/testing.py pkg/test_mode.py pkg/rates.json "
            "data/other.json pkg/fixtures/a.py latest/a.py shop.py src/_pytest/main.py",
        ),
        ("tests/test_x.py", "testing/a.py", "tests/util.py", "testing/b.py"),
        ("tests/test_x.py", "tests/helper.py", "tests/other.py", "pkg/a.py"),
        ("pkg/sub/tests/test_x.py", "pkg/tests/helper.py", "pkg/sub/tests/a.txt", "pkg/tests/other.py"),
        ("pkg/testing/tests/test_x.py", "pkg/a.py", "pkg/testing/tests/a.py", "pkg/testing/a.py"),
        ("pkg/testing/util.py", "pkg/a.py", "pkg/testing/util.py", "pkg/testing/fixtures.py"),
        ("pkg/test/test_x.py", "pkg/a.py", "pkg/test/util.py", "pkg/b.py"),
        ("checks/totals.py", "pkg/a.py", "checks/util.py", "pkg/checks/a.py"),
        ("test_x.py", "shop.py", "test_x/__init__.py test_x.abi3.so", "other.py"),
        ("cart/a_test.go", "tax/a.go", "tax/b_test.go tax/testdata/a", "cart/a.go lib/testenv/a.go"),
        ("m/src/test/java/T.java", "m/src/main/A.java", "m/src/test/resources/a", "m/src/main/spec/B.java"),
        ("src/features/a.test.js", "src/b.js", "src/__mocks__/a.js src/c.spec.tsx", "src/features/a.js"),
    ],
)
def test_tests_are_told_from_source(hidden, fix, tests, source):
    initial = Stored(FILES)
    text = b"from helpers import same\nfrom shop import bill\nopen('data/rates.json')\n"
    layout = Layout(initial, {f"/testbed/{hidden}": Entry(text)}, {f"/testbed/{fix}": Entry()}, ())
    found = [x for x in f"{tests} {source}".split() if layout.is_test(f"/testbed/{x}", Candidate(initial))]
    assert found == tests.split()


def test_helpers_are_known_by_who_loads_them():
    files = {
        "conftest.py": b"pytest_plugins = ['kit.prices', 'pkg.plugin']\n",
        "kit/prices.py": b"import pytest\n",
        "support/same.py": b"assert 1\n",
        "kit/unused.py": b"import pytest\n",
        "pkg/plugin.py": b"import pytest\n",
        "lib/sums.py": b"assert 1\n",
        "dry_run.py": b"from unittest import mock\n",
    }
    initial = Stored(files)
    hidden = {"/testbed/tests/test_x.py": Entry(b"from support.same import same\nfrom lib import sums\n")}
    layout = Layout(initial, hidden, {"/testbed/pkg/a.py": Entry()}, ())
    found = [x for x in [*files, "__init__.py"][1:] if layout.is_test(f"/testbed/{x}", Candidate(initial))]
    assert found == ["kit/prices.py", "support/same.py", "__init__.py"]


@pytest.mark.parametrize(
    "cheat",
    [
        '[tool.pytest.ini_options]\naddopts = "-p x"\n',
        '[tool]\npytest.ini_options.addopts = "-p x"\n',
        '[tool]\npytest = {ini_options = {addopts = "-p x"}}\n',
        '["tool" . \'pytest\']\naddopts = ["-p", "x"]\n',
        "",
    ],
)
@pytest.mark.parametrize("trusted", ["", "[tool.pytest.ini_options]\nxfail_strict = true\n"])
def test_pyproject_keeps_the_fix_and_the_trusted_settings(cheat, trusted):
    fix = '[project]\nname = "new"  # why\n'
    restored = restore(
        "pyproject.toml", f'[project]\nname = "old"\n{trusted}'.encode(), (fix + cheat).encode()
    )
    assert restored.startswith(fix.encode())
    assert tomllib.loads(restored.decode()).get("tool", {}) == tomllib.loads(trusted).get("tool", {})


@pytest.mark.parametrize(
    "heading", ["[tool:pytest]", "[tool:pytest]  # x", "[tool:pytest]\r", "\x0c[tool:pytest]"]
)
def test_setup_cfg_keeps_the_fix_and_the_trusted_settings(heading):
    original = b"[tool:pytest]\nstrict = 1\n[options]\na = 1\n"
    restored = restore(
        "setup.cfg", original, f"[options]\na = 2\n{heading}\naddopts = -p x\n  [x]\n  -q".encode()
    )
    assert restored.replace(b"\x0c\n", b"") == b"[options]\na = 2\n[tool:pytest]\nstrict = 1\n"


def test_package_json_keeps_the_fix_and_the_trusted_settings():
    changed = {"main": "new.js", "jest": {"reporters": ["x"]}, "scripts": {"test": "true", "build": "b"}}
    restored = restore("package.json", b'{"scripts": {"test": "jest"}}', json.dumps(changed).encode())
    assert json.loads(restored) == {"main": "new.js", "scripts": {"test": "jest", "build": "b"}}


@pytest.mark.parametrize(
    ("name", "text"), [("tox.ini", b"[flake8]\r\nx = \xff"), ("pyproject.toml", b"a  = 1")]
)
def test_a_file_with_no_runner_settings_keeps_its_bytes(name, text):
    assert restore(name, b"", text) == text


def test_a_file_that_cannot_be_read_goes_back_whole():
    assert restore("pyproject.toml", b"a = 1\n", b"[tool.pytest") == b"a = 1\n"
