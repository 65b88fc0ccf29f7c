"""An `environment` row as images on top of the base image: its Python, the requirements, the source."""

import re
import tarfile
import tempfile
from collections.abc import Sequence
from pathlib import Path
from shlex import quote

from probe_resume.pipeline.core.errors import HarnessFault
from probe_resume.pipeline.core.plain import Plain
from probe_resume.pipeline.environments.interpreters import own_interpreter
from probe_resume.pipeline.environments.package_builds import UnmetRequirements
from probe_resume.pipeline.environments.requirements import VENV, install_requirements
from probe_resume.pipeline.sandbox.docker.container import Container
from probe_resume.pipeline.sandbox.interface import Shell

_SECONDS_TO_COMPILE = 1800
_GLIBC_TARGETS = (17, 28, *range(31, 41))  # those that uv knows

# The image's own packages go, since pip vendors whole projects and one of them may hold the fix.
_MAKE_VENV = f"""
import compileall, os, re, shutil, site, sys, venv
venv.create("{VENV}", symlinks=True)
library = os.path.dirname(os.__file__)
for folder in site.getsitepackages() + [library + "/ensurepip/_bundled", "/usr/share/python-wheels"]:
    shutil.rmtree(folder, ignore_errors=True)
compileall.compile_dir(library, quiet=2, rx=re.compile("/tests?/|/idlelib/"))
"""
_DESCRIBE = """
import json, os, platform
libc = os.confstr("CS_GNU_LIBC_VERSION") if "CS_GNU_LIBC_VERSION" in os.confstr_names else ""
print(json.dumps({"version": platform.python_version(), "machine": platform.machine(), "libc": libc or ""}))
"""


class Target(Plain):
    """The container's Python, for which wheels are chosen here."""

    version: str
    machine: str
    libc: str  # such as "glibc 2.36"; empty for musl

    @property
    def platform(self) -> str:
        if not self.libc:
            return f"{self.machine}-unknown-linux-musl"
        minor = int(self.libc.split(".")[1])
        return f"{self.machine}-manylinux_2_{max(known for known in _GLIBC_TARGETS if known <= minor)}"


def make_venv(shell: Shell, wanted: str, base_image: str) -> None:
    """`wanted` is a prefix of the version, such as 3.11 or 3."""
    for python in (f"python{'.'.join(wanted.split('.')[:2])}", "python3", "python"):
        answer = shell.run(f"{quote(python)} -V", _SECONDS_TO_COMPILE)
        if re.match(rf"Python {re.escape(wanted)}\b", answer.output):
            _run(shell, f"{quote(python)} -I -W ignore -c {quote(_MAKE_VENV)}")
            return
    raise UnmetRequirements(
        f"The base image {base_image} has no Python {wanted}. Name another with --base-image, in which "
        "{python} stands for the row's version."
    )


def add_requirements(
    requirements: Sequence[str], shell: Shell, container: Container, scratch: Path, cache: Path
) -> None:
    """The container has no network, so they are fetched here."""
    target = Target.model_validate_json(_run(shell, f"{VENV}/bin/python -I -c {quote(_DESCRIBE)}"))
    prefix = scratch / "root" / VENV[1:]
    options = ("--python-version", target.version, "--python-platform", target.platform)
    install_requirements(requirements, own_interpreter(), prefix, cache, options)
    for library in list(prefix.glob("lib/python*")):
        library.rename(library.with_name(f"python{target.version.rpartition('.')[0]}"))
    upload_folder(prefix, VENV, container)
    _run(shell, f"{VENV}/bin/python -I -W ignore -m compileall -qq -j 0 {VENV}/lib || true")


def upload_folder(folder: Path, destination: str, container: Container) -> None:
    def as_roots(member: tarfile.TarInfo) -> tarfile.TarInfo:
        return member.replace(uid=0, gid=0, uname="", gname="", mtime=int(member.mtime), deep=False)

    with tempfile.TemporaryFile(dir=folder.parent) as archive:
        with tarfile.open(fileobj=archive, mode="w") as tar:
            tar.add(folder, destination, filter=as_roots)
        archive.seek(0)
        container.upload(archive)


def _run(shell: Shell, command: str) -> str:
    result = shell.run(command, _SECONDS_TO_COMPILE, max_output=2000)
    if result.exit_code:
        raise HarnessFault(f"the base image's Python failed: {result.output.strip()}")
    return result.output
