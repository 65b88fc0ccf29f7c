"""--backend module:attribute"""

import subprocess
import sys

import pytest

import probe_resume
from support.shop import write_tasks
from support.task_rows import write_files

OUTSIDE = """
from probe_resume import Backend
from probe_resume.pipeline.sandbox.local.backend import LocalBackend

class Mine(LocalBackend):
    name = "mine"

class Unfinished(Backend):
    def close(self): ...
"""
ITS_TESTS = """
import os
import pytest
from probe_resume import SandboxSettings
from probe_resume.conformance import *

@pytest.fixture(scope="session")
def backend_settings():
    return SandboxSettings(backend="outside_backend:Mine", cache=os.environ["CACHE"])
"""


@pytest.fixture
def package(tmp_path, monkeypatch):
    folder = write_files(tmp_path / "package", {"outside_backend.py": OUTSIDE, "test_mine.py": ITS_TESTS})
    monkeypatch.syspath_prepend(folder)
    return folder


@pytest.mark.slow
def test_an_outside_backend_grades(package, tmp_path, cache):
    options = {"backend": "outside_backend:Mine", "cache": cache, "no_validate": True}
    probe_resume.grade(write_tasks(tmp_path), "gold", tmp_path / "out", **options)
    [result] = probe_resume.read_results(tmp_path / "out")
    assert (result.backend, result.outcome) == ("mine", "resolved")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("dokcer", "--backend: give auto, local"),
        ("outside_backend:Unfinished", "does not define base, check, derive, sweep, name"),
        ("pathlib:Path", "not a subclass"),
    ],
)
def test_a_slip_is_named(package, tmp_path, cache, name, message):
    with pytest.raises(probe_resume.InputError, match=message):
        probe_resume.grade(write_tasks(tmp_path), "gold", tmp_path / "out", backend=name, cache=cache)


@pytest.mark.slow
def test_an_outside_package_runs_the_conformance_suite(package, cache, monkeypatch):
    monkeypatch.setenv("CACHE", str(cache))
    command = [sys.executable, "-m", "pytest", "-q", "-k", "clean_work_tree or file_by_file or no_host_file"]
    done = subprocess.run(command, cwd=package, capture_output=True, text=True)
    assert "3 passed" in done.stdout, done.stdout
