"""The flags that several commands share, and those that follow from declared options."""

import inspect
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin

from pydantic.fields import FieldInfo
from typer import Argument, BadParameter, Option

from probe_resume.pipeline.core import options
from probe_resume.pipeline.core.paths import user_path

Command = TypeVar("Command", bound=Callable[..., None])


def path(text: str) -> Path:
    if not text:  # Path would take it for the current folder
        raise BadParameter("the path is empty. Is a shell variable unset?")
    return user_path(text)


Tasks = Annotated[str, Argument(metavar="TASKS", help="A task file or folder, a Hub data set, or `starter`.")]
Run = Annotated[Path, Argument(parser=path, metavar="RUN", help="A run folder.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
Out = Annotated[
    Path, Option(parser=path, metavar="DIR", help="The run folder. The same command continues it.")
]


def with_flags(kind: type[options.Options], only: Collection[str] = ()) -> Callable[[Command], Command]:
    """Give a command the flags of `kind`. They reach it as `**flags`, and are None where not given."""

    def extend(command: Command) -> Command:
        flags = {
            name: _flag(name, option, kind.model_fields[name])
            for name, option in kind.declared().items()
            if option.flag and (name in only or not only)
        }
        return add_parameters(command, flags)

    return extend


def add_parameters(command: Command, added: dict[str, Any]) -> Command:
    signature = inspect.signature(command)
    parameters = [each for each in signature.parameters.values() if each.kind is not each.VAR_KEYWORD] + [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
        for name, annotation in added.items()
    ]
    vars(command)["__signature__"] = signature.replace(parameters=parameters)
    command.__annotations__ = command.__annotations__ | added
    return command


def _flag(name: str, option: options.Option, field: FieldInfo) -> Any:
    text, name = option.help, options.flag(name)
    if not (field.default_factory or field.default in (None, ()) or field.default is False):
        default = f"{field.default:g}" if isinstance(field.default, float) else field.default
        text += f" Default: {default}."
    if option.is_path:
        return Annotated[Path | None, Option(parser=path, metavar=option.metavar, help=text)]
    typed = _typed_as(field.annotation)
    if typed is bool and field.default is None:  # neither is the default
        name += f"/--no-{name.removeprefix('--')}"
    return Annotated[typed | None, Option(name, metavar=option.metavar, help=text)]


def _typed_as(kind: Any) -> Any:
    """What Typer reads. The option's own type then checks it."""
    origin, parts = get_origin(kind), [part for part in get_args(kind) if part is not NoneType]
    if origin is Annotated or (origin in (Union, UnionType) and len(parts) == 1):
        return _typed_as(parts[0])
    if origin in (Sequence, tuple, list):
        return list[str]
    return kind if kind in (bool, int, float) or origin is Literal else str
