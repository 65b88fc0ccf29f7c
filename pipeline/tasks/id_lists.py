"""Files that list task ids."""

import re
from pathlib import Path

from probe_resume.pipeline.core.errors import InputError
from probe_resume.pipeline.tasks.columns import Columns, Id
from probe_resume.pipeline.tasks.files import PARQUET_MAGIC, read_bytes, read_text, read_values


class Identified(Columns):
    instance_id: Id


def read_ids(path: Path) -> list[str]:
    """One id on each line, a JSON list of ids, or rows with an instance_id column."""
    is_parquet = read_bytes(path).startswith(PARQUET_MAGIC)
    if is_parquet or re.match(r"\s*(?:[\[{]|.*instance_id\b)", read_text(path)):
        rows = [
            (place, row if isinstance(row, dict) else {"instance_id": row})
            for place, row in read_values(path)
        ]
        ids = [Identified.read(place, row).instance_id for place, row in rows]
    else:
        ids = [name for line in read_text(path).splitlines() if (name := line.strip()) and name[0] != "#"]
    if not ids:
        raise InputError(f"{path}: lists no ids")
    return ids
