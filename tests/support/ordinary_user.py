"""Runs a program as a user who has no privilege, with or without subordinate ids, in private mounts."""

import os
import shlex
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from probe_resume.pipeline.core.cache import remove
from support.needs import require

NOBODY = 65534
NEEDED = (Path(sys.base_prefix), Path(sys.prefix), Path(__file__).parents[2])
_NOT_INHERITED = ("PYTEST_", "XDG_", "DOCKER_", "UV_CACHE", "TMPDIR")
_NO_ENGINE = {"DOCKER_HOST": "unix:///nonexistent/docker.sock"}


@contextmanager
def ordinary_home():
    """A folder of that user's. pytest's own are closed to other users."""
    if os.geteuid():
        pytest.skip("only root can become another user")
    home = Path(tempfile.mkdtemp(prefix="probe-resume-ordinary-"))
    try:
        os.chown(home, NOBODY, NOBODY)
        yield home
    finally:
        remove(home)


def run_as_ordinary_user(home, argv, *, has_subordinate_ids):
    if has_subordinate_ids:
        require("newuidmap")
    (home / "subids").write_text("nobody:300000:65536\n" if has_subordinate_ids else "")
    steps = [
        *(f"mount --bind {home}/subids {file}" for file in ("/etc/subuid", "/etc/subgid")),
        *_opening_the_way_to(NEEDED, home),
        f'exec setpriv --reuid {NOBODY} --regid {NOBODY} --clear-groups "$@"',
    ]
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(_NOT_INHERITED)}
    return subprocess.run(
        ["unshare", "--mount", "sh", "-ec", "\n".join(steps), "sh", *map(str, argv)],
        cwd=home,
        env=inherited | {"HOME": str(home), "PROBE_RESUME_CACHE": str(home / "cache")} | _NO_ENGINE,
        capture_output=True,
        text=True,
    )


def _opening_the_way_to(folders, home):
    """Commands that cover each closed parent, such as /root, with one that holds only what is needed."""
    children = {}
    for folder in map(Path.resolve, folders):
        for child in (folder, *folder.parents[:-1]):
            if not child.parent.stat().st_mode & 0o001:
                children.setdefault(child.parent, set()).add(child.name)
    for number, closed in enumerate(sorted(children)):
        aside, place = f"{home}/.closed-{number}", shlex.quote(str(closed))
        yield f"mkdir -p {aside}; mount --rbind {place} {aside}; mount -t tmpfs -o mode=755 open {place}"
        for name in map(shlex.quote, children[closed]):
            yield f"mkdir {place}/{name}; mount --rbind {aside}/{name} {place}/{name}"
        yield f"umount --lazy {aside}"
