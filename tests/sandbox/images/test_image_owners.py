"""An image's owners and modes, for root and for a user who has no privilege, as on a cluster."""

import subprocess
import sys

import pytest

from support.lookalike_archives import file, folder, layer, write_layout
from support.ordinary_user import ordinary_home, run_as_ordinary_user

pytestmark = [pytest.mark.slow, pytest.mark.needs("skopeo")]

PROGRAM = """
from probe_resume.pipeline.environments.spec import ImageEnvironment
from probe_resume.pipeline.sandbox.prepare import prepare
from probe_resume.pipeline.sandbox.local.backend import LocalBackend
from probe_resume.pipeline.sandbox.settings import SandboxSettings

environment = ImageEnvironment(image="oci:layout", start_script="echo b >>/shut/a", prune_history=False)
with LocalBackend(SandboxSettings(cache="cache")) as backend, prepare(environment, backend) as prepared:
    with prepared.initial.fork() as sandbox:
        sandbox.shell.run("echo c >>/shut/a", 60)
        with sandbox.snapshot() as snapshot, snapshot.fork() as fork:
            print(fork.shell.run("cat /shut/* /anew/*; stat -c '%u:%g %a' /shut /shut/a /su /far", 60).output)
    for _, files in prepared.initial.stored_layers():  # as the search for answers reads them
        print(*(content.read().decode() for path, content in files() if path == "/shut/a"), end="")
"""


def owned(member, owner):
    member[0].uid = member[0].gid = owner
    return member


@pytest.mark.parametrize("user", ["root", "with subordinate ids", "without"])
def test_files_of_any_owner_and_mode_are_unpacked_changed_forked_searched_and_cleaned(shell_layer, user):
    lower = layer(
        owned(folder("shut", 0o000), 1234),
        owned(file("shut/a", b"a\n", 0o000), 1234),
        file("shut/gone", b"gone\n"),
        file("anew/old", b"old\n"),
        owned(file("su", mode=0o6755), 42),
        owned(file("far"), 65536),  # which root's overseer would take for the host's root
    )
    upper = layer(
        owned(folder("shut", 0o000), 1234),
        file("shut/.wh.gone"),
        file("anew/.wh..wh..opq"),
        file("anew/new", b"new\n", 0o400),
    )
    with ordinary_home() as home:
        write_layout(home / "layout", [shell_layer, lower, upper])

        def run(*arguments):
            if user == "root":
                return subprocess.run([sys.executable, *arguments], cwd=home, capture_output=True, text=True)
            return run_as_ordinary_user(
                home, [sys.executable, *arguments], has_subordinate_ids=user != "without"
            )

        done = run("-c", PROGRAM)
        assert run("-m", "probe_resume", "clean", "--cache", "cache").returncode == 0
        assert not list(home.glob("cache/layers-*"))
    other, owner_of_su = ("0:0", "0:0") if user == "without" else ("1234:1234", "42:42")
    owners = f"{other} 0\n{other} 0\n{owner_of_su} 6755\n0:0 644\n"
    assert (done.stdout, done.stderr) == (f"a\nb\nc\nnew\n{owners}\na\na\nb\n", "")
