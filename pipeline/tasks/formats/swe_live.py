"""SWE-bench-Live's Python rows, by the `python-only` branch of microsoft/SWE-bench-Live at ad79b85."""

from pathlib import Path
from typing import Annotated

from pydantic import Field

from probe_resume.pipeline.core.errors import InputError
from probe_resume.pipeline.tasks.columns import Commands, is_blank
from probe_resume.pipeline.tasks.files import Row, by_column
from probe_resume.pipeline.tasks.formats.rows import IMAGE_SHELL, ListedRow, testbed
from probe_resume.pipeline.tasks.loaded import LoadedTask


class _Row(ListedRow):
    test_cmds: Annotated[Commands, Field(min_length=1)]
    rebuild_cmds: Commands = ()
    print_cmds: Commands = ()


def is_live(columns: Row) -> bool:
    return not is_blank(columns.get("test_cmds"))


def live_task(place: str, cells: Row, folder: Path) -> LoadedTask:
    columns = by_column(cells)
    if str(columns.get("difficulty")).lstrip().startswith("{"):  # the size of the reference patch
        del columns["difficulty"]
    row = _Row.read(place, columns)
    if (row.log_parser or "pytest").lower() != "pytest":
        raise InputError(
            f"{place}: a row of SWE-bench-Live's MultiLang or Windows set, which are not supported: "
            "its `log_parser` is a program."
        )
    script = row.script(["cd /testbed"], "\n".join(row.test_cmds + row.print_cmds), row.rebuild_cmds)
    environment = testbed(folder, row.image_in("starryzhang"), IMAGE_SHELL)
    return LoadedTask(task=row.task(environment), key=row.key(script=script, parser="parse_log_pytest"))
