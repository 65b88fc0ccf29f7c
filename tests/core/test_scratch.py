import subprocess
import sys
import tempfile
from pathlib import Path

from probe_resume.pipeline.core.scratch import scratch_folder, sweep_scratch_folders

DIES = """
import os
from probe_resume.pipeline.core.scratch import scratch_folder
with scratch_folder():
    os._exit(0)
"""


def test_a_sweep_removes_the_folders_of_the_dead_and_only_those(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    subprocess.run([sys.executable, "-c", DIES], check=True)
    (tmp_path / "mine").mkdir()
    with scratch_folder() as living:
        assert len(list(tmp_path.iterdir())) == 3
        sweep_scratch_folders()
        assert set(tmp_path.iterdir()) == {tmp_path / "mine", Path(living)}
    assert list(tmp_path.iterdir()) == [tmp_path / "mine"]
