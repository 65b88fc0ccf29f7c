"""spend.jsonl: the Usage of each billed reply, those of interrupted trials included."""

from contextlib import suppress
from pathlib import Path

from pydantic import ValidationError

from probe_resume.pipeline.core.records import Usage

SPEND = "spend.jsonl"


def read_spend(run: Path) -> Usage:
    total = Usage()
    with suppress(FileNotFoundError), (run / SPEND).open("rb") as lines:
        for line in lines:
            with suppress(ValidationError):  # torn by a crash
                total += Usage.model_validate_json(line)
    return total


def add_spend(run: Path, usage: Usage) -> None:
    with (run / SPEND).open("a+b") as file:
        file.seek(max(0, file.tell() - 1))
        after_torn_line = b"" if file.read(1) in (b"", b"\n") else b"\n"
        file.write(after_torn_line + usage.model_dump_json(exclude_defaults=True).encode() + b"\n")
