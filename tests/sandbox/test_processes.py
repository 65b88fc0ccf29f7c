"""A process may end at any moment while the host looks at it."""

import os
import subprocess
import threading

import pytest

from probe_resume.pipeline.sandbox.local.processes import open_namespace


def test_a_process_that_ends_while_its_namespace_is_opened_has_ended():
    for _ in range(300):
        process = subprocess.Popen(["true"])
        reaper = threading.Thread(target=process.wait)
        reaper.start()
        while (descriptor := open_namespace(process.pid, "pid")) is not None:
            os.close(descriptor)
        reaper.join()
        assert process.returncode == 0


def test_a_refusal_about_a_living_process_is_not_taken_for_its_end(monkeypatch):
    def refuse(*_):
        raise PermissionError

    with monkeypatch.context() as patch, pytest.raises(PermissionError):
        patch.setattr(os, "open", refuse)
        open_namespace(os.getpid(), "pid")
