"""Options that several commands share."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, BadParameter, Option

from probe_resume.pipeline.core.paths import user_path


def path(text: str) -> Path:
    if not text:  # Path would take it for the current folder
        raise BadParameter("the path is empty. Is a shell variable unset?")
    return user_path(text)


Tasks = Annotated[str, Argument(metavar="TASKS", help="A task file or folder, a Hub data set, or `starter`.")]
Only = Annotated[list[str] | None, Option(metavar="ID", help="Keep only this task; repeatable.")]
Tiers = Annotated[Path | None, Option(parser=path, metavar="FILE", help="Take tiers from this manifest.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
Out = Annotated[
    Path, Option(parser=path, metavar="DIR", help="The run folder. The same command continues it.")
]
Workers = Annotated[int | None, Option(min=1, metavar="N", help="How many to work on at once.")]
Backend = Annotated[
    Literal["auto", "local", "docker", "live"] | None, Option(help="Where sandboxes run. Default: auto.")
]
Cache = Annotated[Path | None, Option(parser=path, metavar="DIR", help="Where environments are kept.")]
Config = Annotated[
    Path | None,
    Option(parser=path, metavar="FILE", help="Settings in TOML, named like these flags. Flags win."),
]
