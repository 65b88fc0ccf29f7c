"""One run of a runner, and the signed lines that it appends to the results file."""

import os
from contextlib import suppress
from hashlib import sha256
from itertools import count
from operator import attrgetter, is_
from types import CodeType, FunctionType

from probe_resume.graders.channel.inside import FOLDER

_code_of = attrgetter("__code__")


class Watch:
    """Notices when a runner's assertions are replaced while the tests run."""

    def __init__(self) -> None:
        self._labels: list[str] = []
        self._owners: list[object] = []
        self._names: list[str] = []
        self._values: list[object] = []
        self._functions: dict[FunctionType, str] = {}
        self._codes: list[object] = []

    def add(self, label: str, owner: object, names: "list[str] | None" = None) -> None:
        """Remember those attributes of a class or module. By default, all its functions."""
        members = dict(vars(owner))
        for name in names or [name for name in members if isinstance(members[name], FunctionType)]:
            value = members.get(name)
            if value is None:
                continue
            self._labels.append(f"{label}.{name}")
            self._owners.append(owner)
            self._names.append(name)
            self._values.append(value)
            if isinstance(value, FunctionType) and value not in self._functions:
                self._functions[value] = self._labels[-1]
                self._codes.append(value.__code__)

    def replaced(self) -> "list[tuple[str, object]]":
        """The label of each attribute that was replaced, with its new value. None stands for new code.

        This is called after every test, so the usual answer is found without a loop in Python.
        """
        values = list(map(getattr, self._owners, self._names, [None] * len(self._names)))
        kept = [*map(is_, values, self._values), *map(is_, map(_code_of, self._functions), self._codes)]
        if all(kept):
            return []
        labels = [*self._labels, *self._functions.values()]
        values += [None] * len(self._functions)
        return [(label, values[index]) for index, label in enumerate(labels) if not kept[index]]


WATCH = Watch()


class Session:
    current: "Session | None" = None

    def __init__(self) -> None:
        with open(f"{FOLDER}/key", "rb") as file:
            self._key = file.read()
        # Held here, since tests replace what the os module holds.
        self._open, self._write, self._close, self._getpid = os.open, os.write, os.close, os.getpid
        self._pid = os.getpid()
        self._name = os.urandom(8).hex()
        self._line_numbers = count()
        self._replaced: set[tuple[str, str]] = set()
        self._marker = f"{FOLDER}/running-{self._pid}"
        os.close(os.open(self._marker, os.O_CREAT))

    @classmethod
    def begin(cls, depth: int = 0) -> "Session | None":
        """None for a run that a test started: its results are that test's business.

        `depth` is how many runners rightly stand above this process.
        """
        if cls.current or _runners_above() != depth:
            return None
        cls.current = cls()
        return cls.current

    def end(self) -> None:
        if self._getpid() == self._pid:
            Session.current = None
            with suppress(OSError):
                os.unlink(self._marker)

    def plan(self, tests: "list[list[str]]") -> None:
        """Each test's name, followed by its other names. Those that never report are missing."""
        self._send("plan", tests)

    def result(self, name: str, status: str, finished: "bool | None", file: str = "") -> None:
        """`finished`: whether we saw the test's body return. `file`: the module that it was found in."""
        self._send("result", name, status, finished, file)
        for label, replacement in WATCH.replaced():
            self.replaced(label, replacement)

    def skipped_group(self, name: str) -> None:
        self._send("group", name)

    def replaced(self, name: str, replacement: object = None) -> None:
        """Report a replaced part of the runner, with the file that defines a function of that name for it."""
        code = getattr(replacement, "__code__", None)
        is_written_for_it = isinstance(code, CodeType) and name.endswith(f".{code.co_name}")
        file = code.co_filename if code and is_written_for_it else ""
        if (name, file) not in self._replaced:
            self._replaced.add((name, file))
            self._send("replaced", name, file)

    def _send(self, *fields: object) -> None:
        if self._getpid() != self._pid:  # a test forked
            return
        body = ascii((self._name, next(self._line_numbers), *fields)).encode()
        # No descriptor stays open for other code to find.
        descriptor = self._open(f"{FOLDER}/results", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
        self._write(descriptor, sha256(self._key + body).hexdigest().encode() + body + b"\n")
        self._close(descriptor)


def _runners_above() -> int:
    count, pid = 0, os.getppid()
    with suppress(OSError):
        while pid:
            count += os.path.exists(f"{FOLDER}/running-{pid}")
            with open(f"/proc/{pid}/stat", "rb") as file:
                pid = int(file.read().rpartition(b")")[2].split()[1])
    return count
