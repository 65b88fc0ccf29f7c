"""Patches that were made elsewhere, to be graded here."""

from collections.abc import Sequence
from pathlib import Path

from probe_resume.pipeline.core.errors import InputError
from probe_resume.pipeline.tasks.columns import Bytes, Columns, Word, is_blank
from probe_resume.pipeline.tasks.files import by_column, read_rows, stem
from probe_resume.pipeline.tasks.loaded import LoadedTask
from probe_resume.pipeline.tasks.selection import Selection, suggestion


class _Row(Columns):
    instance_id: Word
    model_patch: Bytes
    model_name_or_path: Word | None = None
    prefix: Word | None = None  # SWE-bench Pro's name for the model
    model: Word | None = None


def load_predictions(
    path: Path, tasks: Sequence[LoadedTask], selection: Selection
) -> dict[str, dict[str, bytes]]:
    """Patches, by model and task. Where `selection` leaves tasks out, rows of other tasks are passed over.

    Their models stay, or shards would add up to a better rate than the whole.
    """
    known = {loaded.task.instance_id for loaded in tasks}
    found: dict[str, dict[str, bytes]] = {}
    places: dict[tuple[str, str], str] = {}
    places_by_naming: dict[bool, str] = {}
    for place, cells in read_rows(path):
        if all(map(is_blank, cells.values())):
            continue
        columns = by_column(cells)
        if "model_patch" not in columns and "patch" in columns:
            if "test_patch" in columns:  # or the reference patches would be published as a model's
                raise InputError(f"{place}: a task row, not a prediction. To grade its patch, give `gold`.")
            columns["model_patch"] = columns["patch"]
        row = _Row.read(place, columns)
        named = row.model_name_or_path or row.prefix or row.model
        places_by_naming.setdefault(bool(named), place)
        if len(places_by_naming) > 1:  # or one model's score would be split in two
            raise InputError(
                f"{places_by_naming[False]}: no `model_name_or_path`, though other rows have one"
            )
        name, model = row.instance_id, named or stem(path)
        patches = found.setdefault(model, {})
        if selection.narrows and name not in known:
            continue
        if name not in known:
            raise InputError(
                f"{place}: no task has the id {name!r}.{suggestion(name, known)} "
                "To grade only some of the file, name those tasks with --only."
            )
        if not patches.get(name, b"").strip():  # an empty one is from an agent that failed and was run again
            patches[name], places[name, model] = row.model_patch, place
        elif row.model_patch.strip():
            raise InputError(
                f"{place}: duplicate prediction of {model!r} for {name!r}, also at {places[name, model]}. "
                "Keep one, or give them different model names."
            )
    if not (places or (found and selection.shard)):
        raise InputError(f"{path}: holds no predictions{' for the chosen tasks' if found else ''}")
    return found
