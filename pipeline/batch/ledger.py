"""What a batch has spent, in this and earlier attempts, and whether it may go on."""

import threading
from contextlib import suppress
from pathlib import Path
from typing import Protocol

from pydantic import ValidationError

from probe_resume.pipeline.agents.meter import Account
from probe_resume.pipeline.core.errors import BatchStopped, CapReached
from probe_resume.pipeline.core.records import Usage


class BatchAccount(Account, Protocol):
    def check_running(self) -> None:
        """Raise BatchStopped if even work that costs nothing must end."""


class Ledger:
    """One line for each billed reply, those of interrupted trials included."""

    def __init__(self, path: Path, cap: float | None) -> None:
        self.cap = cap
        self.spent = Usage()
        self.stopped: BatchStopped | None = None
        self._path = path
        self._lock = threading.Lock()
        self._line_start = b""
        with suppress(FileNotFoundError), path.open("rb") as lines:
            for line in lines:
                self._line_start = b"" if line.endswith(b"\n") else b"\n"
                with suppress(ValidationError):  # torn by a crash
                    self.spent += Usage.model_validate_json(line)

    def charge(self, usage: Usage) -> None:
        with self._lock:
            self.spent += usage
            try:
                with self._path.open("ab") as file:
                    file.write(
                        self._line_start + usage.model_dump_json(exclude_defaults=True).encode() + b"\n"
                    )
                self._line_start = b""
            except OSError as error:  # not raised, so that the reply can still reach its journal
                self.stop(BatchStopped(f"Cannot write {self._path}: {error.strerror}."))

    def stop(self, why: BatchStopped) -> None:
        """Takes no lock, since a signal handler calls it."""
        if self.stopped is None or (isinstance(self.stopped, CapReached) and not isinstance(why, CapReached)):
            self.stopped = why

    def check_running(self) -> None:
        if self.stopped and not isinstance(self.stopped, CapReached):
            raise BatchStopped(str(self.stopped))

    def check(self) -> None:
        self.check_running()
        check_cap(self.spent.cost_usd, self.cap)


def check_cap(spent: float | None, cap: float | None) -> None:
    if cap is None:
        return
    if spent is None:
        raise BatchStopped("A reply came with no token counts, so --max-cost cannot be enforced.")
    if spent >= cap:
        raise CapReached(f"The batch has spent ${spent:.4g}, which reaches its --max-cost of ${cap:g}.")
