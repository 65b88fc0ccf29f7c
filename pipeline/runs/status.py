"""What a run is doing now. The running command keeps status.json, and any other process can read it."""

import fcntl
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any, get_args

from probe_resume.pipeline.core.files import write_whole
from probe_resume.pipeline.core.records import RUN_LOCK, Outcome, Record, TrialKey, Usage
from probe_resume.pipeline.runs.manifest import read_run_manifest
from probe_resume.pipeline.runs.results import read_results, results_file
from probe_resume.pipeline.runs.spend import read_spend
from probe_resume.pipeline.runs.trial_folder import read_record

STATUS = "status.json"


class TrialStatus(Record):
    instance_id: str
    model: str
    trial: int
    phase: str
    started_at: float  # seconds since 1970
    phase_started_at: float
    spent: Usage  # in this try

    @property
    def key(self) -> TrialKey:
        return self.instance_id, self.model, self.trial

    def figures(self) -> dict[str, Any]:
        now = time.time()
        return self.model_dump(include={"instance_id", "model", "trial", "phase"}) | {
            "seconds": round(max(0, now - self.started_at), 1),
            "phase_seconds": round(max(0, now - self.phase_started_at), 1),
            "cost_usd": self.spent.cost_usd,
        }


class _Stored(Record):
    total: int  # the trials that the folder will hold when the last command is done
    running: tuple[TrialStatus, ...]


class RunStatus(Record):
    active: bool  # a command is running in the folder
    total: int
    outcomes: dict[Outcome, int]
    running: tuple[TrialStatus, ...]
    spent: Usage
    errors: dict[str, list[str]]  # the ids of the tasks, by cause


def write_status(run: Path, total: int, running: list[TrialStatus]) -> None:
    with suppress(OSError):  # a full disk stops the batch when something that matters is written
        write_whole(run / STATUS, _Stored(total=total, running=tuple(running)).model_dump_json().encode())


def read_status(run: Path) -> RunStatus:
    active, stored = is_in_use(run), read_record(_Stored, run / STATUS)
    if not active:
        read_run_manifest(run)  # refuses what is no run folder
    outcomes: Counter[Outcome] = Counter(dict.fromkeys(get_args(Outcome), 0))
    errors: dict[str, list[str]] = {}
    for result in read_results(run) if results_file(run).exists() else ():
        outcomes[result.outcome] += 1
        if result.outcome == "error":
            errors.setdefault(result.detail or "", []).append(result.instance_id)
    return RunStatus(
        active=active,
        total=max(outcomes.total(), stored.total if stored else 0),
        outcomes=outcomes,
        running=stored.running if stored and active else (),
        spent=read_spend(run),
        errors=errors,
    )


def is_in_use(run: Path) -> bool:
    try:
        with (run / RUN_LOCK).open("rb") as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
