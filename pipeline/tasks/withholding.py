"""Files in a `folder` source that hold its task's answer or an API key, and so stay out of the sandbox."""

import html
import mmap
import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

from probe_resume.graders.answer_key import ListedTests
from probe_resume.pipeline.core.cache import default_cache
from probe_resume.pipeline.core.errors import InputError
from probe_resume.pipeline.environments.archives import StoredFile
from probe_resume.pipeline.environments.folders import folder_paths, left_out_of
from probe_resume.pipeline.environments.line_index import Contents, LineIndex
from probe_resume.pipeline.environments.spec import BuiltEnvironment, FolderSource
from probe_resume.pipeline.tasks.answer_lines import Addition, Holder, additions, holders
from probe_resume.pipeline.tasks.files import GZIP_MAGIC, PARQUET_MAGIC, by_column, read_rows
from probe_resume.pipeline.tasks.loaded import LoadedTask

# A file's name and its first hunk's header. They read the same in a diff, a JSON string and source code.
_DIFF_MARK = rb'\+\+\+ "?(?:b/)?([^\s\\"]{1,999}).{0,200}?(@@ -[\d,]{1,30} \+[\d,]{1,30} @@)'
_TEST_NAME = re.compile(rb"[Tt]est\w{8,}")
_NAMES_A_SECRET = re.compile(r"(?:^|_)(?:API)?(?:KEY|TOKEN|SECRET|PASSWORD)S?(?:_|\d|$)", re.I)
_SHORTEST_SECRET = 12  # a shorter value, such as "postgres" or "EMPTY", stands in files for other reasons
_PLACEHOLDERS = ("sk-no-key-required", "token-abc123")  # from the docs of llama.cpp and vLLM
# Found whether or not the key is in use, so that a command which needs no key sees the same task.
_SETS_A_KEY = re.compile(rb"""API_KEY=["']?(?=[\w-]{,99}\d)[\w-]{20,}["']?(?:\s|$)""")
_SETS_ANY_KEY = re.compile(rb"^(?:export +)?\w*API_KEY *= *\S", re.M)
_HOLDS_A_SECRET = b"(holds-a-secret)"


class Withholder:
    """Reads each folder once, however many rows share it."""

    def __init__(self, key_variables: Collection[object] = ()) -> None:
        self._secrets = _secrets_in_use(key_variables)
        self._folders: dict[Path, _Folder] = {}

    def apply(self, loaded: LoadedTask) -> LoadedTask:
        environment = loaded.task.environment
        if not (isinstance(environment, BuiltEnvironment) and isinstance(environment.source, FolderSource)):
            return loaded
        folder = environment.source.folder
        if folder not in self._folders:
            self._folders[folder] = _Folder(folder, self._secrets)
        source = FolderSource(folder=folder, withheld=self._folders[folder].withheld_from(loaded))
        return loaded.in_environment(environment.model_copy(update={"source": source}))


class _Folder:
    def __init__(self, folder: Path, secrets: set[bytes]) -> None:
        self._folder = folder
        self._secrets = secrets
        self._with_secret: set[str] = set()
        self._with_row: dict[str, set[str]] = defaultdict(set)  # by the id of a task or prediction
        self._contents = Contents([LineIndex.of(self._files(), self._readings)])
        self._with_secret |= self._naming([_HOLDS_A_SECRET])

    def withheld_from(self, loaded: LoadedTask) -> tuple[str, ...]:
        task, key = loaded.task, loaded.key
        names = set(self._with_row[task.instance_id])
        changes = additions(key)
        starts = {change.path: self._start(change.path) for change in changes}
        for change in changes:
            found = holders(
                change, starts[change.path], task.statement, self._contents, lambda x: x.path in starts
            )
            names |= {holder.place.path for holder in found if not _is_sibling(holder, change, starts)}
        if isinstance(key, ListedTests):
            patches = key.reference_patch + b"\n" + key.test_patch
            names |= self._naming([b"".join(x) for x in re.findall(b"^" + _DIFF_MARK, patches, re.M | re.S)])
            names |= self._naming_hidden_tests(key, starts)
        if needed := sorted(self._with_secret & starts.keys()):
            raise InputError(
                f"{self._folder / needed[0]} holds an API key or another secret of yours, and task "
                f"{task.instance_id!r} needs that file. Take the secret out of it."
            )
        return tuple(sorted((names - starts.keys()) | self._with_secret))

    def _naming_hidden_tests(self, key: ListedTests, starts: dict[str, bytes]) -> set[str]:
        """Logs and reports. Another test file may have a test of the same name."""
        listed = _TEST_NAME.findall(" ".join(key.fail_to_pass).encode(errors="replace"))
        known = set(_TEST_NAME.findall(b" ".join([*starts.values(), *map(os.fsencode, starts)])))
        new = set(listed).intersection(_TEST_NAME.findall(key.test_patch)) - known
        code = tuple(filter(None, (PurePosixPath(path).suffix for path in starts)))
        return {name for name in self._naming(list(new)) if not name.endswith(code)}

    def _naming(self, marks: list[bytes]) -> set[str]:
        return {place.path for place in self._contents.holding(re.sub(rb"\s", b"", x) for x in marks)}

    def _start(self, name: str) -> bytes:
        path = self._folder / name
        return path.read_bytes() if path.is_file() else b""

    def _files(self) -> Iterator[StoredFile]:
        for path in folder_paths(
            self._folder, left_out_of(FolderSource(folder=self._folder), default_cache())
        ):
            if path.is_symlink() or not path.is_file() or not path.stat().st_size:
                continue
            name = str(path.relative_to(self._folder))
            with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                is_dotenv = path.name in (".env", ".env.local", ".envrc")
                if any(data.find(x) >= 0 for x in self._secrets) or (
                    is_dotenv and _SETS_ANY_KEY.search(data)
                ):
                    self._with_secret.add(name)
                may_hold_rows = any(data.find(sign) >= 0 for sign in (b"instance_id", b"+++ "))
                if may_hold_rows or data[:4].startswith((GZIP_MAGIC, PARQUET_MAGIC)):
                    with suppress(InputError):  # most files hold no rows
                        for _, row in read_rows(path):
                            self._with_row[str(by_column(row).get("instance_id")).strip()].add(name)
                yield name, file

    def _readings(self, text: bytes) -> bytes:
        """The text, what it quotes as JSON, HTML or a test log, and a line for each mark that it bears."""
        quoted = (
            text.replace(b"\\n", b"\n").replace(b'\\"', b'"').replace(b"\\t", b" ").replace(b"\\\\", b"\\")
        )
        if b"</" in text:
            quoted = html.unescape(re.sub(r"</?[a-z][^<>]*>", "\n", quoted.decode("latin-1"))).encode(
                "latin-1", "replace"
            )
        marks = [b"".join(mark) for mark in re.findall(_DIFF_MARK, text, re.S)] + _TEST_NAME.findall(text)
        if _SETS_A_KEY.search(text) or any(secret in text for secret in self._secrets):
            marks.append(_HOLDS_A_SECRET)
        return b"\n".join([text, re.sub(rb"\n[>E] ", b"\n", quoted), *marks])


def _secrets_in_use(key_variables: Collection[object]) -> set[bytes]:
    values = (
        value.strip()
        for name, value in os.environ.items()
        if (name in key_variables or _NAMES_A_SECRET.search(name) or value.startswith("sk-"))
        and not value.startswith(("/", "~"))
    )
    return {os.fsencode(x) for x in values if len(x) >= _SHORTEST_SECRET and x not in _PLACEHOLDERS}


def _is_sibling(holder: Holder, change: Addition, starts: dict[str, bytes]) -> bool:
    """Other code of the project, from which the fix may have taken its lines."""
    path, changed = PurePosixPath(holder.place.path), PurePosixPath(change.path)
    if holder.place.member or path.suffix != changed.suffix:
        return False
    is_copy = holder.likeness >= 0.8 or path.parts[-2:] == changed.parts[-2:]
    is_whole = holder.share == 1 and (
        change.is_test or (path.name == changed.name and not starts[change.path])
    )
    return not (is_copy or is_whole)
