"""Data sets read through `datasets`: on the Hub, or in a folder laid out as it does."""

import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Self

from probe_resume.pipeline.core.errors import InputError
from probe_resume.pipeline.tasks.files import MAX_ROWS, Row, column_name

_SAVED_MARKERS = ("dataset_dict.json", "state.json")
_ON_HUB = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:@([\w./-]+))?")
_FILE_SUFFIX = re.compile(r"\.(?:json\w*|ndjson|gz|parq\w*|[ct]sv|txt|toml|ya?ml|arrow|xlsx?|zip)$", re.I)
_DATA_FILES = ["README.md", "*.parquet", "*.arrow", "*.json*", "*.csv*", "*.tsv*"]


@dataclass(frozen=True)
class DataSet:
    """NAME[@REVISION][:CONFIG][:SPLIT]"""

    name: str
    revision: str | None = None
    config: str | None = None
    split: str | None = None

    @classmethod
    def parse(cls, source: str) -> Self:
        name, *rest = source.rsplit(":", 2)
        config, split = ["", "", *rest][-2:]
        found = None if os.path.isdir(name) else _ON_HUB.fullmatch(name)
        return cls(found[1] if found else name, found[2] if found else None, config or None, split or None)

    def __str__(self) -> str:
        name = f"{self.name}@{self.revision}" if self.revision else self.name
        if self.config:
            return f"{name}:{self.config}:{self.split or ''}"
        return f"{name}:{self.split}" if self.split else name

    @property
    def could_be_on_hub(self) -> bool:
        return (
            bool(_ON_HUB.fullmatch(self.name))
            and not _FILE_SUFFIX.search(self.name)
            and not os.path.exists(self.name)
        )

    def pinned(self) -> Self:
        """At the commit that its revision stands for now."""
        return replace(self, revision=self._download().name)

    def rows(self) -> Iterator[tuple[str, Row, int, Callable[[], Row]]]:
        """Each row's place, id and size, and a way to read it. Some sets are too large to read whole."""
        import datasets

        folder = self._download() if self.could_be_on_hub else Path(self.name)
        try:
            if _is_saved(folder):
                found = datasets.load_from_disk(str(folder))
            else:
                found = datasets.load_dataset(str(folder.absolute()), self.config)
        except Exception as error:  # its faults have no common base, and each means the same to the user
            raise InputError(f"{self}: not a readable data set ({_in_one_line(error)})") from None
        splits = found if isinstance(found, dict) else {self.split or "test": found}
        split = self.split or (next(iter(splits)) if len(splits) == 1 else "test")
        if split not in splits:
            raise InputError(
                f"{self.name} has no split {split!r}. Name one of {', '.join(splits)} as NAME:SPLIT."
            )
        table = splits[split]
        if len(table) > MAX_ROWS:
            raise InputError(f"{self}: over the limit of {MAX_ROWS:,} rows. Split it.")
        ids = [name for name in table.column_names if column_name(name) == "instance_id"]
        size = table.data.nbytes // max(len(table), 1)
        for index, row in enumerate(table.select_columns(ids) if ids else table):
            yield f"{self}, row {index + 1}", row, size, partial(table.__getitem__, index)

    def _download(self) -> Path:
        """The Hub's cache names the folder after the commit, and also answers without a network."""
        from huggingface_hub import snapshot_download

        try:
            return Path(
                snapshot_download(
                    self.name, repo_type="dataset", revision=self.revision, allow_patterns=_DATA_FILES
                )
            )
        except Exception as error:
            raise InputError(
                f"{self}: no such file or folder, and the Hub failed ({_in_one_line(error)})"
            ) from None


def is_data_set(folder: Path) -> bool:
    return _is_saved(folder) or any(folder.glob("*.parquet")) or any(folder.glob("data/**/*.parquet"))


def _is_saved(folder: Path) -> bool:
    return any((folder / name).is_file() for name in _SAVED_MARKERS)


def _in_one_line(error: Exception) -> str:
    return " ".join(str(error).split())[:400]
