"""Everything that a model reads, as Jinja templates.

A prompt depends only on its arguments, and gives the time left as "N seconds": replies that an
interrupted trial paid for are found again by their prompts.
"""

from functools import cache
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from probe_resume.pipeline.core.plain import digest
from probe_resume.pipeline.core.text import storable


def render(template: str, **values: object) -> str:
    return storable(_environment().get_template(f"{template}.jinja").render(values)).strip("\n")


def prompts_digest() -> str:
    """Changes whenever any prompt or tool description does."""
    files = sorted(Path(__file__).parent.glob("*.jinja"))
    return digest([(file.name, file.read_text(encoding="utf-8")) for file in files])


@cache
def _environment() -> Environment:
    return Environment(
        loader=FileSystemLoader(Path(__file__).parent),
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,  # a run keeps the prompts that its manifest names
    )
