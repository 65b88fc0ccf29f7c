"""The few files that a fresh shell shares with the services beside it: their sockets and their logs."""

import json
import os
import re
import subprocess
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from probe_resume.pipeline.core.errors import HarnessFault
from probe_resume.pipeline.sandbox.live import mounting

MAX_SHARED_FILES = 200


def share_files(services: list[int], shell: int, reserved: Iterable[str]) -> None:
    """`services` and `shell` are processes. Nothing at or below a `reserved` path is shared."""
    table = Path(f"/proc/{shell}/net/unix").read_text(errors="surrogateescape")  # the network is one
    sockets = re.findall(r"^(?:\S+ +){7}(/.*)$", table, re.MULTILINE)
    logs = [path for path in _open_files(services) if path.startswith(mounting.LOGS)]
    if paths := [*dict.fromkeys([*sockets, *logs])][:MAX_SHARED_FILES]:
        request = {"source": services[0], "target": shell, "paths": paths, "reserved": [*reserved]}
        done = subprocess.run(
            [sys.executable, "-IS", mounting.__file__],
            input=json.dumps(request),
            capture_output=True,
            text=True,
        )
        if done.returncode:
            raise HarnessFault(f"the services' sockets and logs cannot be shared: {done.stderr.strip()}")


def _open_files(pids: list[int]) -> Iterator[str]:
    for pid in pids:
        with suppress(FileNotFoundError, ProcessLookupError):  # it has ended
            for link in Path(f"/proc/{pid}/fd").iterdir():
                with suppress(FileNotFoundError):
                    yield os.readlink(link)
