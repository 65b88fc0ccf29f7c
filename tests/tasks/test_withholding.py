"""A `folder` source that holds its own answers."""

import gzip
import html
import json
import zipfile

import pyarrow
import pyarrow.parquet
import pytest

from probe_resume.pipeline.batch.options import RunOptions
from probe_resume.pipeline.core.errors import InputError
from probe_resume.pipeline.environments.sources import source_key, write_source
from probe_resume.pipeline.tasks.load import load_tasks
from support.shop import HIDDEN_TEST, MENDED, patch, shop_row, write_shop
from support.task_rows import write_files, write_rows

ROW = shop_row()
ROW["environment"]["source"] = {"folder": "."}
INNOCENT = {
    "tests/data/sample.diff": patch("other.py", "a\n", "b\n"),
    "tests/data/rows.jsonl": '{"instance_id": "another"}',
    "web/manifest.json": '{"name": "shop"}',
    "web/.env": "PORT=80\n",
    "empty.txt": "",
}


def source_in(folder):
    return load_tasks(write_rows(folder / "tasks.jsonl", ROW))[0].task.environment.source


def test_only_the_project_is_copied(tmp_path):
    answers = {
        "fix.patch": ROW["patch"],
        "make_tasks.py": f"TESTS = {ROW['test_patch']!r}",
        "out/preds.json": json.dumps({"shop": {"model_patch": patch("shop.py", "a\n", "b\n")}}),
        ".env": "export OPENAI_API_KEY=sk-1\n",
        ".pytest_cache/CACHEDIR.TAG": "",
        "repos_cache/mirrors/a": "",
    }
    folder = write_files(write_shop(tmp_path / "shop"), INNOCENT | answers)
    (folder / "backup.gz").write_bytes(gzip.compress(json.dumps(ROW).encode()))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([ROW]), folder / "tasks.parquet")
    write_source(source_in(folder), tmp_path / "cache", tmp_path / "copy")
    copied = {
        str(path.relative_to(tmp_path / "copy")) for path in (tmp_path / "copy").rglob("*") if path.is_file()
    }
    assert {name for name in copied if not name.startswith(".git/")} == {
        *INNOCENT,
        "shop.py",
        "tests/test_shop.py",
    }


def test_a_cache_in_the_folder_does_not_change_the_task(tmp_path):
    source = source_in(write_shop(tmp_path))
    before = source_key(source, tmp_path / "var/cache")
    write_files(tmp_path, {"var/cache/layers/a": ""})
    assert source_key(source, tmp_path / "var/cache") == before
    write_files(tmp_path, {"var/data.txt": ""})
    assert source_key(source, tmp_path / "var/cache") != before


KEY = "canary-key-in-use"
LOG = "FAILED tests/test_shop.py::test_five_at_three - assert 8 == 15\n"


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (".env.local", "OPENAI_API_KEY=sk-1\n"),
        (".envrc", "export ANTHROPIC_API_KEY='a'\n"),
        ("go.sh", f"curl -H 'Authorization: Bearer {KEY}'\n"),
        ("old.sh", "OPENAI_API_KEY=sk-proj-4aZ81kkd0Qm2LLp9x7 probe-resume run\n"),
        ("history.db", f"\0\0{KEY}\0"),
        ("test_output.txt", LOG),
        ("report.json", json.dumps({"success": ["tests/test_shop.py::test_five_at_three"]})),
        ("page.html", f"<pre>{html.escape(MENDED)}</pre>"),
        ("trace.json", json.dumps({"observation": f"$ cat shop.py\n{MENDED}"})),
        ("shop_fixed.py", MENDED),
        ("tests/test_hidden.py", HIDDEN_TEST),
    ],
)
@pytest.mark.parametrize("packed", [False, True])
def test_a_file_is_withheld_for_what_it_holds(name, text, packed, tmp_path, monkeypatch):
    monkeypatch.setenv("ROUTER_KEY", KEY)
    before = source_key(source_in(write_files(write_shop(tmp_path), INNOCENT)), tmp_path / "cache")
    if packed and not (name.startswith(".env") or "\0" in text):
        with zipfile.ZipFile(tmp_path / "backup", "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr(name, text)
        name = "backup"
    else:
        write_files(tmp_path, {name: text})
    source = source_in(tmp_path)
    assert set(source.withheld) == {name, "tasks.jsonl"}
    assert source_key(source, tmp_path / "cache") == before


def test_code_that_the_fix_borrows_from_and_common_words_stay(tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "EMPTY")
    files = {
        "cart.py": f'"""Carts, which may be EMPTY."""\n\nimport shop\n\n\n{MENDED.replace("bill", "total")}'
    }
    assert source_in(write_files(write_shop(tmp_path), files)).withheld == ("tasks.jsonl",)


def test_a_key_is_withheld_whatever_its_variable_is_called(tmp_path, monkeypatch):
    monkeypatch.setenv("LAB", KEY)
    tasks = write_rows(write_files(write_shop(tmp_path), {"notes": KEY}) / "tasks.jsonl", ROW)
    (loaded,) = load_tasks(tasks, RunOptions(critic_key_variable="LAB"))
    assert "notes" in loaded.task.environment.source.withheld


def test_a_key_in_a_file_that_the_task_needs_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    with (write_shop(tmp_path) / "shop.py").open("a") as file:
        file.write(f"KEY = {KEY!r}\n")
    with pytest.raises(InputError, match=r"shop\.py holds an API key"):
        source_in(tmp_path)


@pytest.mark.slow
def test_our_own_outputs_stay_out_and_leave_the_task_as_it_was(cli, tmp_path):
    def run(*arguments):
        done = cli(*arguments, cwd=tmp_path)
        assert done.returncode == 0, done.stderr
        return done.stdout

    source = source_in(write_shop(tmp_path))
    before = source_key(source, tmp_path / "cache")
    run("grade", "tasks.jsonl", "--predictions", "gold", "--out", "runs/gold")
    run("export", "runs/gold", "--out", "out/export")
    run("export", "runs/gold", "--out", ".")
    run("prompts", "my-prompts")
    run("tiers", "tasks.jsonl", "--out", "tests/tiers.json")
    for form in ("json", "csv", "markdown"):
        (tmp_path / f"figures.{form}").write_text(
            run("report", "runs/gold", f"--{form}", "--html", "page.html")
        )
    assert list(tmp_path.glob("page-trials/*.html"))
    # Even for a batch that loaded its tasks before they appeared.
    assert (
        source_key(source, tmp_path / "cache")
        == source_key(source_in(tmp_path), tmp_path / "cache")
        == before
    )
