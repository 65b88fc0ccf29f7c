"""Hidden tests that a key checks out of an image's later git history, which only the base snapshot has."""

import os
import re
import shlex
from dataclasses import dataclass

from probe_resume.pipeline.core.errors import HarnessFault
from probe_resume.pipeline.sandbox.interface import Files, Sandbox, Snapshot

_CHECKOUT = re.compile(r"git checkout ([0-9a-f]{7,64}) +(?:-- +)?([^\n\"\\;&|<>]+)")
_SECONDS_FOR_GIT = 600
_SCRATCH = "/tmp/future-tests"


@dataclass(frozen=True)
class Checkout:
    """`git checkout COMMIT -- PATHS`"""

    commit: str
    paths: tuple[str, ...]

    def files(self, base: Snapshot) -> Files:
        """What it writes. Nothing where the image lacks the commit or one of the paths."""
        paths = shlex.join(self.paths)
        with base.fork() as sandbox:
            script = f"git checkout {self.commit} -- {paths} && git ls-files -z -- {paths} >{_SCRATCH}"
            if _output(sandbox, script) is None:
                return {}
            names = dict(sandbox.read([_SCRATCH]))[_SCRATCH].data.split(b"\0")[:-1]
            return dict(sandbox.read([os.path.join(base.workdir, os.fsdecode(name)) for name in names]))

    def git_objects(self, base: Snapshot) -> Files:
        """A pack with which the command works in a pruned repository. It holds none of the fix."""
        script = (
            f"{{ git rev-parse {self.commit} {self.commit}^{{tree}} &&"
            f" git ls-tree -r -t {self.commit} -- {shlex.join(self.paths)} | cut -f 1 | cut -d ' ' -f 3;"
            f" }} | git pack-objects -q {_SCRATCH}"
        )
        with base.fork() as sandbox:
            if not (name := _output(sandbox, script)):
                return {}
            pack = os.path.join(base.workdir, ".git/objects/pack/pack")
            written = sandbox.read([f"{_SCRATCH}-{name}.pack", f"{_SCRATCH}-{name}.idx"])
            return {path.replace(_SCRATCH, pack): entry for path, entry in written}


def checkouts_in(text: str) -> list[Checkout]:
    """In a script, or in JSON that quotes one."""
    return [
        Checkout(commit, tuple(paths.split())) for commit, paths in _CHECKOUT.findall(text) if paths.strip()
    ]


def _output(sandbox: Sandbox, script: str) -> str | None:
    done = sandbox.shell.run(f"(set -o pipefail; {script}) 2>/dev/null", _SECONDS_FOR_GIT)
    if done.timed_out:
        raise HarnessFault("Reading the hidden tests from the image's history timed out.")
    return None if done.exit_code else done.output.strip()
