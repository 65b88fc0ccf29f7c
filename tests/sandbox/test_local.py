"""What only the local backend has to do by itself."""

import os
import signal
import subprocess

import pytest

from probe_resume.pipeline.core.errors import HarnessFault
from probe_resume.pipeline.sandbox.backends import open_backend
from probe_resume.pipeline.sandbox.interface import Wrecked
from probe_resume.pipeline.sandbox.local.processes import ProcessTree
from probe_resume.pipeline.sandbox.prepare import prepare
from probe_resume.pipeline.sandbox.settings import SandboxSettings

FILL = "python -c 'import os, tempfile, time\n{}\nfor f in files: f.write(bytes(60 << 20))\ntime.sleep(50)'"


@pytest.fixture
def tight(cache, shop_environment):
    settings = SandboxSettings(backend="local", cache=cache, max_memory_mb=200, max_disk_mb=100)
    with (
        open_backend(settings) as backend,
        prepare(shop_environment, backend) as prepared,
        prepared.initial.fork() as sandbox,
    ):
        yield sandbox


def test_files_with_no_name_count_against_the_disk_cap(tight):
    with pytest.raises(Wrecked, match="100 MB"):
        tight.shell.run(FILL.format("files = [tempfile.TemporaryFile() for _ in range(3)]"), 100)


def test_files_in_memory_count_against_the_memory_cap(tight):
    files = 'files = [open(os.memfd_create(""), "wb") for _ in range(5)]'
    assert tight.shell.run(FILL.format(files), 100).exit_code == 137


def test_a_process_outside_the_sandbox_is_never_signalled(initial):
    with initial.fork() as sandbox, subprocess.Popen(["cat"], stdin=subprocess.PIPE) as outsider:
        sandbox.tree.send(outsider.pid, signal.SIGKILL)
        outsider.stdin.close()
        assert outsider.wait() == 0


def test_our_own_namespace_is_not_taken_for_a_sandbox():
    with pytest.raises(HarnessFault, match="no process namespace"):
        ProcessTree(os.getpid())
