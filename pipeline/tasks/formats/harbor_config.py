"""A Harbor task's task.toml."""

import re
from pathlib import Path
from typing import Literal, Self

from pydantic import NonNegativeInt, PositiveFloat, ValidationError, field_validator, model_validator

from probe_resume.pipeline.core.errors import InputError
from probe_resume.pipeline.core.text import read_toml
from probe_resume.pipeline.sandbox.network.policy import PUBLIC, DeclaredNetwork, HostPattern
from probe_resume.pipeline.tasks.columns import UserData, explain

_MAIN = "main"  # Docker Compose's name for the agent's container
_HOST_VARIABLE = re.compile(r"\$\{(\w+)(?::-(.*))?\}", re.S)


class _WithVariables(UserData):
    env: dict[str, str] = {}

    def variables(self) -> dict[str, str]:
        """Harbor fills ${NAME:-default} from the host. Nothing of the host's enters our sandboxes."""
        return {
            name: (found[2] or "") if (found := _HOST_VARIABLE.fullmatch(value)) else value
            for name, value in self.env.items()
        }

    def needed_from_host(self) -> list[str]:
        templates = filter(None, map(_HOST_VARIABLE.fullmatch, self.env.values()))
        return [found[1] for found in templates if found[2] is None]


class _WithNetwork(UserData):
    network_mode: Literal["no-network", "public", "allowlist"] | None = None
    allowed_hosts: tuple[HostPattern, ...] | None = None

    @model_validator(mode="after")
    def _lists_hosts_only_in_that_mode(self) -> Self:
        if self.allowed_hosts and self.network_mode != "allowlist":
            raise ValueError('allowed_hosts needs network_mode = "allowlist"')
        return self

    def hosts(self, otherwise: tuple[str, ...]) -> tuple[str, ...]:
        if self.network_mode is None:
            return otherwise
        return (PUBLIC,) if self.network_mode == "public" else self.allowed_hosts or ()


class _Agent(_WithNetwork):
    timeout_sec: PositiveFloat | None = None
    user: str = "root"


class _Environment(_WithVariables, _WithNetwork):
    allow_internet: bool = True  # the older way to say it
    docker_image: str | None = None
    workdir: str | None = None
    os: str = "linux"
    gpus: int = 0
    tpu: object = None
    mcp_servers: list[object] = []
    healthcheck: object = None
    memory_mb: NonNegativeInt | None = None
    storage_mb: NonNegativeInt | None = None

    @model_validator(mode="before")
    @classmethod
    def _with_older_sizes(cls, table: object) -> object:
        """Terminal-Bench 2 has `memory = "2G"`."""
        if not isinstance(table, dict):
            return table
        older = {name: table[name] for name in ("memory", "storage") if isinstance(table.get(name), str)}
        return {f"{name}_mb": _megabytes(name, size) for name, size in older.items()} | table


def _megabytes(name: str, size: str) -> int:
    if not (found := re.fullmatch(r"(\d{1,12}(?:\.\d*)?) *([KMG])(?:I?B)?", size.strip().upper())):
        raise ValueError(f"{name} must be a size such as 2G or 512M")
    return int(float(found[1]) * 1024 ** "KMG".index(found[2]) / 1024)


class _Collect(UserData):
    command: str
    service: str = _MAIN
    timeout_sec: PositiveFloat = 60.0
    user: str = "root"


class _Artifact(UserData):
    source: str
    destination: str | None = None
    exclude: tuple[str, ...] = ()
    service: str = _MAIN

    @model_validator(mode="before")
    @classmethod
    def _from_a_path(cls, entry: object) -> object:
        return {"source": entry} if isinstance(entry, str) else entry

    @field_validator("source")
    @classmethod
    def _is_a_plain_path(cls, source: str) -> str:
        if not source or "\0" in source or ".." in source.split("/"):
            raise ValueError("must be a path with no .. in it")
        return source


class _Verifier(_WithVariables, _WithNetwork):
    timeout_sec: PositiveFloat = 600.0
    user: str = "root"
    environment_mode: Literal["shared", "separate"] | None = None
    environment: _Environment | None = None
    collect: list[_Collect] = []

    @property
    def is_separate(self) -> bool:
        return self.environment_mode == "separate" or self.environment is not None

    @model_validator(mode="after")
    def _has_one_mode(self) -> Self:
        if self.environment_mode == "shared" and self.environment is not None:
            raise ValueError('environment_mode = "shared" cannot go with [verifier.environment]')
        return self


class HarborConfig(UserData):
    """The parts of task.toml that matter here."""

    metadata: dict[str, object] = {}
    agent: _Agent = _Agent()
    verifier: _Verifier = _Verifier()
    environment: _Environment = _Environment()
    solution: _WithVariables = _WithVariables()
    steps: list[object] = []
    artifacts: list[_Artifact] = []

    def network(self) -> DeclaredNetwork:
        """A phase that declares nothing has what its environment declares, which by default is public."""
        agents, verifiers = (
            each.hosts((PUBLIC,) if each.allow_internet else ())
            for each in (self.environment, self.verifier.environment or self.environment)
        )
        return DeclaredNetwork(agent=self.agent.hosts(agents), verifier=self.verifier.hosts(verifiers))

    def lacking(self) -> list[str]:
        """What the task asks for that no backend provides."""
        verifier = self.verifier
        environments = [self.environment, *filter(None, [verifier.environment])]
        variables = [name for part in (*environments, verifier) for name in part.needed_from_host()]
        systems = sorted({each.os for each in environments if each.os.lower() != "linux"})
        services = {each.service for each in verifier.collect}
        services |= {each.service for each in self.artifacts if verifier.is_separate}
        users = {self.agent.user, verifier.user, *(each.user for each in verifier.collect)}
        needs = {
            "several steps": self.steps,
            "a GPU": any(each.gpus for each in environments),
            "a TPU": any(each.tpu is not None for each in environments),
            f"the {', '.join(systems)} operating system": systems,
            "MCP servers": self.environment.mcp_servers,
            "a service started with the container (it has a health check)": self.environment.healthcheck,
            "artifacts from another container": services - {_MAIN},
            "a user other than root": users - {"root", "0"},
            f"the host's {', '.join(variables)}": variables,
        }
        return [need for need, asked in needs.items() if asked]


def read_config(folder: Path) -> HarborConfig:
    path = folder / "task.toml"
    try:
        return HarborConfig.model_validate(read_toml(path))
    except ValidationError as error:
        raise InputError(f"{path}: {explain(error)}") from None
