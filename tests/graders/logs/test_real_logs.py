"""The readers on SWE-bench's own logs and ids."""

import gzip
import json

import pyarrow.parquet
import pytest

from probe_resume.graders.logs import read_log, require_reader
from probe_resume.graders.logs.readers import READERS

GOOD = {"FAIL_TO_PASS": ("passed", "xfailed"), "PASS_TO_PASS": ("passed", "xfailed", "skipped")}
# Each prints "... ok" on the line of an earlier test whose subtest failed. The official parser misses them.
PASSED_UNSEEN = {
    ("django__django-13512", "test_label_for_field (admin_utils.tests.UtilsTests)"),
    ("django__django-14792", "test_is_aware (utils_tests.test_timezone.TimezoneTests)"),
}


def json_lines(path):
    with gzip.open(path) as lines:
        return [json.loads(line) for line in lines]


def listed(row, kind):
    return json.loads(row[kind]) if isinstance(row[kind], str) else row[kind]


@pytest.fixture(scope="module")
def rows(shared_data):
    folder = shared_data / "swebench"
    return {
        "verified": json_lines(folder / "verified.jsonl.gz"),
        "lite": pyarrow.parquet.read_table(folder / "lite.parquet").to_pylist(),
        "multilingual": pyarrow.parquet.read_table(folder / "multilingual.parquet").to_pylist(),
    }


def test_real_logs_get_the_official_verdicts(shared_data, rows, official):
    verified = {row["instance_id"]: row for row in rows["verified"]}
    verdicts, differing = [], set()
    for record in json_lines(shared_data / "swebench/verified_logs.jsonl.gz"):
        row = verified[record["instance_id"]]
        log = record["test_output"].split(">>>>> Start Test Output")[1].split(">>>>> End Test Output")[0]
        ours, theirs = read_log(row["log_parser"], log), official(row["log_parser"], log)
        judged = {(kind, test): ours.get(test) in GOOD[kind] for kind in GOOD for test in listed(row, kind)}
        verdicts.append(all(judged.values()))
        assert verdicts[-1] == record["resolved"], row["instance_id"]
        for (kind, test), good in judged.items():
            assert test not in theirs or good == (theirs[test] in GOOD[kind]), test
            if good != (test in record["tests_status"][kind]["success"]):
                differing.add((row["instance_id"], test))
                assert f" ... {test} ... ok\n" in log
    assert (len(verdicts), sum(verdicts), differing) == (98, 73, PASSED_UNSEEN)


def test_every_row_has_a_reader_and_python_rows_need_no_extra(rows):
    assert {row["log_parser"] for row in rows["verified"] + rows["lite"]} <= READERS.keys()
    for parser in {row["log_parser"] for row in rows["multilingual"]}:
        require_reader(parser)


def passing_line(parser, test):
    match parser.removeprefix("parse_log_"):
        case "django":
            return f"{test} ... ok"
        case "sympy":
            return f"{test} ok"
        case "gotest":
            return f"--- PASS: {test} (0.00s)"
        case "cargo":
            return f"test {test} ... ok"
        case "jest" | "immutable_js" | "vitest":
            return f"  ✓ {test}"
        case "maven":
            return f"+ mvnd test -Dtest={test}\n[INFO] BUILD SUCCESS"
        case "phpunit":
            return "{} (Some\\Name)\n ✔ {}".format(*test.split(" > ", 1))
        case "rspec_transformed_json":
            return f"{test} - passed"
    return f"PASSED {test}"


def test_every_listed_id_can_be_read_back(rows):
    """Ids carry the quirks of the parsers that made them. One that we cannot give would fail its task."""
    tests = {}
    for row in (row for each in rows.values() for row in each if row["log_parser"] in READERS):
        tests.setdefault(row["log_parser"], set()).update(*(listed(row, kind) for kind in GOOD))
    lost = []
    for parser, ids in tests.items():
        found = read_log(parser, "\n".join(passing_line(parser, test) for test in sorted(ids)))
        lost += [(parser, test) for test in ids if found.get(test) != "passed"]
    assert lost == []
    assert sum(map(len, tests.values())) == 44_832
