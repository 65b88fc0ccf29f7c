"""Where sandboxes run and what each may use."""

from pathlib import Path
from typing import Literal

from pydantic import Field, PositiveInt

from probe_resume.pipeline.core.cache import default_cache
from probe_resume.pipeline.core.plain import Plain

BackendName = Literal["auto", "local", "docker", "live"]


class SandboxSettings(Plain):
    backend: BackendName = "auto"
    cache: Path = Field(default_factory=default_cache)
    max_memory_mb: int = Field(8192, ge=16)
    max_disk_mb: PositiveInt = 10240  # written by one sandbox
    max_processes: int = Field(1024, ge=16)  # threads count
    base_image: str = "python:{python}-bookworm"  # under `environment` rows on Docker
    max_image_gb: PositiveInt = 100  # pulled images, all together
