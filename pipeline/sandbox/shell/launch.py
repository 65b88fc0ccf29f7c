"""How a sandbox's first process is started."""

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


def is_shell_itself(command_line: str) -> bool:
    return command_line.startswith((f"/bin/bash -c {_KEEPER_MARK}", "/proc/self/exe --norc"))


@cache
def _script(name: str) -> str:
    return files(__package__).joinpath(f"{name}.bash").read_text(encoding="utf-8")
