"""Few task images have tmux and none can install it, so the terminal tool borrows this machine's."""

from collections.abc import Iterator
from contextlib import contextmanager

from probe_resume.pipeline.core.errors import HarnessFault
from probe_resume.pipeline.sandbox.interface import Snapshot
from probe_resume.pipeline.sandbox.layers.host_tools import borrowed_program

_HOME = "/opt/borrowed-tmux"
_WRAPPER_PATH = "/usr/local/bin/tmux"
BORROWED_PATHS = (_HOME, _WRAPPER_PATH)
_SECONDS = 60


@contextmanager
def with_tmux(initial: Snapshot) -> Iterator[Snapshot]:
    """`initial`, or that state with tmux added. Raises HarnessFault where it cannot have one."""
    with initial.fork() as sandbox:
        has_own = sandbox.shell.run("tmux -V", _SECONDS).exit_code == 0
    if has_own:
        yield initial
        return
    with initial.fork(borrowed_program("tmux", _HOME, _WRAPPER_PATH)) as sandbox:
        tried = sandbox.shell.run("tmux -V", _SECONDS)
        if tried.exit_code:
            raise HarnessFault(f"--terminal needs tmux in the task's image: {tried.output.strip()}")
        equipped = sandbox.snapshot()
    with equipped:
        yield equipped
