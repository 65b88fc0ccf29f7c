"""Files in a `folder` source that would give its task's answer away, and so stay out of the sandbox."""

import mmap
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from probe_resume.graders.answer_key import ListedTests
from probe_resume.pipeline.core.cache import default_cache
from probe_resume.pipeline.core.errors import InputError
from probe_resume.pipeline.environments.folders import folder_paths, left_out_of
from probe_resume.pipeline.environments.spec import BuiltEnvironment, FolderSource
from probe_resume.pipeline.tasks.columns import by_column
from probe_resume.pipeline.tasks.files import GZIP_MAGIC, PARQUET_MAGIC, read_bytes, read_rows
from probe_resume.pipeline.tasks.loaded import LoadedTask

# A file's name and its first hunk's header. They read the same in a diff, a JSON string and source code.
_DIFF_MARK = rb'\+\+\+ "?(?:b/)?([^\s\\"]{1,999}).{0,200}?(@@ -[\d,]{1,30} \+[\d,]{1,30} @@)'
_API_KEY = re.compile(rb"^(?:export +)?\w*API_KEY *= *\S", re.M)


@dataclass(frozen=True)
class _Suspect:
    name: str
    ids: set[str]  # of the tasks or predictions in it
    diffs: set[tuple[bytes, bytes]]
    holds_api_key: bool


class Withholder:
    """Reads each folder once, however many rows share it."""

    def __init__(self) -> None:
        self._suspects: dict[Path, list[_Suspect]] = {}

    def apply(self, loaded: LoadedTask) -> LoadedTask:
        task, key, environment = loaded.task, loaded.key, loaded.task.environment
        if not (isinstance(environment, BuiltEnvironment) and isinstance(environment.source, FolderSource)):
            return loaded
        folder = environment.source.folder
        if folder not in self._suspects:
            paths = folder_paths(folder, left_out_of(FolderSource(folder=folder), default_cache()))
            self._suspects[folder] = [_suspect(folder, path) for path in paths if _is_worth_reading(path)]
        patches = key.reference_patch + b"\n" + key.test_patch if isinstance(key, ListedTests) else b""
        diffs = set(re.findall(b"^" + _DIFF_MARK, patches, re.M | re.S))
        names = [
            suspect.name
            for suspect in self._suspects[folder]
            if task.instance_id in suspect.ids or suspect.diffs & diffs or suspect.holds_api_key
        ]
        source = FolderSource(folder=folder, withheld=tuple(sorted(names)))
        return loaded.in_environment(environment.model_copy(update={"source": source}))


def _is_worth_reading(path: Path) -> bool:
    if path.is_symlink() or not path.is_file() or not path.stat().st_size:
        return False
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        has_a_sign = any(data.find(sign) >= 0 for sign in (b"+++ ", b"instance_id"))
        return has_a_sign or data[:4].startswith((GZIP_MAGIC, PARQUET_MAGIC)) or path.name == ".env"


def _suspect(folder: Path, path: Path) -> _Suspect:
    data, ids = b"", set()
    with suppress(InputError):  # most files hold no rows
        data = read_bytes(path)
        for _, row in read_rows(path):
            ids.add(str(by_column(row).get("instance_id")).strip())
    holds_api_key = path.name == ".env" and bool(_API_KEY.search(data))
    return _Suspect(
        str(path.relative_to(folder)), ids, set(re.findall(_DIFF_MARK, data, re.S)), holds_api_key
    )
