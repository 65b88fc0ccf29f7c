"""Checks that a test's own function ran to its end, whatever the runner says about it."""

import sys
import threading
from collections.abc import Callable
from functools import wraps
from opcode import opname
from os.path import basename
from resource import RUSAGE_CHILDREN, getrusage
from types import FrameType, FunctionType
from typing import Any

_COROUTINE, _GENERATOR = 0x80, 0x20 | 0x200  # code flags
_WORST_LAST = ["passed", "xfailed", "skipped", "failed"]


class RunningTest:
    """All that is known of one test so far, its subtests included."""

    def __init__(self, has_body: bool = True) -> None:
        self.statuses: list[str] = []
        self.finished: bool | None = False if has_body else None  # None: it cannot be watched
        self.file = ""
        self._frame: FrameType | None = None
        self._following = False
        self._had_threads = False
        self._work_of_children = 0

    @property
    def status(self) -> str:
        return max(self.statuses, key=_WORST_LAST.index, default="missing")

    def watch(
        self, body: Any, name: str, module: object, owner: Any, on_entry: "Callable[[], object]" = object
    ) -> Any:
        """What to call in place of `body`, the test `name` of the class `owner` or of `module`."""
        modules = [module, *(sys.modules.get(base.__module__) for base in getattr(owner, "__mro__", ()))]
        files = [getattr(each, "__file__", None) or "" for each in modules]
        self.file, self.finished = files[0], False
        function = getattr(body, "__func__", body)
        source = function.__code__.co_filename if isinstance(function, FunctionType) else ""
        if "/lib/python" not in source and not (source and basename(source) in map(basename, files)):
            # Neither a test nor a library wrote it, so it may be the candidate's decorator.
            self.follow(name, files)
            return body
        if function.__code__.co_flags & _GENERATOR:
            self.finished = None
            return body

        @wraps(body)
        def watched(*args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            on_entry()
            result = body(*args, **kwargs)
            self.finished = True
            return result

        @wraps(body)
        async def awaited(*args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            on_entry()
            result = await body(*args, **kwargs)
            self.finished = True
            return result

        wrapper = awaited if function.__code__.co_flags & _COROUTINE else watched
        if hasattr(body, "__self__"):
            vars(wrapper)["__self__"] = body.__self__
        return wrapper

    def follow(self, name: str, files: "list[str]") -> None:
        """For a function that we cannot wrap: catch its frame, so that `stop` can see where it ended."""
        names = set(map(basename, files))

        def catch(frame: FrameType, *_: object) -> None:
            if frame.f_code.co_name == name and frame.f_code.co_filename.rpartition("/")[2] in names:
                self._frame = frame
                _set_profile(None)
            elif self._frame:  # in another thread
                sys.setprofile(None)

        self._following = True
        self._had_threads = threading.active_count() > 1
        self._work_of_children = _work_of_children()
        _set_profile(catch)

    def stop(self) -> None:
        if self._following:
            _set_profile(None)
            frame, self._frame, self._following = self._frame, None, False
            if frame:
                self.finished = opname[frame.f_code.co_code[frame.f_lasti]].startswith("RETURN")
            elif self._had_threads or _work_of_children() != self._work_of_children:
                self.finished = None  # it may have run in an older thread, or in another process


def _work_of_children() -> int:
    """A number that grows whenever a child process has ended."""
    return getrusage(RUSAGE_CHILDREN).ru_minflt


def _set_profile(function: Any) -> None:
    threading.setprofile(function)
    sys.setprofile(function)
