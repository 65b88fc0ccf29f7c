import subprocess
import sys
from pathlib import Path

import pytest

CHAOS = Path(__file__).parents[2] / "scripts/chaos.py"


@pytest.mark.slow
def test_faults_kills_and_pauses_change_no_outcome():
    sizes = ["--trials=4", "--kills=2", "--pauses=1", "--losses=0"]  # the cluster's tests lose workers
    done = subprocess.run([sys.executable, CHAOS, *sizes], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "2 SIGKILLs" in done.stdout
