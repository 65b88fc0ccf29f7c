"""Few task images have tmux and none can install it, so the terminal tool borrows this machine's."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from glob import glob
from pathlib import Path

from probe_resume.pipeline.core.errors import HarnessFault
from probe_resume.pipeline.core.scratch import scratch_folder
from probe_resume.pipeline.sandbox.interface import Entry, Files, Snapshot
from probe_resume.pipeline.sandbox.layers.host_tools import copy_libraries
from probe_resume.pipeline.sandbox.shell.launch import SYSTEM_PATH

_HOME = "/opt/borrowed-tmux"
_WRAPPER_PATH = "/usr/local/bin/tmux"
BORROWED_PATHS = (_HOME, _WRAPPER_PATH)
_SECONDS = 60
# With its own loader, libraries and locale, it needs nothing from the image but the same processor.
_WRAPPER = """#!/bin/sh
LOCPATH={home}/locale exec {home}/{loader} --library-path {home} {home}/tmux "$@"
"""


@contextmanager
def with_tmux(initial: Snapshot) -> Iterator[Snapshot]:
    """`initial`, or that state with tmux added. Raises HarnessFault where it cannot have one."""
    with initial.fork() as sandbox:
        has_own = sandbox.shell.run("tmux -V", _SECONDS).exit_code == 0
    if has_own:
        yield initial
        return
    with initial.fork(_host_tmux()) as sandbox:
        tried = sandbox.shell.run("tmux -V", _SECONDS)
        if tried.exit_code:
            raise HarnessFault(f"--terminal needs tmux in the task's image: {tried.output.strip()}")
        equipped = sandbox.snapshot()
    with equipped:
        yield equipped


@cache
def _host_tmux() -> Files:
    program = shutil.which("tmux", path=SYSTEM_PATH)
    if not (program and shutil.which("ldd", path=SYSTEM_PATH)):
        raise HarnessFault(
            "--terminal needs tmux, in the task's image or on this machine: `sudo apt-get install tmux`."
        )
    with scratch_folder() as folder:
        copy_libraries([program], Path(folder))
        contents = {path.name: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}
    loader = next(name for name in contents if name.startswith("ld-"))
    contents["tmux"] = Path(program).read_bytes()
    for path in glob("/usr/lib/locale/C.*/LC_CTYPE"):
        contents[path.removeprefix("/usr/lib/")] = Path(path).read_bytes()
    files = {f"{_HOME}/{name}": Entry(data, 0o755) for name, data in contents.items()}
    return files | {_WRAPPER_PATH: Entry(_WRAPPER.format(home=_HOME, loader=loader).encode(), 0o755)}
