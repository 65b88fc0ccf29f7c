"""SWE-rebench's rows, by the rules of SWE-rebench/SWE-bench-fork at 39316f7."""

from pathlib import Path
from typing import Annotated

from pydantic import Field

from probe_resume.pipeline.core.errors import InputError
from probe_resume.pipeline.tasks.columns import Commands, Structured, UserData, Word, is_blank
from probe_resume.pipeline.tasks.files import Row, by_column
from probe_resume.pipeline.tasks.formats.rows import IMAGE_SHELL, ListedRow, Recipe, testbed
from probe_resume.pipeline.tasks.loaded import LoadedTask


class _InstallConfig(UserData):
    test_cmd: Annotated[Commands, Field(min_length=1)]
    install: Commands = ()
    eval_commands: Commands = ()
    log_parser: Word | None = None
    base_image_name: str | None = None  # only in V2


class _Row(ListedRow):
    install_config: Annotated[_InstallConfig, Structured]
    interface: str = ""  # names that the hidden tests need


def is_rebench(columns: Row) -> bool:
    return not is_blank(columns.get("install_config"))


def rebench_task(place: str, cells: Row, folder: Path) -> LoadedTask:
    row = _Row.read(place, cells)
    config = row.install_config
    if config.base_image_name or "swerebenchv2/" in (row.image or ""):
        raise InputError(
            f"{place}: a row of SWE-rebench V2, which is not supported: it has log parsers of its own."
        )
    environment = testbed(folder, row.image_in("swerebench"), IMAGE_SHELL)
    if not row.image and "docker_image" in by_column(cells):
        return row.excluded(
            environment, "SWE-rebench has published no image for it. Give the row an `image`."
        )
    recipe = Recipe(
        config.log_parser or "parse_log_pytest",
        "\n".join(config.install),
        "\n".join(config.test_cmd).rstrip(),
        config.eval_commands,
    )
    statement = row.problem_statement
    if (interface := row.interface.strip()) not in statement:
        statement += f"\n\nInterface:\n{interface}"
    script = row.conda_script(recipe, row.test_targets(with_deleted=False))
    return LoadedTask(
        task=row.task(environment, statement), key=row.key(script=script, parser=recipe.log_parser)
    )
