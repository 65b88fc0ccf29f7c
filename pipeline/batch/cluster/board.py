"""What the coordinator and its workers share while trials run, kept as the scheduler's metadata.

It outlives any one of them, so the death of one loses neither the spend nor the replies it paid for.
"""

from typing import Any

from probe_resume.pipeline.core.plain import Plain
from probe_resume.pipeline.core.records import Usage
from probe_resume.pipeline.runs.status import TrialStatus


class Control(Plain):
    """Written by the coordinator."""

    coordinator: str = ""
    beat: int = 0  # goes up while it lives
    stop: str | None = None
    cap: float | None = None
    earlier_usd: float | None = 0.0  # spent on this run, and not in any worker's total


class Standing(Plain):
    control: Control = Control()
    spent: dict[str, Usage] = {}  # by worker process
    counted: dict[str, Usage] = {}  # how much of that is in the run's spend
    running: dict[str, TrialStatus] = {}  # by the trial's folder


class Board:
    def __init__(self, client: Any, run_id: str) -> None:
        self._client = client
        self._root = ["probe-resume", run_id]

    def standing(self) -> Standing:
        return Standing.model_validate(self._client.get_metadata([*self._root, "standing"], {}))

    def post(self, value: Control | Usage | TrialStatus, *path: str) -> None:
        self._client.set_metadata([*self._root, "standing", *path], value.model_dump())

    def journals(self, trial: str) -> dict[str, dict[str, bytes]]:
        """Lines by their number, by file name."""
        return dict(self._client.get_metadata([*self._root, "journals", trial], {}))

    def add_to_journal(self, trial: str, name: str, number: int, line: bytes) -> None:
        self._client.set_metadata([*self._root, "journals", trial, name, str(number)], line)

    def forget_journals(self, trial: str) -> None:
        self._client.set_metadata([*self._root, "journals", trial], {})
