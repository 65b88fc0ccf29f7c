"""The batch as a trial on a worker sees it."""

import os
import secrets
import threading
import time
from collections import defaultdict
from pathlib import Path

from probe_resume.pipeline.batch.budget import check_cap
from probe_resume.pipeline.batch.cluster.board import Board
from probe_resume.pipeline.core.errors import BatchStopped
from probe_resume.pipeline.core.records import Usage
from probe_resume.pipeline.runs.status import TrialStatus
from probe_resume.pipeline.runs.trial_folder import JOURNALS

_SECONDS_BETWEEN_LOOKS = 0.5
_SECONDS_OF_SILENCE = 30

_process = secrets.token_hex(8)
_totals: defaultdict[str, Usage] = defaultdict(Usage)  # of this process, by run
_totals_lock = threading.Lock()


class RemoteAccount:
    def __init__(self, board: Board, run_id: str, coordinator: str, trial: str, folder: Path) -> None:
        self._board, self._run_id, self._coordinator = board, run_id, coordinator
        self._trial, self._folder = trial, folder
        self._standing = board.standing()
        self._looked_at = self._heard_at = time.monotonic()
        self._charged = False
        self._recover_journals()
        self._posted = {path.name: self._size_of(path) for path in folder.glob(JOURNALS)}

    def charge(self, usage: Usage) -> None:
        with _totals_lock:
            _totals[self._run_id] += usage
            self._board.post(_totals[self._run_id], "spent", f"{_process}-{os.getpid()}")
        self._charged = True

    def report(self, status: TrialStatus) -> None:
        self._board.post(status, "running", self._trial)

    def check_running(self) -> None:
        if self._charged or time.monotonic() - self._looked_at > _SECONDS_BETWEEN_LOOKS:
            self._charged = False
            self._post_journals()
            self._look()
        control = self._standing.control
        if control.coordinator != self._coordinator or self._looked_at - self._heard_at > _SECONDS_OF_SILENCE:
            raise BatchStopped("A worker lost touch with the coordinator.")
        if control.stop:
            raise BatchStopped(control.stop)

    def check(self) -> None:
        self.check_running()
        control = self._standing.control
        check_cap(
            sum(self._standing.spent.values(), Usage(cost_usd=control.earlier_usd)).cost_usd, control.cap
        )

    def _look(self) -> None:
        earlier, self._standing = self._standing, self._board.standing()
        self._looked_at = time.monotonic()
        if self._standing.control.beat != earlier.control.beat:
            self._heard_at = self._looked_at

    def _recover_journals(self) -> None:
        """Add the replies that a worker which died was paid for."""
        for name, posted in self._board.journals(self._trial).items():
            path = self._folder / Path(name).name
            lines = self._whole_lines(path, 0) if path.exists() else []
            while line := posted.get(str(len(lines))):
                lines.append(line)
            path.write_bytes(b"".join(lines))

    def _post_journals(self) -> None:
        for path in self._folder.glob(JOURNALS):
            number, offset = self._posted.get(path.name, (0, 0))
            for line in self._whole_lines(path, offset):
                self._board.add_to_journal(self._trial, path.name, number, line)
                number, offset = number + 1, offset + len(line)
            self._posted[path.name] = number, offset

    def _size_of(self, path: Path) -> tuple[int, int]:
        """In lines and in bytes."""
        lines = self._whole_lines(path, 0)
        return len(lines), sum(map(len, lines))

    @staticmethod
    def _whole_lines(path: Path, offset: int) -> list[bytes]:
        with path.open("rb") as file:
            file.seek(offset)
            return [line for line in file if line.endswith(b"\n")]
