"""What the commands that show figures take."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from probe_resume.pipeline.core.options import Option, Options


class GroupOptions(Options):
    tiers: Annotated[Path | None, Option("FILE", "Take tiers and labels from this manifest.")] = None
    by: Annotated[Sequence[str], Option("KEY", "Also group the tasks by this label; repeatable.")] = ()


class ReportOptions(GroupOptions):
    """For `report` and `compare`."""

    markdown: Annotated[bool, Option(None, "Print Markdown.")] = False
    csv: Annotated[bool, Option(None, "Print CSV, one row for each tier and group.")] = False
    html: Annotated[Path | None, Option("FILE", "Write the page here, not beside the results.")] = None
    trial_pages: Annotated[
        bool | None, Option(None, "Write a page for each trial. By default, up to 5,000 trials get them.")
    ] = None
    single_file: Annotated[bool, Option(None, "Put the trials' pages inside the page, to send it.")] = False
