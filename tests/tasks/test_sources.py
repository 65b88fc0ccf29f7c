"""What TASKS names: a file, a data set, or a slip."""

import json
import os
import re
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pyarrow
import pyarrow.parquet
import pytest

from probe_resume.pipeline.core.errors import InputError
from probe_resume.pipeline.tasks.load import load_tasks
from support.task_rows import environment_row, older_row, write_rows

CARD = """---
configs:
- config_name: default
  data_files: [{split: dev, path: data/dev.parquet}, {split: test, path: data/test.parquet}]
- config_name: small
  data_files: [{split: only, path: data/small.parquet}]
---
"""
NEEDS_NO_SANDBOX = {"image_assets": {"patch": ["logo.png"]}}  # so it is excluded on loading
LOAD_EACH = """
import sys
from probe_resume.pipeline.core.errors import InputError
from probe_resume.pipeline.tasks.load import load_tasks
for source in sys.argv[1:]:
    try:
        print(load_tasks(source)[0].task.instance_id)
    except InputError as problem:
        print(problem)
"""


def test_the_starter_set_is_found_from_any_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert {each.task.tier for each in load_tasks("starter")} == {"easy", "medium", "hard"}


@pytest.mark.parametrize(
    ("typed", "advice"),
    [
        ("sets/taks.jsonl", "Did you mean sets/tasks.jsonl"),
        ("sets/tasks", "Did you mean sets/tasks.jsonl"),
        ("nowhere/tasks.jsonl", "Give a file"),
        ("./nowhere", "Give a file"),
        ("startr", "Did you mean starter"),
    ],
)
def test_a_mistyped_path_is_not_taken_for_a_hub_name(tmp_path, monkeypatch, typed, advice):
    write_rows(tmp_path / "sets" / "tasks.jsonl", environment_row())
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=f"{typed}: no such file or folder. {advice}"):
        load_tasks(typed)


@pytest.mark.slow
def test_data_sets(tmp_path):
    """`datasets` reads its settings once, so it gets a process of its own, and a closed port as the Hub."""
    folder = tmp_path / "set"
    (folder / "data").mkdir(parents=True)
    (folder / "README.md").write_text(CARD)
    for name in ("dev", "test", "small"):
        table = pyarrow.Table.from_pylist([environment_row(f"from-{name}")])
        pyarrow.parquet.write_table(table, folder / "data" / f"{name}.parquet")
    sources = [f"{folder}{suffix}" for suffix in ("", ":dev", ":small:", ":train")]
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        endpoint = f"http://127.0.0.1:{closed.getsockname()[1]}"
        settings = {"HF_HOME": str(tmp_path / "hf"), "HF_ENDPOINT": endpoint, "HF_HUB_OFFLINE": "1"}
        command = [sys.executable, "-c", LOAD_EACH, *sources, "acme/tasks"]
        shown = subprocess.check_output(command, env=os.environ | settings, text=True).splitlines()
    assert shown[:3] == ["from-test", "from-dev", "from-small"]
    assert "Name one of dev, test" in shown[3]
    assert shown[4].startswith("acme/tasks: no such file or folder, and the Hub failed")


class Hub(BaseHTTPRequestHandler):
    """One data set with two commits. `main` is the one that the server's `head` names."""

    def do_HEAD(self):
        self.answer()

    def do_GET(self):
        self.wfile.write(self.answer())

    def answer(self):
        named = re.search(r"[ab]{40}", self.path)
        commit = named[0] if named else self.server.head
        body = json.dumps(older_row(instance_id=f"from-{commit[0]}", **NEEDS_NO_SANDBOX)).encode()
        if "/tree/" in self.path:
            body = json.dumps(
                [{"type": "file", "path": "test.jsonl", "size": len(body), "oid": commit}]
            ).encode()
        elif self.path.startswith("/api/"):
            about = {"id": "acme/tasks", "sha": commit, "siblings": [{"rfilename": "test.jsonl"}]}
            body = json.dumps(about).encode()
        self.send_response(200)
        for name, value in {"X-Repo-Commit": commit, "ETag": commit, "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        return body

    def log_message(self, *_):
        pass


@pytest.mark.slow
def test_a_run_keeps_the_hubs_commit_when_the_data_set_moves_on(tmp_path, cli):
    def validate(out, source="acme/tasks", **more):
        settings = {"HF_HOME": str(tmp_path / "hf"), "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}"}
        done = cli("validate", source, "--out", tmp_path / out, env=settings | more)
        assert done.returncode == 0, done.stderr
        manifest = json.loads((tmp_path / out / "manifest.json").read_text())
        return manifest["source"], list(manifest["tasks"])

    first, second = ((f"acme/tasks@{letter * 40}", [f"from-{letter}"]) for letter in "ab")
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        try:
            hub.head = "a" * 40
            assert validate("one") == first
            hub.head = "b" * 40
            assert validate("one") == first
            assert validate("two") == second
        finally:
            hub.shutdown()
    assert validate("offline", first[0], HF_HUB_OFFLINE="1") == first


def test_bad_input_is_one_message_and_status_2(tmp_path, cli):
    refused = cli("tasks", write_rows(tmp_path / "t.jsonl", environment_row(), environment_row()))
    assert (refused.returncode, refused.stdout, refused.stderr.count("\n")) == (2, "", 1)
    assert "t.jsonl, line 2: duplicate id 'shop-1'" in refused.stderr
