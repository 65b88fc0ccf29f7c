"""Where sandboxes run and what each may use."""

from pathlib import Path
from typing import Annotated

from pydantic import Field, PositiveInt, field_validator

from probe_resume.pipeline.core.cache import default_cache
from probe_resume.pipeline.core.lookup import is_import_path
from probe_resume.pipeline.core.options import Option, Options

BACKENDS = {
    "local": "probe_resume.pipeline.sandbox.local.backend:LocalBackend",
    "docker": "probe_resume.pipeline.sandbox.docker.backend:DockerBackend",
    "live": "probe_resume.pipeline.sandbox.live.backend:LiveBackend",
}


class SandboxSettings(Options):
    backend: Annotated[
        str, Option("NAME", "Where sandboxes run: auto, local, docker, live or module:attribute.")
    ] = "auto"
    cache: Annotated[Path, Option("DIR", "Where environments are kept.", "no")] = Field(
        default_factory=default_cache
    )
    max_memory_mb: Annotated[int, Field(ge=16), Option("N", "For one sandbox.")] = 8192
    max_disk_mb: Annotated[PositiveInt, Option("N", "Written by one sandbox.")] = 10240
    max_processes: Annotated[int, Field(ge=16), Option("N", "In one sandbox, threads included.")] = 1024
    base_image: Annotated[str, Option("IMAGE", "Under `environment` rows on Docker.")] = (
        "python:{python}-bookworm"
    )
    max_image_gb: Annotated[PositiveInt, Option("N", "For all images that we pull or build.", "no")] = 100

    @field_validator("backend")
    @classmethod
    def _names_a_backend(cls, name: str) -> str:
        if name not in ("auto", *BACKENDS) and not is_import_path(name):
            raise ValueError(f"give auto, {', '.join(BACKENDS)} or module:attribute")
        return name
