"""How a sandbox's first process is started."""

from collections.abc import Iterable
from functools import cache
from importlib.resources import files
from shlex import quote

from probe_resume.pipeline.core.plain import Plain

SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
# Nobody is at the keyboard, so nothing may page or open an editor.
DEFAULT_ENV = {
    "PATH": SYSTEM_PATH,
    "HOME": "/root",
    "TERM": "dumb",
    "PAGER": "cat",
    "GIT_PAGER": "cat",
    "GIT_EDITOR": "true",
}
UNNAMED_JOB = "a background job of the shell"
_KEEPER_MARK = "# keeper"


class Launch(Plain):
    workdir: str
    env: dict[str, str] = {}
    setup: str = ""  # run in each new shell

    def variables(self) -> dict[str, str]:
        return DEFAULT_ENV | self.env

    def argv(self, first: str = ":") -> list[str]:
        """The command line of process 1. It goes on only if the bash code `first` succeeds."""
        setup = f"{self.setup}\ncd {quote(self.workdir)}"
        worker = f"__pr_setup={quote(setup)}\n{_script('worker')}"
        return ["/bin/bash", "-c", f"{_KEEPER_MARK}\n{first} || exit\n{_script('keeper')}", "keeper", worker]


def jobs_among(command_lines: Iterable[str]) -> list[str]:
    """What runs besides the shell, given the command line of each of a sandbox's living processes.

    A job that has not started a program looks like the shell itself, or has no command line for a moment.
    """
    lines = [line for line in command_lines if not line.startswith(f"/bin/bash -c {_KEEPER_MARK}")]
    programs = [line for line in lines if line and not line.startswith("/proc/self/exe --norc")]
    return programs or ([UNNAMED_JOB] if len(lines) > 1 else [])


@cache
def _script(name: str) -> str:
    return files(__package__).joinpath(f"{name}.bash").read_text(encoding="utf-8")
