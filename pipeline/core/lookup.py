"""Finds a part, such as a critic or a backend, by its short name or as module:attribute."""

import inspect
import pkgutil
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from probe_resume.pipeline.core.errors import InputError
from probe_resume.pipeline.core.plain import digest


def is_import_path(name: str) -> bool:
    """Also true for a Python file's name, so that `look_up` can say what to write instead."""
    return re.fullmatch(r"[\w.]+:[\w.]+|.+\.py(:[\w.]+)?", name) is not None


def look_up(what: str, name: str, built_in: Mapping[str, str] = {}) -> Any:
    """`built_in` gives the import path for each short name, so that only the chosen part is imported."""
    if name in built_in:
        return pkgutil.resolve_name(built_in[name])
    if not is_import_path(name):
        raise InputError(f"Unknown {what} {name!r}. Give {' or '.join([*built_in, 'module:attribute'])}.")
    if name.partition(":")[0].endswith(".py"):
        raise InputError(
            f"Name the {what} as module:attribute, not by its file {name}: "
            "the class Mine in my/code.py is my.code:Mine."
        )
    # A console script, unlike `python -m`, does not look in the current folder.
    if (here := str(Path.cwd())) not in sys.path:
        sys.path.append(here)
    try:
        return pkgutil.resolve_name(name)
    except (Exception, SystemExit) as error:
        raise InputError(f"Cannot import the {what} {name}: {type(error).__name__}: {error}") from error


def source_digest(name: str, part: object) -> str:
    """Changes with the file that defines a user's part, so that a run never mixes two versions of it."""
    file = getattr(inspect.getmodule(part), "__file__", None)
    return digest(name, file and Path(file).read_bytes())
