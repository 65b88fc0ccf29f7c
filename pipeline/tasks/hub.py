"""Data sets read through `datasets`: on the Hub, or in a folder laid out as it does."""

from collections.abc import Iterator
from pathlib import Path

from probe_resume.pipeline.core.errors import InputError
from probe_resume.pipeline.tasks.files import Placed, checked_rows, refuse_large

_SAVED_MARKERS = ("dataset_dict.json", "state.json")


def split_source(source: str) -> tuple[str, str | None, str | None]:
    """NAME, NAME:SPLIT or NAME:CONFIG:SPLIT, as (name, config, split)."""
    name, *rest = source.rsplit(":", 2)
    config, split = ["", "", *rest][-2:]
    return name, config or None, split or None


def is_data_set(folder: Path) -> bool:
    return _is_saved(folder) or any(folder.glob("*.parquet")) or any(folder.glob("data/**/*.parquet"))


def _is_saved(folder: Path) -> bool:
    return any((folder / name).is_file() for name in _SAVED_MARKERS)


def data_set_rows(source: str) -> Iterator[Placed]:
    import datasets

    name, config, split = split_source(source)
    folder = Path(name)
    try:
        found = datasets.load_from_disk(name) if _is_saved(folder) else datasets.load_dataset(name, config)
    except Exception as error:  # its faults have no common base, and each means the same to the user
        what = "not a readable data set" if folder.is_dir() else "no such file or folder, and the Hub failed"
        raise InputError(f"{source}: {what} ({' '.join(str(error).split()):.400})") from None
    splits = found if isinstance(found, dict) else {split or "test": found}
    split = split or (next(iter(splits)) if len(splits) == 1 else "test")
    if split not in splits:
        raise InputError(f"{name} has no split {split!r}. Name one of {', '.join(splits)} as NAME:SPLIT.")
    refuse_large(folder, splits[split].data.nbytes)
    return checked_rows(source, ((f"{source}, row {n}", row) for n, row in enumerate(splits[split], 1)))
