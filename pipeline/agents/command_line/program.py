"""An agent's program as one archive that runs in any Linux root and shares nothing with the task's Python.

It holds a Python with its own loader and libraries, the relay, the agent's requirements and its files.
"""

import os
import platform
import shutil
import subprocess
import sys
import tarfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path

from probe_resume.pipeline.agents.command_line.spec import AgentSpec
from probe_resume.pipeline.core.cache import cached, remove
from probe_resume.pipeline.core.errors import HarnessFault
from probe_resume.pipeline.core.plain import digest
from probe_resume.pipeline.environments.interpreters import Interpreter, find_interpreter
from probe_resume.pipeline.environments.package_builds import isolated_uv
from probe_resume.pipeline.environments.requirements import point_scripts_at_venv
from probe_resume.pipeline.sandbox.interface import Entry, Snapshot
from probe_resume.pipeline.sandbox.layers.host_tools import copy_libraries

# Places in the sandbox.
HOME = "/opt/probe-resume-agent"
ARCHIVE = f"{HOME}/program.tar.gz"
PROGRAM = f"{HOME}/program"
ROUND = f"{HOME}/round"
OUR_PATHS = (ARCHIVE, PROGRAM, ROUND)  # no part of the agent's work
RUNTIME = f"{PROGRAM}/.runtime"
PYTHON = f"{RUNTIME}/python"
RELAY = f"{RUNTIME}/relay.py"
SCRIPTS = f"{RUNTIME}/packages/bin"

_SOURCES = (Path(__file__), *map(Path(__file__).with_name, ("relay.py", "startup.py")))
_UNUSED_IN_STDLIB = shutil.ignore_patterns(
    *("site-packages", "dist-packages", "sitecustomize.*", "config-*", "*.opt-?.pyc", "test", "_test*"),
    *("ensurepip", "idlelib", "lib2to3", "pydoc_data", "*tkinter*", "turtle*"),
)
_NPM_CPUS = {"x86_64": "x64", "aarch64": "arm64"}
_NOT_PROJECTS = {"bin", "docs", "examples", "scripts", "test", "tests"}


def build_program(spec: AgentSpec, cache: Path) -> Path:
    """The cache's folder for this program. Only the first call needs a network."""
    python = find_interpreter(f"{sys.version_info.major}.{sys.version_info.minor}")
    recipe = [source.read_bytes() for source in _SOURCES]
    key = digest(python, spec.requirements, spec.excludes, spec.npm, spec.files_digest(), recipe)
    return cached(cache.absolute() / "agents" / key, lambda folder: _build(spec, python, folder, cache))


@contextmanager
def with_program(initial: Snapshot, spec: AgentSpec, cache: Path) -> Iterator[Snapshot]:
    """The initial state with the archive added, outside the repository."""
    folder = build_program(spec, cache)
    packages = {
        f"{initial.workdir}/{parent}{name}/__init__.py": name
        for name in (folder / "packages.txt").read_text().split()
        for parent in ("", "src/", "lib/")
    }
    if shared := [packages[path] for path, _ in initial.read(packages)]:
        raise HarnessFault(
            f"The agent's requirements bring in {shared[0]}, which is also the project under repair, "
            "so the agent could read the fix there. List it under `excludes`, or leave this task out."
        )
    with initial.fork({ARCHIVE: _archive_in(folder)}) as sandbox:
        equipped = sandbox.snapshot()
    with equipped:
        yield equipped


@lru_cache(maxsize=1)  # one copy in memory, however many trials start at once
def _archive_in(folder: Path) -> Entry:
    return Entry((folder / "program.tar.gz").read_bytes())


def _build(spec: AgentSpec, python: Interpreter, folder: Path, cache: Path) -> None:
    program = folder / "program"
    runtime = program / Path(RUNTIME).name
    _install(spec, python, runtime / "packages", cache)
    _copy_python(python, runtime)
    for name, package in spec.npm.items():
        _unpack_from_npm(package, program / name, folder / "download")
    for name, source in spec.files.items():
        if source.is_dir():
            shutil.copytree(source, program / name, symlinks=True)
        else:
            shutil.copy2(source, program / name)
    packages = {path.parent.name for path in runtime.glob("packages/*/__init__.py")} - _NOT_PROJECTS
    (folder / "packages.txt").write_text("\n".join(sorted(packages)))

    def ownerless(member: tarfile.TarInfo) -> tarfile.TarInfo:
        member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
        return member

    with tarfile.open(folder / "program.tar.gz", "w:gz", compresslevel=1) as archive:
        archive.add(program, program.name, filter=ownerless)
    remove(program)


def _install(spec: AgentSpec, python: Interpreter, packages: Path, cache: Path) -> None:
    packages.mkdir(parents=True)
    if not spec.requirements:
        return
    excludes = packages.with_name("excludes.txt")
    excludes.write_text("\n".join(spec.excludes))
    options = ("--target", packages, "--excludes", excludes, "--compile-bytecode", "--link-mode=copy")
    arguments = (
        "pip",
        "install",
        "--python",
        python.executable,
        *map(str, options),
        "--",
        *spec.requirements,
    )
    done = isolated_uv(arguments, python, cache, [packages.parent], spec.requirements)
    if done.returncode:
        raise HarnessFault(f"the agent's requirements could not be installed: {done.stderr.strip()[-1500:]}")
    point_scripts_at_venv(packages, PYTHON)


def _unpack_from_npm(package: str, target: Path, scratch: Path) -> None:
    """npm finds the user's registry and checks the download's hash. None of the package's code runs."""
    package = package.replace("{cpu}", _NPM_CPUS.get(platform.machine(), platform.machine()))
    if not (npm := shutil.which("npm")):
        raise HarnessFault(f"{package} is fetched with npm, which is not installed. It comes with Node.js.")
    scratch.mkdir()
    command = [npm, "pack", "--ignore-scripts", "--loglevel=error", "--cache=cache", "--", package]
    done = subprocess.run(
        command, cwd=scratch, stdin=subprocess.DEVNULL, capture_output=True, errors="replace"
    )
    if done.returncode:
        raise HarnessFault(f"npm could not fetch {package}: {done.stderr.strip()[-1500:]}")
    with tarfile.open(next(scratch.glob("*.tgz"))) as archive:
        archive.extractall(scratch / "files", filter="data")
    next((scratch / "files").iterdir()).rename(target)  # a package has one top folder, of any name
    remove(scratch)


def _copy_python(python: Interpreter, runtime: Path) -> None:
    stdlib = runtime / Path(*Path(python.stdlib).parts[-2:])
    shutil.copytree(python.stdlib, stdlib, ignore=_UNUSED_IN_STDLIB, ignore_dangling_symlinks=True)
    shutil.copy(Path(__file__).with_name("startup.py"), stdlib / "sitecustomize.py")
    shutil.copy(Path(__file__).with_name("relay.py"), runtime)
    # Not named python, since models clean up after themselves with `pkill python`.
    (runtime / "bin").mkdir()
    shutil.copy2(python.executable, runtime / "bin/interpreter")

    extensions = [*Path(python.stdlib, "lib-dynload").glob("*.so"), *runtime.glob("packages/**/*.so")]
    wanted = [str(path) for path in extensions if "tkinter" not in path.name]
    copy_libraries([python.executable, *wanted], runtime / "system")
    loader = next(runtime.glob("system/**/ld-*")).relative_to(runtime)
    libraries = next(runtime.glob("system/**/libc.so*")).parent.relative_to(runtime)
    for library in (runtime / libraries).glob("libpython*"):  # some builds look for it beside themselves
        (stdlib.parent / library.name).symlink_to(os.path.relpath(library, stdlib.parent))
    # Options and no variables, so that the task's settings do not come in and ours do not go out.
    wrapper = runtime / Path(PYTHON).name
    wrapper.write_text(
        f"#!/bin/sh\nexec {RUNTIME}/{loader} --library-path {RUNTIME}/{libraries} "
        f'{RUNTIME}/bin/interpreter -E -s -B -X utf8 "$@"\n'
    )
    wrapper.chmod(0o755)
