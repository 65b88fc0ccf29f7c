"""The export folder. A new export replaces the last one's files and touches no others."""

import json
import os
import re
import shutil
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from probe_resume.pipeline.core.errors import InputError
from probe_resume.pipeline.core.plain import digest

INDEX = "exported-files.json"


class FileNames:
    """A harmless and distinct file name for each model or task, whatever it is called."""

    def __init__(self) -> None:
        self._owners: dict[str, str] = {}

    def __getitem__(self, name: str) -> str:
        usual = name.replace("/", "__")  # as SWE-bench does
        safe = re.sub(r"^[.-]|[^A-Za-z0-9_.+@=-]", "_", usual)[:150]
        if not safe or safe != usual or self._owners.setdefault(safe.lower(), name) != name:
            return f"{safe}-{digest(name)}"
        return safe


def write_json(path: Path, value: object) -> None:
    append(path, json.dumps(value, indent=2).encode() + b"\n")


def append(path: Path, data: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("ab") as file:
        file.write(data)


@contextmanager
def staged(out: Path, parts: Collection[str]) -> Iterator[Path]:
    """A folder to write `parts` in. Its files reach `out` only if all of them could be written."""
    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".exporting-", dir=out) as folder:
        yield Path(folder)
        _publish(Path(folder), out, parts)


def _publish(stage: Path, out: Path, parts: Collection[str]) -> None:
    new, present = _files(stage, parts), _files(out, parts)
    listed = _listed(out / INDEX)
    old, others = listed & present, {name for name in listed if name.partition("/")[0] not in parts}
    if in_the_way := sorted(new & (present - old)):
        raise InputError(f"{out / in_the_way[0]} was not written by an export. Move it, or change --out.")

    def record(names: set[str]) -> None:
        write_json(stage / INDEX, sorted(names | others))
        (stage / INDEX).replace(out / INDEX)

    record(old | new)  # so that an export which is interrupted here can be repeated
    for name in old - new:
        (out / name).unlink()
        with suppress(OSError):  # stops at the first folder that holds something
            os.removedirs((out / name).parent)
    for name in new:
        (out / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.move(stage / name, out / name)
    record(new)


def _files(root: Path, parts: Collection[str]) -> set[str]:
    paths = (path for part in parts for path in (root / part).rglob("*"))
    return {path.relative_to(root).as_posix() for path in paths if not path.is_dir()}


def _listed(index: Path) -> set[str]:
    try:
        return TypeAdapter(set[str]).validate_json(index.read_bytes()) if index.exists() else set()
    except ValidationError:
        raise InputError(f"{index} is not a list of exported files. Move it, or change --out.") from None
