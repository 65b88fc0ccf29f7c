"""What users stored with a release must open in every later one. Never regenerate these folders."""

import json
import shutil
from pathlib import Path

import pytest

import probe_resume
from probe_resume.pipeline.agents.models.scripted import ScriptedServer
from probe_resume.pipeline.runs.manifest import read_run_manifest
from support.shop import PYTHON, write_tasks
from support.shop_agents import mending, rows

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


def test_a_run_of_format_1_is_regraded_from_its_patches(tmp_path, cache):
    tasks = str(write_tasks(tmp_path))
    probe_resume.regrade(FORMAT_1 / "run", tmp_path / "new", tasks=tasks, cache=cache)
    [old], [new] = rows(FORMAT_1 / "run"), rows(tmp_path / "new")
    assert (new["format"], new["outcome"], new["cost_usd"]) == (2, "resolved", old["cost_usd"])
    claims = [(each["verdict"], each["resolved"], each["earlier_grade"]) for each in new["claims"]]
    assert claims == [("reject", False, False), ("accept", True, False)]


@pytest.mark.skipif(PYTHON != "3.11", reason="the stored run's task names Python 3.11")
def test_a_run_of_format_1_goes_on_with_its_own_prompts(tmp_path, cache):
    run = shutil.copytree(FORMAT_1 / "run", tmp_path / "run")
    manifest = run / "manifest.json"
    manifest.write_text(manifest.read_text().replace('"scripted": true', '"scripted": false'))
    with ScriptedServer(mending) as server:
        model = {"model": "scripted", "base_url": server.base_url, "price": "1,2"}
        batch = probe_resume.run(write_tasks(tmp_path), run, **model, trials=2, cache=cache)
    assert (batch.outcomes, len(server.requests)) == ({"resolved": 2}, 4)
    old, new = (
        {
            event["text"]
            for event in map(json.loads, path.read_text().splitlines())
            if event["kind"] == "prompt"
        }
        for path in sorted(run.rglob("transcript.jsonl"))
    )
    assert max(old, key=len) in new  # the critic's system prompt


def test_a_run_of_format_1_keeps_its_preset_although_our_adapter_has_changed(tmp_path):
    text = (FORMAT_1 / "run/manifest.json").read_text().replace('"agent": null', '"agent": "mini-swe-agent"')
    (tmp_path / "manifest.json").write_text(text.replace('"agent_content": null', '"agent_content": "then"'))
    old = read_run_manifest(tmp_path)
    same = old.model_copy(update={"hashes": old.hashes | {"agent": "now"}})
    assert old.differences(same, []) == []
    other = same.model_copy(update={"noted": old.noted | {"agent": None}})
    assert old.differences(other, []) == ['--agent was "mini-swe-agent", and is now null']
