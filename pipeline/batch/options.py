"""What a user can choose. Flags, the keys of a TOML file and the API's keywords have the same names."""

import difflib
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, JsonValue, PositiveFloat, PositiveInt, ValidationError

from probe_resume.pipeline.agents.models.settings import Price
from probe_resume.pipeline.agents.settings import CriticAccess, CriticPrompt, Strategy
from probe_resume.pipeline.core.errors import InputError
from probe_resume.pipeline.core.paths import require_utf8, user_path
from probe_resume.pipeline.sandbox.settings import SandboxSettings

MAX_CONFIG_BYTES = 2**20
MAX_WORKERS = 1024
DEFAULT_WORKERS = 4
_SWITCHES = {"no_validate", "terminal"}
_PATH_KEYS = ("cache", "tiers")


def _price(value: object) -> object:
    if not isinstance(value, str | list):
        return value
    parts = value.split(",") if isinstance(value, str) else value
    if len(parts) not in (2, 3):
        raise ValueError("give dollars for a million tokens as INPUT,OUTPUT or INPUT,OUTPUT,CACHED")
    return dict(zip(("input", "output", "cached"), parts, strict=False))


GivenPrice = Annotated[Price, BeforeValidator(_price)]
Api = Literal["chat", "responses"]


class BatchOptions(SandboxSettings):
    only: tuple[str, ...] = ()
    tiers: Path | None = None
    workers: PositiveInt | None = None  # None: DEFAULT_WORKERS, or every thread of a cluster
    scheduler: str | None = None
    no_validate: bool = False
    repeats: PositiveInt = 2
    test_timeout: PositiveFloat | None = None  # None: set by the reference patch's own time

    @classmethod
    def gather(cls, given: Mapping[str, Any], **defaults: Any) -> Self:
        """From flags or keywords, over the TOML file that `config` names. None stands for not given."""
        chosen = {name: value for name, value in given.items() if value is not None}
        chosen |= {name: user_path(chosen[name]) for name in _PATH_KEYS if name in chosen}
        config = chosen.pop("config", None)
        for name, value in chosen.items():
            if isinstance(value, str):
                require_utf8(value, flag(name))
        stored = _read_config(user_path(config)) if config else {}
        # One file may serve `validate`, `run` and `grade`.
        others = RunOptions.model_fields.keys() - cls.model_fields.keys()
        stored = {name: value for name, value in stored.items() if name not in others}
        try:
            options = cls.model_validate(defaults | stored | chosen)
        except ValidationError as error:
            problem = min(error.errors(), key=lambda each: each["type"] != "extra_forbidden")
            name = str(problem["loc"][0])
            place = f"{config}: {name}" if name in stored.keys() - chosen.keys() else flag(name)
            raise InputError(_explain(place, problem)) from None
        if (options.workers or 0) > MAX_WORKERS:
            raise InputError(f"--workers can be at most {MAX_WORKERS}.")
        return options

    @property
    def sandbox(self) -> SandboxSettings:
        chosen = self.model_fields_set & SandboxSettings.model_fields.keys()
        return SandboxSettings(**{name: getattr(self, name) for name in chosen})


class PrepareOptions(BatchOptions):
    agent: str | None = None


class RunOptions(PrepareOptions):
    """What is not given for the critic is the actor's, where that makes sense."""

    model: str
    base_url: str | None = None
    api: Api | None = None
    key_variable: str | None = None
    price: GivenPrice | None = None
    request: dict[str, JsonValue] | None = None  # added to every request, such as a temperature
    critic_model: str | None = None
    critic_base_url: str | None = None
    critic_api: Api | None = None
    critic_key_variable: str | None = None
    critic_price: GivenPrice | None = None
    critic_request: dict[str, JsonValue] | None = None
    reply_timeout: PositiveFloat | None = None
    patience: PositiveFloat | None = None

    strategy: Strategy | None = None
    critic: CriticAccess | None = None
    critic_prompt: CriticPrompt | None = None
    check: str | None = None
    terminal: bool | None = None
    max_rounds: PositiveInt | None = None
    command_timeout: PositiveFloat | None = None
    time_limit: PositiveFloat | None = None
    trials: PositiveInt = 1
    max_cost: PositiveFloat | None = None
    max_trial_cost: PositiveFloat | None = None


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _read_config(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > MAX_CONFIG_BYTES:
            raise InputError(f"{path}: a settings file can be at most {MAX_CONFIG_BYTES >> 20} MB.")
        table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except ValueError as error:
        raise InputError(f"{path}: not TOML in UTF-8: {error}.") from None
    stored = {name.replace("-", "_"): value for name, value in table.items()}
    if len(stored) < len(table):
        raise InputError(f"{path}: a key is given twice, once with - and once with _.")
    for name, value in stored.items():
        if isinstance(value, bool) and name in RunOptions.model_fields.keys() - _SWITCHES:
            raise InputError(f"{path}: {name}: cannot be true or false.")  # it would be read as 1 or 0
        is_file = name in _PATH_KEYS or (name == "agent" and str(value).endswith(".toml"))
        if is_file and isinstance(value, str):
            stored[name] = str(path.parent / user_path(value))
    return stored


def _explain(place: str, problem: Mapping[str, Any]) -> str:
    """Never repeats a value, which may be a key."""
    name, *inner = map(str, problem["loc"])
    if problem["type"] == "extra_forbidden" and not inner:
        close = difflib.get_close_matches(name, RunOptions.model_fields, 1)
        return f"{place}: unknown setting." + (f" Did you mean {close[0]}?" if close else "")
    if problem["type"] == "missing" and not inner:
        return f"{place} is required."
    return ": ".join([place, *inner, problem["msg"].removeprefix("Value error, ")]) + "."
