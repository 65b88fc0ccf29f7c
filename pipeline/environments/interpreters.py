"""Finds the Python that a row names."""

import os
import subprocess
import sys
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from probe_resume.pipeline.core.errors import HarnessFault
from probe_resume.pipeline.core.plain import Plain
from probe_resume.pipeline.environments.tools import uv

_DESCRIBE = """
import json, os, sys, sysconfig
print(json.dumps({
    "executable": os.path.realpath(sys.executable),
    "version": ".".join(map(str, sys.version_info[:3])),
    "prefix": sys.prefix,
    "stdlib": os.path.dirname(os.__file__),
    "include": sysconfig.get_config_var("INCLUDEPY"),
}))
"""


class Interpreter(Plain):
    executable: str
    version: str
    prefix: str
    stdlib: str
    include: str

    @property
    def minor_version(self) -> str:
        return self.version.rpartition(".")[0]


@cache
def find_interpreter(version: str, download: bool = True) -> Interpreter:
    """`version` is a prefix, such as 3.11 or 3. Looks at our own Python, pyenv's, and then uv's."""
    for executable in _candidates(version, download):
        python = _describe(os.path.realpath(executable))
        if python and f"{python.version}.".startswith(f"{version}."):
            return python
    raise HarnessFault(
        f"Python {version} was not found and could not be downloaded. Install it with uv, pyenv or "
        "your package manager."
    )


def own_interpreter() -> Interpreter:
    return find_interpreter(f"{sys.version_info.major}.{sys.version_info.minor}")


def _candidates(version: str, download: bool) -> Iterator[str]:
    yield f"{sys.base_prefix}/bin/python{sys.version_info.major}.{sys.version_info.minor}"
    pyenv = Path(os.environ.get("PYENV_ROOT") or Path.home() / ".pyenv")
    yield from map(str, sorted(pyenv.glob(f"versions/{version}*/bin/python"), reverse=True))
    find = ("python", "find", "--system", "--no-project", "--", version)
    yield uv(*find).stdout.strip()
    if download:
        uv("python", "install", "--no-bin", "--", version)
        yield uv(*find).stdout.strip()


@cache
def _describe(executable: str) -> Interpreter | None:
    if not os.path.isfile(executable):
        return None
    answer = subprocess.run([executable, "-I", "-S", "-c", _DESCRIBE], capture_output=True)
    return None if answer.returncode else Interpreter.model_validate_json(answer.stdout)
