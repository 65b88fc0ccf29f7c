"""An image under a user who has no privilege, as on a cluster."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from support.lookalike_archives import file, folder, layer, write_layout

pytestmark = pytest.mark.slow

# Root runs it once first, since our own code may lie where no other user can import it.
PROGRAM = """
import os, sys
from probe_resume.pipeline.environments.spec import ImageEnvironment
from probe_resume.pipeline.sandbox.prepare import prepare
from probe_resume.pipeline.sandbox.local.backend import LocalBackend
from probe_resume.pipeline.sandbox.settings import SandboxSettings

def run(cache):
    environment = ImageEnvironment(image="oci:layout", start_script="echo b >>/shut/a", prune_history=False)
    with LocalBackend(SandboxSettings(cache=cache)) as backend:
        with prepare(environment, backend) as prepared, prepared.initial.fork() as sandbox:
            sandbox.shell.run("echo c >>/shut/a", 60)
            with sandbox.snapshot() as snapshot, snapshot.fork() as fork:
                return fork.shell.run("cat /shut/* /anew/*", 60).output

if os.geteuid() == 0:
    run("roots")
    os.setgroups([]), os.setgid(65534), os.setuid(65534)
print(run("users"), end="")
"""


@pytest.mark.needs("skopeo")
def test_unpacks_changes_and_forks_files_of_any_owner_and_mode(shell_layer):
    foreign = file("shut/a", b"a\n", 0o000)
    foreign[0].uid = foreign[0].gid = 1234
    lower = layer(folder("shut", 0o000), foreign, file("shut/gone", b"gone\n"), file("anew/old", b"old\n"))
    upper = layer(file("shut/.wh.gone"), file("anew/.wh..wh..opq"), file("anew/new", b"new\n", 0o400))
    with tempfile.TemporaryDirectory() as home:  # pytest's own folders are closed to other users
        os.chmod(home, 0o777)
        write_layout(Path(home, "layout"), [shell_layer, lower, upper])
        done = subprocess.run(
            [sys.executable, "-c", PROGRAM],
            cwd=home,
            env={"PATH": os.environ["PATH"], "HOME": home},
            capture_output=True,
            text=True,
        )
    assert (done.stdout, done.stderr) == ("a\nb\nc\nnew\n", "")
