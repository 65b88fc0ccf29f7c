"""--loader"""

from pathlib import Path

import pytest

import probe_resume
from probe_resume import InputError
from support.shop import BROKEN, HIDDEN_TEST, MENDED, VISIBLE_TEST
from support.task_rows import environment_row, harbor_folder, older_row, write_files, write_rows

ROOT = Path(__file__).parents[2]
LOADERS = """
from pathlib import Path
from probe_resume import read_rows

def mixed(source):
    for row in read_rows(source):
        yield row | {"problem_statement": row["title"]}
    yield Path(source).with_name("greet")

def broken(source):
    yield {}["title"]

def wordy(source):
    return ["a"]
"""


@pytest.fixture
def own_loaders(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(write_files(tmp_path, {"own_loaders.py": LOADERS}))


@pytest.mark.slow
def test_the_example_is_graded_and_graded_again(cli, tmp_path):
    files = {
        "statement.md": "bill(3, 4) gives 7.",
        "before/shop.py": BROKEN,
        "before/tests/test_shop.py": VISIBLE_TEST,
        "after/shop.py": MENDED,
        "after/tests/test_shop.py": VISIBLE_TEST,
        "after/tests/test_more.py": HIDDEN_TEST.replace("def test_two", "def two"),
    }
    for name in ("bill", "other"):
        write_files(tmp_path / "set" / name, files)
    choice = ("--loader", "examples.before_after_loader:load", "--skip", "o*", "--repeats", 1)
    done = cli("grade", tmp_path / "set", *choice, "--predictions", "gold", "--out", tmp_path / "a", cwd=ROOT)
    assert done.returncode == 0, done.stderr
    done = cli("regrade", tmp_path / "a", "--out", tmp_path / "b", "--repeats", 1, cwd=ROOT)
    assert done.returncode == 0, done.stderr
    for run in "ab":
        [result] = probe_resume.read_results(tmp_path / run)
        assert (result.instance_id, result.outcome) == ("bill", "resolved")


def test_a_loader_gives_rows_and_harbor_folders(own_loaders, tmp_path):
    row = environment_row(title="Mend it")
    row["environment"]["source"] = {"folder": "shop"}
    harbor_folder(tmp_path / "greet")
    first, second = probe_resume.load(write_rows(tmp_path / "t.jsonl", row), loader="own_loaders:mixed")
    assert (first.statement, first.environment.source.folder) == ("Mend it", tmp_path / "shop")
    assert second.instance_id == "greet"


@pytest.mark.parametrize(
    ("loader", "message"),
    [
        ("own_loaders:broken", "The loader own_loaders:broken failed on a: KeyError: 'title'"),
        ("own_loaders:wordy", "row 1: expected an object"),
        ("own_loaders:absent", "Cannot import the loader"),
        ("gym", "Unknown loader 'gym'. Give .*swe-gym"),
    ],
)
def test_a_faulty_loader_is_named(own_loaders, loader, message):
    with pytest.raises(InputError, match=message):
        probe_resume.load("a", loader=loader)


def test_a_short_name_overrides_what_the_columns_suggest(tmp_path):
    path = write_rows(tmp_path / "t.jsonl", older_row(test_cmds=["make check"]))
    images = [probe_resume.load(path, loader=name)[0].environment.image for name in ("auto", "swebench")]
    assert [image.partition("/")[0] for image in images] == ["starryzhang", "swebench"]
