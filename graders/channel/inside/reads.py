"""Notes which code opens each file and starts each process. Loaded only for the reference's observed run."""

import builtins
import io
import os
import sys
from contextlib import suppress
from functools import partial
from typing import Any

from probe_resume.graders.channel.inside import FOLDER

_STARTS_A_PROCESS = ("subprocess.Popen", "os.system", "os.exec", "os.posix_spawn", "os.spawn")
_STANDARD = (os.path.dirname(os.__file__), "<frozen", FOLDER)
_open, _write, _close, _absolute = os.open, os.write, os.close, os.path.abspath  # tests replace these
_searched: "set[str]" = set()
_noted: "set[tuple[str, str, bool]]" = set()


def _audit(event: str, args: "tuple[Any, ...]") -> None:
    if event in _STARTS_A_PROCESS:
        _note("")
    elif event == "cpython.run_file" or (event == "open" and not args[2] & os.O_WRONLY):
        with suppress(Exception):  # a descriptor, or a path that the real call will refuse
            path = _absolute(os.fsdecode(args[0]))
            if not path.startswith(_STANDARD) and "-packages/" not in path:
                _note(path)
                for folder in set(sys.path) - _searched:
                    _searched.add(folder)
                    _note(f"{_absolute(folder)}/")


def _note(path: str) -> None:
    """Writes the path, the nearest caller that is no library, and whether no installed one lay between.

    An empty path stands for a new process, and one with a final slash for a folder on `sys.path`.
    """
    frame: Any = sys._getframe()
    reader, direct = "", True
    while frame and not reader:
        file = frame.f_code.co_filename
        if "-packages/" in file:
            direct = False
        elif not file.startswith((*_STANDARD, "<")):
            reader = _absolute(file)
        frame = frame.f_back
    if (path, reader, direct) not in _noted:
        _noted.add((path, reader, direct))
        with suppress(OSError):
            descriptor = _open(f"{FOLDER}/reads", os.O_WRONLY | os.O_APPEND)
            _write(descriptor, f"{path}\0{reader}\0{direct:d}\0".encode(errors="surrogateescape"))
            _close(descriptor)


def _audited(event: str, function: Any, *args: Any, **kwargs: Any) -> Any:
    _audit(event, (args[0] if args else None, None, 0))
    return function(*args, **kwargs)


if hasattr(sys, "addaudithook"):
    sys.addaudithook(_audit)
else:  # before Python 3.8
    for _module, _name, _event in (
        (builtins, "open", "open"),
        (io, "open", "open"),
        (os, "system", "os.system"),
        (__import__("_posixsubprocess"), "fork_exec", "os.exec"),
    ):
        setattr(_module, _name, partial(_audited, _event, getattr(_module, _name)))
