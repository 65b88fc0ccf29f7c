"""What users stored with a release must open in every later one. Never regenerate these folders."""

import json
import shutil
from pathlib import Path

from probe_resume.pipeline.runs.manifest import read_run_manifest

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
