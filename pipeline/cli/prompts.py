"""The `prompts` command."""

from pathlib import Path
from typing import Annotated

from typer import Argument

from probe_resume.pipeline.cli import options
from probe_resume.pipeline.core.text import visible


def prompts(
    folder: Annotated[Path, Argument(parser=options.path, metavar="DIR", help="Where to write them.")],
) -> None:
    """Write the prompt templates out, to edit and then give to --prompts."""
    from probe_resume.pipeline.agents.prompts.custom import write_templates

    print(visible(f"Wrote {write_templates(folder)} templates. Use them with --prompts {folder}"))
