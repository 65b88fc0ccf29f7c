"""What a user can choose. An option is one field of an `Options` class, next to the code that uses it:

    max_rounds: Annotated[PositiveInt, Option("N", "Claims in one trial.")] = 6

Its flag, help, TOML key, Python keyword and manifest entry all follow from that line.
"""

import difflib
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self, TypeVar, get_args

from pydantic import JsonValue, ValidationError

from probe_resume.pipeline.core.errors import InputError
from probe_resume.pipeline.core.paths import require_utf8, user_path
from probe_resume.pipeline.core.plain import Plain
from probe_resume.pipeline.core.text import read_toml

Part = TypeVar("Part", bound="Options")
# binding: it affects results, so a run refuses to continue with another value.
# noted: the manifest keeps its last value. no: it is not stored.
Stored = Literal["binding", "noted", "no"]


@dataclass(frozen=True)
class Option:
    metavar: str | None  # FILE and DIR are paths. None for a switch or a list of choices.
    help: str
    stored: Stored = "binding"
    flag: bool = True  # False: only a TOML key and a keyword

    @property
    def is_path(self) -> bool:
        return self.metavar in ("FILE", "DIR")


class Options(Plain):
    @classmethod
    def declared(cls) -> dict[str, Option]:
        return {
            name: each
            for name, field in cls.model_fields.items()
            for each in field.metadata
            if isinstance(each, Option)
        }

    @classmethod
    def read(
        cls, given: Mapping[str, Any], defaults: Mapping[str, Any] = {}, others: Collection[str] = ()
    ) -> Self:
        """From flags or keywords, over the TOML file that `config` names. None stands for not given.

        The file may also hold `others`, which are other commands' options.
        """
        chosen = {name: value for name, value in given.items() if value is not None}
        chosen |= {name: user_path(chosen[name]) for name in cls._paths() & chosen.keys()}
        for name, value in chosen.items():
            if isinstance(value, str):
                require_utf8(value, flag(name))
        config = chosen.pop("config", None) if "config" in cls.model_fields else None
        stored = cls._read_config(config) if config else {}
        stored = {name: stored[name] for name in stored if name in cls.model_fields or name not in others}
        try:
            return cls.model_validate({**defaults, **stored, **chosen})
        except ValidationError as error:
            problem = min(error.errors(), key=lambda each: each["type"] != "extra_forbidden")
            if not problem["loc"]:
                raise InputError(problem["msg"].removeprefix("Value error, ")) from None
            name = str(problem["loc"][0])
            place = f"{config}: {name}" if name in stored.keys() - chosen.keys() else flag(name)
            raise InputError(_explain(place, problem, {*cls.model_fields, *others})) from None

    def part(self, kind: type[Part], **more: Any) -> Part:
        """The options that `kind` declares. It remembers which of them the user gave."""
        given = self.model_fields_set & kind.model_fields.keys()
        return kind.model_validate({name: getattr(self, name) for name in given} | more)

    def to_store(self, stored: Stored) -> dict[str, JsonValue]:
        names = {name for name, option in self.declared().items() if option.stored == stored}
        return self.model_dump(mode="json", include=names)

    @classmethod
    def _paths(cls) -> set[str]:
        return {name for name, option in cls.declared().items() if option.is_path}

    @classmethod
    def _read_config(cls, path: Path) -> dict[str, Any]:
        table = read_toml(path)
        stored = {name.replace("-", "_"): value for name, value in table.items()}
        if len(stored) < len(table):
            raise InputError(f"{path}: a key is given twice, once with - and once with _.")
        if "config" in stored:
            raise InputError(f"{path}: config: a settings file cannot name another.")
        for name in stored.keys() & cls.model_fields.keys():
            value, kind = stored[name], cls.model_fields[name].annotation
            if isinstance(value, bool) and bool not in (kind, *get_args(kind)):
                raise InputError(f"{path}: {name}: cannot be true or false.")  # it would be read as 1 or 0
            if isinstance(value, str) and name in cls._paths():
                stored[name] = path.parent / user_path(value)
            elif name == "agent" and str(value).endswith(".toml"):
                stored[name] = str(path.parent / user_path(value))
            elif name in ("only", "skip"):
                stored[name] = [
                    _from(path.parent, each) for each in (value if isinstance(value, list) else [value])
                ]
        return stored


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _from(folder: Path, name: object) -> object:
    """@FILE in a settings file starts at that file, as its other paths do."""
    return f"@{folder / user_path(name[1:])}" if isinstance(name, str) and name.startswith("@") else name


def _explain(place: str, problem: Mapping[str, Any], known: Collection[str]) -> str:
    """Never repeats a value, which may be a key."""
    name, *inner = map(str, problem["loc"])
    if problem["type"] == "extra_forbidden" and not inner:
        close = difflib.get_close_matches(name, sorted(set(known) - {name}), 1)
        return f"{place}: unknown setting." + (f" Did you mean {close[0]}?" if close else "")
    return ": ".join([place, *inner, problem["msg"].removeprefix("Value error, ")]) + "."
