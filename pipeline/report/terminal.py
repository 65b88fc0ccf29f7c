"""Tables for a terminal."""

import sys
from collections.abc import Iterable, Iterator
from textwrap import indent

from rich import box
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

from probe_resume.pipeline.core.text import visible
from probe_resume.pipeline.report.figures import spelled_out
from probe_resume.pipeline.report.tables import MAX_LISTED, Section, Table, left_out

_PIPE_WIDTH = 1000  # a file or pipe has no edge to wrap at
_GAP = 2


def print_sections(sections: Iterable[Section]) -> None:
    console = Console(width=None if sys.stdout.isatty() else _PIPE_WIDTH)
    for section in sections:
        console.print(_text(section.title, "bold underline"), soft_wrap=True)
        for note in section.notes:
            console.print(_text(note, "yellow"), soft_wrap=True)
        for table in section.tables:
            console.print()
            console.print(_text(table.title, "bold"))
            for part, columns in enumerate(_parts(table, console.width)):
                if part:
                    console.print()
                console.print(_drawn(table, columns))
            for note in table.notes:
                console.print(_text(f"- {note}"), soft_wrap=True)
        for listing in section.listings[:MAX_LISTED]:
            console.print()
            console.print(_text(listing.title, "bold"), soft_wrap=True)
            for caption, text in listing.blocks:
                console.print(_text(f"- {caption}"), soft_wrap=True)
                console.print(Text(indent(spelled_out(text).rstrip(), "    ")), soft_wrap=True)
        console.print(*left_out(len(section.listings)))


def _text(text: str, style: str = "") -> Text:
    """Rich reads no markup in a Text."""
    return Text(visible(text), style)


def _parts(table: Table, width: int) -> Iterator[list[int]]:
    """A wide table goes on below, with its row names again, so that no figure is broken over lines."""
    widths = [
        max(_text(cell).cell_len for cell in column) for column in zip(table.header, *table.rows, strict=True)
    ]
    part = [0, 1]
    for column in range(2, len(widths)):
        if sum(widths[n] + _GAP for n in part) + widths[column] > width:
            yield part
            part = [0]
        part.append(column)
    yield part


def _drawn(table: Table, columns: list[int]) -> RichTable:
    drawn = RichTable(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for n in columns:
        drawn.add_column(
            _text(table.header[n]), justify="left" if n in table.words else "right", overflow="fold"
        )
    for row in table.rows:
        drawn.add_row(*(_text(row[n]) for n in columns))
    return drawn
