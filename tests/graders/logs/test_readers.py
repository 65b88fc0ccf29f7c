"""What holds for every reader, and for the parsers borrowed from the swebench package."""

import pytest

from probe_resume.graders.logs import borrowed, read_log, require_reader
from probe_resume.graders.logs.readers import READERS
from probe_resume.pipeline.core.errors import InputError

ONE_NAME_EACH = sorted({reader: name for name, reader in READERS.items()}.values())


@pytest.mark.parametrize("parser", ONE_NAME_EACH)
def test_a_run_that_never_started_passes_nothing(parser):
    for log in ("", "\n \n", "bash: pytest: command not found\n\0\udcff", "Killed\nok\nOK\nPASSED\n✓\n"):
        assert read_log(parser, log) == {}


@pytest.mark.slow
def test_a_rarer_runner_is_read_by_the_swebench_package():
    assert read_log("parse_log_tap", "ok 1 adds é\r\nnot ok 2 divides\r\n") == {
        "adds é": "passed",
        "divides": "failed",
    }


@pytest.mark.slow
def test_a_report_of_the_wrong_shape_passes_nothing():
    log = './node_modules/.bin/mocha tests/run.js --reporter json\n{"failures": null}'
    assert read_log("parse_log_prismjs", log) == {}


@pytest.mark.slow
def test_a_borrowed_parser_that_takes_too_long_passes_nothing(monkeypatch):
    monkeypatch.setattr(borrowed, "CPU_SECONDS", 0.01)
    assert read_log("parse_log_tap", "ok 1 adds\n" * 500_000) == {}


@pytest.mark.parametrize(
    ("parser", "advice"),
    [
        ("pytest", "Did you mean 'parse_log_pytest'"),
        ("parse_log_tap", r"no reader .* `swebench` extra"),
        ("parse_log_next", "varies with the row's version"),
    ],
)
def test_without_a_reader_the_message_says_what_to_do(monkeypatch, parser, advice):
    monkeypatch.setattr(borrowed, "find_spec", lambda _: None)
    with pytest.raises(InputError, match=advice):
        require_reader(parser)
