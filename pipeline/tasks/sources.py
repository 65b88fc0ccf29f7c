"""What TASKS can name, and the entries found there."""

import difflib
import os
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from importlib.resources import files
from pathlib import Path

from probe_resume.pipeline.core.errors import InputError
from probe_resume.pipeline.core.paths import require_utf8
from probe_resume.pipeline.tasks.columns import by_column, is_blank
from probe_resume.pipeline.tasks.files import Placed, Row, read_rows
from probe_resume.pipeline.tasks.harbor import harbor_task, task_folders
from probe_resume.pipeline.tasks.harbor_config import read_config
from probe_resume.pipeline.tasks.hub import data_set_rows, is_data_set, split_source
from probe_resume.pipeline.tasks.id_lists import Identified
from probe_resume.pipeline.tasks.loaded import LoadedTask
from probe_resume.pipeline.tasks.pro import is_pro, pro_task
from probe_resume.pipeline.tasks.swebench import swebench_task
from probe_resume.pipeline.tasks.withholding import Withholder
from probe_resume.pipeline.tasks.write import written_task

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_FILE_SUFFIX = re.compile(r"\.(?:json\w*|ndjson|gz|parq\w*|[ct]sv|txt|toml|ya?ml|arrow|xlsx?|zip)$", re.I)
# The rows of a folder that `validate` wrote, and of a SWE-bench Pro v1 checkout (whatever the name says).
_ROW_FILES = ("tasks.jsonl", "helper_code/sweap_eval_full_v2.jsonl")


@dataclass(frozen=True)
class Entry:
    """A task that has been found but not read, so that --only need not read the others."""

    place: str
    instance_id: str
    columns: Callable[[], Row]
    load: Callable[[], LoadedTask]


def entries(source: str) -> Iterator[Entry]:
    if not source:
        raise InputError("TASKS is empty. Is a shell variable unset?")
    if source == "starter":
        source = str(files("probe_resume.task_sets") / "starter" / "tasks.jsonl")
    source = os.path.expanduser(source)
    require_utf8(os.path.abspath(source), f"The path {os.path.abspath(source)}")
    if os.path.isdir(source):
        return _folder_entries(source)
    if os.path.exists(source):
        path = Path(source)
        if path.name == "task.toml":
            return _folder_entries(str(path.parent))
        return _row_entries(read_rows(path), path.absolute().parent)
    name = split_source(source)[0]
    similar = _similar_path(name)
    if os.path.isdir(name) or (_HUB_NAME.fullmatch(name) and not _FILE_SUFFIX.search(name) and not similar):
        return _row_entries(data_set_rows(source), Path(name if os.path.isdir(name) else "").absolute())
    advice = (
        f"Did you mean {similar}?" if similar else "Give a file, a folder, `starter` or a Hub OWNER/NAME."
    )
    raise InputError(f"{source}: no such file or folder. {advice}")


def _similar_path(name: str) -> str | None:
    parent, typed = os.path.split(name)
    try:
        names = os.listdir(parent or ".")
    except OSError:
        return None
    close = [other for other in names if other.startswith(f"{typed}.")]
    close += difflib.get_close_matches(typed, names if parent else [*names, "starter"], 1, cutoff=0.85)
    return os.path.join(parent, close[0]) if close else None


def _folder_entries(source: str) -> Iterator[Entry]:
    folder = Path(os.path.abspath(source))
    row_files = [Path(source, name) for name in _ROW_FILES if (folder / name).is_file()]
    if not (folder / _ROW_FILES[0]).is_file() and (tasks := list(task_folders(folder))):
        return (
            Entry(str(task), task.name, partial(_metadata, task), partial(harbor_task, task))
            for task in tasks
        )
    if row_files:
        return _row_entries(read_rows(row_files[0]), row_files[0].absolute().parent)
    if is_data_set(folder):
        return _row_entries(data_set_rows(source), folder)
    raise InputError(
        f"{source}: holds no Harbor task (a folder with task.toml), no tasks.jsonl and no saved data set. "
        "If the tasks are in a file there, name that file."
    )


def _metadata(task: Path) -> Row:
    return by_column(read_config(task).metadata)


def _row_entries(rows: Iterable[Placed], folder: Path) -> Iterator[Entry]:
    withholder = Withholder()
    for place, row in rows:
        if not all(map(is_blank, row.values())):
            name = Identified.read(place, row).instance_id
            load = partial(_row_task, f"{place} ({name!r:.200})", name, row, folder, withholder)
            yield Entry(place, name, partial(by_column, row), load)


def _row_task(place: str, instance_id: str, row: Row, folder: Path, withholder: Withholder) -> LoadedTask:
    if "answer_key" in row:
        return written_task(place, row, folder)
    if is_pro(row) and is_blank(by_column(row).get("environment")):
        return pro_task(place, instance_id, row, folder)
    return withholder.apply(swebench_task(place, row, folder))


def public_name(source: str) -> str:
    """What to call a task set in a manifest, which must hold no path of this machine."""
    name = os.path.expanduser(source)
    on_disk = os.path.exists(name) or os.path.exists(split_source(name)[0])
    return Path(os.path.abspath(name)).name if on_disk else source
