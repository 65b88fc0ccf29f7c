"""Where sandboxes run and what each may use."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, PositiveInt

from probe_resume.pipeline.core.cache import default_cache
from probe_resume.pipeline.core.options import Option, Options

BackendName = Literal["auto", "local", "docker", "live"]


class SandboxSettings(Options):
    backend: Annotated[BackendName, Option(None, "Where sandboxes run.")] = "auto"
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
