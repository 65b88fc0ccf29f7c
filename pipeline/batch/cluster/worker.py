"""What runs on a Dask worker: one order in, one answer out, and nothing kept but the cache."""

import os
import tempfile
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from distributed import get_client, get_worker

from probe_resume import __version__
from probe_resume.graders.grader import code_digest
from probe_resume.pipeline.agents.prompts import bundled_templates
from probe_resume.pipeline.batch.cluster import parcels
from probe_resume.pipeline.batch.cluster.account import RemoteAccount
from probe_resume.pipeline.batch.cluster.board import Board
from probe_resume.pipeline.core.cache import default_cache
from probe_resume.pipeline.core.errors import BatchStopped, InputError
from probe_resume.pipeline.core.plain import digest
from probe_resume.pipeline.core.records import Result
from probe_resume.pipeline.runs.trial_folder import TrialFolder, trial_folder_name
from probe_resume.pipeline.sandbox.settings import SandboxSettings
from probe_resume.pipeline.trial.plan import Trial
from probe_resume.pipeline.trial.prepare import PreparedTasks
from probe_resume.pipeline.trial.solve import agent_hashes, check_models
from probe_resume.pipeline.trial.trial import run_trial


@dataclass(frozen=True)
class Order:
    trial: Trial
    run_id: str
    coordinator: str
    edition: str
    sandbox: SandboxSettings
    hashes: dict[str, str | None]  # of the agents, as the coordinator has them
    capped: bool
    files: dict[str, bytes]  # what an earlier try left in the trial's folder
    parcel_name: str | None
    parcel: bytes | None = None  # this and the next are sent only to a worker that asks
    agent_parcel: bytes | None = None


@dataclass(frozen=True)
class Answer:
    result: Result | None = None
    stopped: BatchStopped | InputError | None = None
    files: dict[str, bytes] = field(default_factory=dict)
    needs: Literal["parcel", "agent_parcel"] | None = None


def edition() -> str:
    """Equal wherever trials would come out the same."""
    return digest(__version__, code_digest(), bundled_templates())


def environment_name(trial: Trial) -> str:
    return digest(trial.loaded.task.environment)


def cached_environments(sandbox: SandboxSettings) -> list[str]:
    return [marker.name for marker in (_cache(sandbox) / "served").glob("*")]


def carry_out(order: Order) -> Answer:
    trial, cache = order.trial, _cache(order.sandbox)
    try:
        if order.edition != edition():
            raise InputError("it has another version of probe-resume. Install the coordinator's.")
        if trial.agents and trial.calls_models:
            check_models(trial.agents, order.capped)
            sent = {"agent": None} if _is_agent_file(trial.agents.agent) else {}
            for part, content in agent_hashes(trial.agents.model_copy(update=sent)).items():
                if content and content != order.hashes.get(part):
                    name = getattr(trial.agents, part)
                    raise InputError(
                        f"it has another version of the {part} {name}. Install the coordinator's."
                    )
    except InputError as problem:
        return Answer(stopped=InputError(f"On the worker {get_worker().address}: {problem}"))
    if order.parcel_name:
        if not (unpacked := parcels.unpack(order.parcel_name, order.parcel, cache)):
            return Answer(needs="parcel")
        moved = parcels.relocated(trial.loaded.task.environment, unpacked)
        trial = replace(trial, loaded=trial.loaded.in_environment(moved))
    if trial.agents and _is_agent_file(trial.agents.agent) and (name := order.hashes.get("agent")):
        if not (unpacked := parcels.unpack(name, order.agent_parcel, cache)):
            return Answer(needs="agent_parcel")
        agents = trial.agents.model_copy(update={"agent": str(unpacked / parcels.AGENT_FILE)})
        trial = replace(trial, agents=agents)
    # Dask clears this folder after a worker that was killed.
    with tempfile.TemporaryDirectory(dir=get_worker().local_directory) as scratch:
        answer = _run(order, trial, cache, TrialFolder(Path(scratch)))
    (cache / "served").mkdir(parents=True, exist_ok=True)
    (cache / "served" / environment_name(order.trial)).touch()
    return answer


def _run(order: Order, trial: Trial, cache: Path, folder: TrialFolder) -> Answer:
    folder.replace_contents(order.files)
    board, name = Board(get_client(), order.run_id), trial_folder_name(trial.key)
    account = RemoteAccount(board, order.run_id, order.coordinator, name, folder.path)
    with PreparedTasks(order.sandbox.model_copy(update={"cache": cache})) as tasks:
        try:
            result = run_trial(trial, folder, tasks, account)
        except BatchStopped as stop:
            return Answer(stopped=stop, files=folder.contents())
    if result.outcome in ("resolved", "unresolved"):
        folder.discard_drafts()
    return Answer(result, files=folder.contents())


def _is_agent_file(agent: str | None) -> bool:
    """It is sent to the worker. A preset or a Python agent is installed there."""
    return Path(agent or "").is_absolute()


def _cache(sandbox: SandboxSettings) -> Path:
    """The worker's own PROBE_RESUME_CACHE, else --cache, else its default."""
    given = "cache" in sandbox.model_fields_set and not os.environ.get("PROBE_RESUME_CACHE")
    return sandbox.cache.absolute() if given else default_cache()
