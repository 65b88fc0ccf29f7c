"""The parts of a Harbor task.toml that matter here."""

import re
import tomllib
from pathlib import Path

from pydantic import BaseModel, ConfigDict, PositiveFloat, ValidationError

from probe_resume.pipeline.core.errors import InputError
from probe_resume.pipeline.tasks.columns import explain
from probe_resume.pipeline.tasks.files import read_text

_HOST_VARIABLE = re.compile(r"\$\{(\w+)(?::-(.*))?\}", re.S)


class _Table(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True, coerce_numbers_to_str=True)


class _WithVariables(_Table):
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


class _Agent(_Table):
    timeout_sec: PositiveFloat | None = None
    user: str = "root"


class _Verifier(_WithVariables):
    timeout_sec: PositiveFloat = 600.0
    user: str = "root"
    environment_mode: str | None = None
    environment: object = None
    collect: list[object] = []


class _Environment(_WithVariables):
    docker_image: str | None = None
    workdir: str | None = None
    os: str = "linux"
    gpus: int = 0
    tpu: object = None
    mcp_servers: list[object] = []
    healthcheck: object = None


class HarborConfig(_Table):
    metadata: dict[str, object] = {}
    agent: _Agent = _Agent()
    verifier: _Verifier = _Verifier()
    environment: _Environment = _Environment()
    solution: _WithVariables = _WithVariables()
    steps: list[object] = []

    def lacking(self) -> list[str]:
        """What the task asks for that no backend provides."""
        environment, verifier = self.environment, self.verifier
        variables = [name for part in (environment, verifier) for name in part.needed_from_host()]
        needs = {
            "several steps": self.steps,
            "a GPU": environment.gpus,
            "a TPU": environment.tpu is not None,
            f"the {environment.os} operating system": environment.os.lower() != "linux",
            "MCP servers": environment.mcp_servers,
            "a service started with the container (it has a health check)": environment.healthcheck,
            "a separate container for its verifier": (
                verifier.environment_mode == "separate" or verifier.environment is not None
            ),
            "commands that collect artifacts": verifier.collect,
            "a user other than root": {self.agent.user, verifier.user} - {"root", "0"},
            f"the host's {', '.join(variables)}": variables,
        }
        return [need for need, asked in needs.items() if asked]


def read_config(folder: Path) -> HarborConfig:
    path = folder / "task.toml"
    try:
        return HarborConfig.model_validate(tomllib.loads(read_text(path)))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(f"{path}: broken TOML ({error})") from None
    except ValidationError as error:
        raise InputError(f"{path}: {explain(error)}") from None
