"""What users stored with a release must open in every later one. Never regenerate these folders."""

import json
import shutil
from pathlib import Path

import pytest

import probe_resume
from probe_resume.pipeline.runs.manifest import read_run_manifest
from support.shop import write_tasks
from support.shop_agents import rows

pytestmark = pytest.mark.slow

FORMAT_1 = Path(__file__).with_name("format-1")


def test_a_run_and_a_task_manifest_of_format_1(cli, tmp_path):
    run = shutil.copytree(FORMAT_1 / "run", tmp_path / "run")
    assert read_run_manifest(run).settings["max_rounds"] == 6
    report = json.loads(cli("report", run, "--json", "--tiers", FORMAT_1 / "task-manifest.json").stdout)
    assert [report["tiers"]["easy"][name]["rate"] for name in ("first_claim", "submitted")] == [0, 1]
    [page] = (run / "report-trials").glob("*.html")
    assert "bill(3, 5) must be 15" in page.read_text()
    assert cli("export", run, "--out", tmp_path / "exported").returncode == 0
    assert any("unit_price * units" in path.read_text() for path in (tmp_path / "exported").rglob("*.jsonl"))


def test_a_run_of_format_1_keeps_its_grades_since_it_kept_no_states(tmp_path, cache):
    tasks = str(write_tasks(tmp_path))
    probe_resume.regrade(FORMAT_1 / "run", tmp_path / "new", tasks=tasks, cache=cache)
    [old], [new] = rows(FORMAT_1 / "run"), rows(tmp_path / "new")
    assert (new["format"], new["outcome"], new["cost_usd"]) == (3, "resolved", old["cost_usd"])
    claims = [(each["verdict"], each["resolved"], each["earlier_grade"]) for each in new["claims"]]
    assert claims == [("reject", False, True), ("accept", True, True)]
