"""However a file was saved, it gives the same tasks, or one message that says why not."""

import csv
import gzip
import io
import json
import subprocess
import sys

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from probe_resume.pipeline.core.errors import InputError
from probe_resume.pipeline.tasks import files
from probe_resume.pipeline.tasks.load import load_tasks
from support.task_rows import environment_row, write_rows

OTHER = environment_row("007", PASS_TO_PASS=["a", "b"], difficulty=None)
OTHER["environment"] |= {"source": {"git": "git@host:shop.git"}, "env": {"A": "1"}, "install": "make"}
ROWS = [environment_row(base_commit=None), OTHER | {"base_commit": "c0ffee"}]


def lines(rows=ROWS, end="\n"):
    return "".join(json.dumps(row, ensure_ascii=False) + end for row in rows).encode()


def flat(spell, rows=ROWS):
    return [{k: spell(v) if isinstance(v, list | dict) else v for k, v in row.items()} for row in rows]


def table(spell=json.dumps, rename=str, rows=ROWS, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(
        [map(rename, rows[0]), *(row.values() for row in flat(spell, rows))]
    )
    return text.getvalue().encode()


def parquet(rows=ROWS, **options):
    data = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), data, **options)
    return data.getvalue()


FORMS = {
    "list.json": lambda: json.dumps(ROWS, indent=2).encode(),
    "list.jsonl": lambda: json.dumps(ROWS).encode(),
    "lines.json": lines,
    "keyed.json": lambda: json.dumps({row["instance_id"]: row for row in ROWS}).encode(),
    "by-column.json": lambda: json.dumps({k: dict(enumerate(r[k] for r in ROWS)) for k in ROWS[0]}).encode(),
    "pretty.jsonl": lambda: "\n".join(json.dumps(row, indent=1) for row in ROWS).encode(),
    "windows.jsonl": lambda: b"\xef\xbb\xbf" + lines(end="\r\n\r\n"),
    "no-final-newline.jsonl": lambda: lines().rstrip(),
    "packed.jsonl.gz": lambda: gzip.compress(lines()),
    "packed-without-saying.jsonl": lambda: gzip.compress(lines()),
    "json-in-cells.jsonl": lambda: lines(flat(json.dumps)),
    "literals-in-cells.jsonl": lambda: lines(flat(repr)),
    "numeric-version.jsonl": lambda: lines().replace(b'"3.10"', b"3.10"),
    "nan.jsonl": lambda: lines().replace(b"null", b"NaN"),
    "comma.csv": table,
    "literals.csv": lambda: table(repr),
    "excel.csv": lambda: b"\xef\xbb\xbfsep=;\r\n" + table(delimiter=";") + b";;;\r\n\r\n",
    "titled.tsv": lambda: b"My tasks\n\n" + table(delimiter="\t", quoting=csv.QUOTE_ALL),
    "headings.csv": lambda: table(rename=lambda name: f" {name.replace('_', ' ').title()} "),
    "packed.csv.gz": lambda: gzip.compress(table()),
    "rows.parquet": parquet,
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_tasks(tmp_path, name):
    (tmp_path / name).write_bytes(FORMS[name]())
    tasks = load_tasks(str(tmp_path / name))
    assert tasks == load_tasks(write_rows(tmp_path / "clean.jsonl", *ROWS))
    assert [each.task.instance_id for each in tasks] == ["shop-1", "007"]
    assert tasks[0].task.environment.python == "3.10"
    assert tasks[0].task.statement == ROWS[0]["problem_statement"]
    assert tasks[0].key.fail_to_pass == ("tests/test_shop.py::test_vat[it's, 1]",)


@pytest.mark.slow
@settings(derandomize=True, max_examples=60, deadline=None)
@given(names=st.lists(st.text(st.characters(codec="utf-8"))), spell=st.sampled_from([json.dumps, repr]))
def test_any_test_id_survives_a_csv_cell(tmp_path_factory, names, spell):
    path = tmp_path_factory.getbasetemp() / "ids.csv"
    path.write_bytes(table(spell, rows=[environment_row(PASS_TO_PASS=names)]))
    assert load_tasks(str(path))[0].key.pass_to_pass == tuple(names)


def changed(**changes):
    return lines([ROWS[1], environment_row(**changes)])


def in_environment(**changes):
    return changed(environment=ROWS[0]["environment"] | changes)


BAD = [
    (lines() + b'{"instance_id": "x", \n', "line 3: broken JSON"),
    (lines() + b"\n7\n", "line 4: expected an object"),
    (lines() + lines(ROWS[:1]), "line 3: duplicate id 'shop-1', also at .*line 1"),
    (lines().replace(b'"FAIL_TO_PASS"', b'"other"'), "line 1 .*missing `FAIL_TO_PASS`"),
    (lines().replace(b'"instance_id"', b'"id"'), "line 1: missing `instance_id`"),
    (lines().replace(b'"environment"', b'"other"'), "missing `environment` or `image`"),
    (lines().replace(b'"c0ffee"', b"null"), "line 2 .*missing `base_commit`"),
    (changed(problem_statement=" "), "line 2 .*`problem_statement` is empty"),
    (changed(FAIL_TO_PASS="__import__('os').getcwd()"), "neither JSON nor a Python literal"),
    (changed(FAIL_TO_PASS="['a' 'b']"), "NumPy array"),
    (changed(FAIL_TO_PASS="['a' 'b' ... 'y' 'z']"), "neither JSON nor a Python literal"),
    (changed(FAIL_TO_PASS="[" * 100_000), "neither JSON nor a Python literal"),
    (changed(problem_statement="x" * 4_000_001), "`problem_statement` is over the limit of 4,000,000"),
    (changed(instance_id="x" * 1001), "`instance_id` is over the limit of 1,000"),
    (changed(patch=["a"]), "`patch`"),
    (changed(hints_text="HALF").replace(b"HALF", rb"\ud83d"), "`hints_text` holds half of a Unicode"),
    (in_environment(install="HALF").replace(b"HALF", rb"\ud83d"), "`environment.install` holds half"),
    (in_environment(python=3.1), 'Write it as the text "3.10"'),
    (in_environment(requirments=[]), "unknown key `environment.requirments`"),
    (in_environment(source={"sdist": "a==1"}), "needs its sha256"),
    (in_environment(source={"folder": "a", "git": "b"}), "exactly one"),
    (in_environment(source={"folder": "a\0"}), "line 2 .*null"),
    (b"", "holds no tasks"),
    (b"[" * 1_000_000, "nested too deeply"),
    (lines().decode().encode("utf-16"), "Save the file as UTF-8"),
    (gzip.compress(lines())[:-30], "cut-off gzip"),
    (parquet()[:-30], "cut-off Parquet"),
    (table()[:-30], "line 16: broken CSV"),
    (b"instance_id,patch\na,b,c\n", "line 2: 3 cells under a header of 2"),
    (b"instance_id,patch,Patch\na,b,c\n", "same name"),
    (b"version https://git-lfs.github.com/spec/v1\n", "neither JSON nor Parquet"),
]


@pytest.mark.parametrize(("data", "message"), BAD, ids=[message for _, message in BAD])
def test_bad_input_names_the_file_the_row_and_the_cause(tmp_path, data, message):
    (tmp_path / "tasks").write_bytes(data)
    with pytest.raises(InputError, match=message) as caught:
        load_tasks(str(tmp_path / "tasks"))
    assert str(caught.value).startswith(str(tmp_path / "tasks"))


@pytest.mark.parametrize(
    "data",
    [
        lambda: b" " * 2**21,
        lambda: gzip.compress(b" " * 2**21),
        lambda: parquet(
            [{"instance_id": str(n), "patch": "x" * 2**16} for n in range(32)], compression="zstd"
        ),
    ],
    ids=["plain", "gzip", "one value repeated in Parquet"],
)
def test_the_size_limit_counts_unpacked_bytes(tmp_path, monkeypatch, data):
    monkeypatch.setattr(files, "MAX_FILE_BYTES", 2**20)
    (tmp_path / "tasks").write_bytes(data())
    with pytest.raises(InputError, match="over the limit of 1 MiB"):
        list(files.read_rows(tmp_path / "tasks"))


@pytest.mark.slow
def test_the_row_limit(tmp_path):
    (tmp_path / "tasks").write_text("{}\n" * (files.MAX_ROWS + 1))
    with pytest.raises(InputError, match="limit of 500,000 rows"):
        load_tasks(str(tmp_path / "tasks"))


def test_json_lines_need_no_heavy_library(tmp_path):
    code = (
        "import sys; from probe_resume.pipeline.tasks.load import load_tasks; "
        "print(len(load_tasks(sys.argv[1])), {'datasets', 'pyarrow', 'numpy'} & sys.modules.keys())"
    )
    command = [sys.executable, "-c", code, write_rows(tmp_path / "tasks.jsonl", *ROWS)]
    assert subprocess.check_output(command, text=True) == "2 set()\n"
