"""What people type, and the Pythons that they have."""

import os
import signal
import subprocess
import sys

import pytest

import probe_resume
from probe_resume.pipeline.batch.options import BatchOptions
from probe_resume.pipeline.sandbox.backends import open_backend
from probe_resume.pipeline.sandbox.prepare import prepare
from probe_resume.pipeline.sandbox.settings import SandboxSettings
from support.shop import write_tasks

pytestmark = pytest.mark.slow

LATIN_1 = os.fsdecode(b"caf\xe9")


def test_a_tilde_that_the_shell_left_is_the_home_folder(cli, tmp_path, monkeypatch):
    (work := tmp_path / "work").mkdir()
    there = {"env": {"HOME": str(tmp_path)}, "cwd": work}
    tasks = f"~/{write_tasks(tmp_path).name}"
    for command in (
        ("tiers", tasks, "--out=~/tiers.json"),
        ("grade", tasks, "--predictions=gold", "--tiers=~/tiers.json", "--out=~/run", "--no-validate"),
        ("report", "~/run", "--html=~/page.html"),
    ):
        done = cli(*command, **there)
        assert done.returncode == 0, done.stderr
    assert (tmp_path / "page.html").exists()
    assert not list(work.iterdir())

    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("PROBE_RESUME_CACHE", "~/a")
    assert [result.outcome for result in probe_resume.read_results("~/run")] == ["resolved"]
    assert BatchOptions.gather({}).cache == tmp_path / "a"
    assert BatchOptions.gather({"cache": "~/b"}).cache == tmp_path / "b"


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (("validate", "starter", "--out", ""), "'--out': the path is empty"),
        (("validate", "starter", "--out", "file"), "it is a file"),
        (("prepare", "starter", "--cache", "file"), "it is not a folder"),
        (("tasks", ""), "TASKS is empty"),
        (("tiers", LATIN_1, "--out", "out"), "not valid UTF-8"),
        (("run", "starter", "--model", LATIN_1, "--out", "out"), "--model is not valid UTF-8"),
    ],
)
def test_a_slip_gets_one_message_and_leaves_nothing(cli, tmp_path, command, message):
    (tmp_path / "file").touch()
    done = cli(*command, cwd=tmp_path)
    assert done.returncode == 2
    assert message in done.stderr
    assert os.listdir(tmp_path) == ["file"]


def test_a_reader_that_has_left_causes_no_complaint():
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as closed:
        command = [sys.executable, "-E", "-m", "probe_resume", "tasks", "starter"]
        assert subprocess.run(command, stdout=closed, stderr=subprocess.PIPE).stderr == b""


def test_the_version(cli):
    assert cli("--version").stdout == f"probe-resume {probe_resume.__version__}\n"


def test_sandboxes_need_no_call_that_condas_python_lacks(cache, shop_environment, monkeypatch):
    for module, name in ((os, "pidfd_open"), (os, "copy_file_range"), (signal, "pidfd_send_signal")):
        monkeypatch.delattr(module, name, raising=False)
    with (
        open_backend(SandboxSettings(backend="local", cache=cache)) as backend,
        prepare(shop_environment, backend) as prepared,
        prepared.initial.fork() as sandbox,
    ):
        sandbox.shell.run("echo head >sparse; truncate -s 1M sparse; echo tail >>sparse", 60)
        with sandbox.snapshot() as snapshot, snapshot.fork() as fork:
            assert fork.shell.run("tr -d '\\0' <sparse; wc -c <sparse", 60).output == "head\ntail\n1048581\n"


def test_a_study_of_the_demo_says_that_its_model_is_gone(cli, tmp_path):
    done = cli("demo", "--only", "tally-negative-amounts", "--no-validate", "--out", tmp_path)
    assert (done.returncode, "Traceback" in done.stderr) == (0, False), done.stderr
    done = cli("study", tmp_path)
    assert done.returncode == 2
    assert "scripted model ended with the demo" in done.stderr


def test_a_batch_at_its_cap_says_how_to_go_on(cli, tmp_path):
    costly = ("--price=1000,1000", "--max-cost=0.01", "--no-validate")
    done = cli("demo", "--only", "tally-negative-amounts", *costly, "--out", tmp_path)
    assert done.returncode == 1
    assert "with a higher --max-cost" in done.stderr
