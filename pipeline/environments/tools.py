"""Runs uv on the host, for work that runs no package's code. The rest goes through package_builds."""

import subprocess
from pathlib import Path

from uv import find_uv_bin


def uv(*arguments: str | Path) -> subprocess.CompletedProcess[str]:
    # Run from /, so that no project which we happen to stand in has a say.
    command = [find_uv_bin(), "--quiet", *arguments]
    return subprocess.run(command, capture_output=True, text=True, cwd="/", stdin=subprocess.DEVNULL)
