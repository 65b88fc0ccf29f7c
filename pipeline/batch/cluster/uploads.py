"""Folders, repositories and agents that only the coordinator can read, packed for a worker's cache."""

import io
import subprocess
import tarfile
from collections.abc import Iterable
from pathlib import Path

import tomlkit

from probe_resume.pipeline.agents.command_line.spec import load_spec
from probe_resume.pipeline.core.cache import cached
from probe_resume.pipeline.core.plain import digest
from probe_resume.pipeline.core.scratch import scratch_folder
from probe_resume.pipeline.environments.folders import folder_paths, left_out_of
from probe_resume.pipeline.environments.sources import folder_contents, source_key, write_source
from probe_resume.pipeline.environments.spec import (
    BuiltEnvironment,
    Environment,
    FolderSource,
    GitSource,
    local_folder,
)

AGENT_FILE = "agent.toml"


def source_name(environment: Environment, cache: Path) -> str | None:
    """None where a worker can fetch everything itself."""
    if source := _local_source(environment):
        return source_key(source, cache)
    folder = local_folder(environment)
    return digest(folder_contents(folder)) if folder else None


def pack_source(environment: Environment, cache: Path) -> bytes:
    source = _local_source(environment)
    if isinstance(source, GitSource):
        with scratch_folder() as scratch:
            write_source(source, cache, Path(scratch, "start"))
            return _packed(Path(scratch, "start/.git"))
    if source:  # what stays out of a sandbox, such as a key in .env, stays off the wire too
        return _packed(source.folder, folder_paths(source.folder, left_out_of(source, cache)))
    return _packed(Path(str(local_folder(environment))))


def pack_agent(agent: str) -> bytes:
    """Its files, and an AGENT_FILE that finds them beside itself."""
    spec = load_spec(agent)
    moved = spec.model_dump(mode="json") | {"files": {name: f"files/{name}" for name in spec.files}}
    text, packed = tomlkit.dumps(moved).encode(), io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w") as archive:
        member = tarfile.TarInfo(AGENT_FILE)
        member.size = len(text)
        archive.addfile(member, io.BytesIO(text))
        for name, source in spec.files.items():
            archive.add(source.resolve(), f"files/{name}")
    return packed.getvalue()


def unpack(name: str, packed: bytes | None, cache: Path) -> Path | None:
    """None where it is neither given nor in the cache."""

    def build(folder: Path) -> None:
        folder.mkdir()
        extract = ["tar", "-xf", "-", "--no-same-owner", "-C", str(folder)]
        subprocess.run(extract, input=packed, capture_output=True, check=True)

    entry = cache / "uploads" / name
    return cached(entry, build) if packed or entry.exists() else None


def relocated(environment: Environment, folder: Path) -> Environment:
    """The same environment, made from its unpacked source."""
    if not isinstance(environment, BuiltEnvironment):
        return environment.model_copy(update={"build_context": folder})
    is_folder = isinstance(environment.source, FolderSource)
    moved = {"folder": folder} if is_folder else {"git": str(folder), "commit": "main"}
    return environment.model_copy(update={"source": environment.source.model_copy(update=moved)})


def _local_source(environment: Environment) -> FolderSource | GitSource | None:
    source = environment.source if isinstance(environment, BuiltEnvironment) else None
    if isinstance(source, GitSource) and source.git.startswith(("/", "file:")):
        return source
    return source if isinstance(source, FolderSource) else None


def _packed(folder: Path, paths: Iterable[Path] | None = None) -> bytes:
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w") as archive:
        for path in folder.iterdir() if paths is None else paths:
            archive.add(path, path.relative_to(folder), recursive=paths is None)
    return packed.getvalue()
