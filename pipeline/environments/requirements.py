"""Installs a row's requirements into what becomes the sandbox's virtual environment."""

import re
from collections.abc import Sequence
from pathlib import Path

from probe_resume.pipeline.core.errors import HarnessFault
from probe_resume.pipeline.core.scratch import scratch_folder
from probe_resume.pipeline.environments.interpreters import Interpreter
from probe_resume.pipeline.environments.package_builds import UnmetRequirements, isolated_uv
from probe_resume.pipeline.environments.spec import BuiltEnvironment
from probe_resume.pipeline.environments.tools import uv

VENV = "/opt/venv"
_BUILD_TOOLS = ("setuptools", "wheel")
# How uv starts a script: a #! line, or two more lines where the path is long or holds a space.
_SHEBANG = re.compile(rb"\A#!(?:/bin/sh\n'''exec' .*\n' '''|\S*python\S*)\n")


def requirements_of(environment: BuiltEnvironment) -> tuple[str, ...]:
    """Agents expect pip. An `install` command has no network, so what it builds with must be there too."""
    return tuple(sorted({*environment.requirements, "pip", *(_BUILD_TOOLS if environment.install else ())}))


def variables_of(environment: BuiltEnvironment, system_path: str) -> dict[str, str]:
    defaults = {
        "PATH": f"{VENV}/bin:{system_path}",
        "VIRTUAL_ENV": VENV,
        "LANG": "C.UTF-8",
        "PIP_NO_INDEX": "1",
        "PIP_NO_BUILD_ISOLATION": "0",  # pip reads this one backwards
        "PIP_DISABLE_PIP_VERSION_CHECK": "1",
        "PIP_ROOT_USER_ACTION": "ignore",
    }
    return defaults | environment.env


def install_requirements(
    requirements: Sequence[str], python: Interpreter, venv: Path, cache: Path, options: Sequence[str] = ()
) -> None:
    """`options` are uv's, to choose wheels for another Python. Without them, bytecode is compiled too."""
    if not options and python.minor_version != "3.6":  # uv needs 3.7 for it
        options = ["--compile-bytecode"]
    venv.mkdir(parents=True)
    with scratch_folder() as scratch:
        # Going through a real virtual environment avoids the layouts that distributions patch in.
        done = uv("venv", "--no-project", "--python", python.executable, scratch)
        if not done.returncode:
            # Copies, since links would share their owner and content with the cache.
            where = ("--link-mode=copy", f"--prefix={venv}", f"--python={scratch}/bin/python")
            arguments = ("pip", "install", *options, *where, "--", *requirements)
            done = isolated_uv(arguments, python, cache, [Path(scratch), venv], requirements)
    if done.returncode:
        raise UnmetRequirements(f"the requirements could not be installed: {done.stderr.strip()[-1500:]}")
    point_scripts_at_venv(venv)


def point_scripts_at_venv(venv: Path, python: str = f"{VENV}/bin/python") -> None:
    if any((venv / name).is_symlink() for name in ("bin", "lib")):  # we would write wherever it leads
        raise HarnessFault("a requirement's build put a link in place of the folder that it installs into")
    for script in venv.glob("bin/*"):
        if script.is_file() and not script.is_symlink():
            script.write_bytes(_SHEBANG.sub(f"#!{python}\n".encode(), script.read_bytes()))
