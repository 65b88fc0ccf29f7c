import json

import pytest

from probe_resume.pipeline.core.errors import InputError
from probe_resume.pipeline.runs.results import MAX_LINE_BYTES, read_results
from support.made_up_results import row


def line(task, **fields):
    return json.dumps(row(task, **fields), ensure_ascii=False).encode()


def ids_in(folder, content):
    (folder / "results.jsonl").write_bytes(content)
    return [result.instance_id for result in read_results(folder)]


@pytest.mark.parametrize(
    "layout",
    [b"%s\n%s\n", b"%s\n%s", b"\xef\xbb\xbf%s\r\n%s\r\n", b"\n%s\n \n\n%s\n\n", b"%s\n\xef\xbb\xbf%s\n"],
)
def test_files_as_people_save_them(tmp_path, layout, capsys):
    assert ids_in(tmp_path, layout % (line("a\u2028é"), line("b", my_column=1))) == ["a\u2028é", "b"]
    assert not capsys.readouterr().err


def test_a_last_line_torn_at_any_byte_is_skipped_with_a_notice(tmp_path, caplog):
    last = line('é漢😀\\"\x01', cost_usd=1.5e-7)
    for size in range(1, len(last)):
        assert ids_in(tmp_path, line("a") + b"\n" + last[:size]) == ["a"]
        assert "line 2: skipped" in caplog.records.pop().message


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (line("b")[:30] + b"\n", "Invalid JSON"),
        (b"task,outcome", "Invalid JSON"),
        (line("b").decode().encode("utf-16"), "UTF-8"),
        (b"[1]", "not a JSON object"),
        (b'{"instance_id": "b"}', "model is missing"),
        (line("b", outcome="passed"), "outcome is 'passed'"),
        (line("a"), "already on line 1"),
        (line("b", format=99), "format 99.*Upgrade"),
        (b'{"format": 99, "task": "b"}', "format 99.*Upgrade"),
        (line("b", cost_usd=float("nan")), "cost or time is nan"),
        (line("b", seconds=-1), "cost or time is -1"),
        (line("b", submitted=1), "not an index"),
    ],
)
def test_a_bad_line_is_named_with_its_cause(tmp_path, content, cause):
    with pytest.raises(InputError, match=f"results.jsonl, line 3: .*{cause}"):
        ids_in(tmp_path, line("a") + b"\n\n" + content)


def test_an_endless_line_is_refused(tmp_path):
    with pytest.raises(InputError, match="line 1: longer than 16 MB"):
        ids_in(tmp_path, b"x" * (MAX_LINE_BYTES + 1))


def test_a_folder_with_no_results(tmp_path):
    with pytest.raises(InputError, match=r"results\.jsonl: No such file"):
        list(read_results(tmp_path))
