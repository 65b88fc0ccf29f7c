"""Folders, repositories and agents that only the coordinator can read, packed for a worker's cache."""

import io
import subprocess
import tarfile
from pathlib import Path

import tomlkit

from probe_resume.pipeline.agents.command_line.spec import load_spec
from probe_resume.pipeline.core.cache import cached
from probe_resume.pipeline.core.plain import digest
from probe_resume.pipeline.core.scratch import scratch_folder
from probe_resume.pipeline.environments.folders import folder_paths, left_out_of
from probe_resume.pipeline.environments.sources import folder_contents, source_key, write_source
from probe_resume.pipeline.environments.spec import (
    Environment,
    FolderSource,
    GitSource,
    ImageEnvironment,
)

AGENT_FILE = "agent.toml"
_SOURCE, _CONTEXT = Path("source"), Path("context")  # the two folders that a task may send


def source_name(environment: Environment, cache: Path) -> str | None:
    """None where a worker can fetch everything itself."""
    source, context = _local_source(environment), _build_context(environment)
    if not (source or context):
        return None
    return digest(source and source_key(source, cache), context and folder_contents(context))


def pack_source(environment: Environment, cache: Path) -> bytes:
    source, packed = _local_source(environment), io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w") as archive:
        if isinstance(source, GitSource):
            with scratch_folder() as scratch:
                write_source(source, cache, start := Path(scratch, "start"))
                for history in start.rglob(".git"):  # those of its submodules too
                    archive.add(history, _SOURCE / history.relative_to(start))
        elif source:  # what stays out of a sandbox, such as a key in .env, stays off the wire too
            archive.add(source.folder.resolve(), _SOURCE, recursive=False)
            for path in folder_paths(source.folder, left_out_of(source, cache)):
                archive.add(path, _SOURCE / path.relative_to(source.folder), recursive=False)
        if context := _build_context(environment):
            archive.add(context.resolve(), _CONTEXT)
    return packed.getvalue()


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
    moved: dict[str, object] = {}
    if isinstance(source := _local_source(environment), GitSource):
        moved["source"] = GitSource(git=str(folder / _SOURCE), commit="main")
    elif source:
        moved["source"] = source.model_copy(update={"folder": folder / _SOURCE})
    if _build_context(environment):
        moved["build_context"] = folder / _CONTEXT
    return environment.model_copy(update=moved)


def _local_source(environment: Environment) -> FolderSource | GitSource | None:
    source = environment.source
    if isinstance(source, GitSource) and source.git.startswith(("/", "file:")):
        return source
    return source if isinstance(source, FolderSource) else None


def _build_context(environment: Environment) -> Path | None:
    return environment.build_context if isinstance(environment, ImageEnvironment) else None
