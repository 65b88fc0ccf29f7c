"""What runs on a Dask worker: one order in, one answer out, and nothing kept but the cache."""

import os
import tempfile
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from distributed import get_client, get_worker

from probe_resume import __version__
from probe_resume.graders.grader import code_digest
from probe_resume.pipeline.agents.choose_actor import agent_content
from probe_resume.pipeline.agents.prompts import prompts_digest
from probe_resume.pipeline.batch.attempt import discard_drafts
from probe_resume.pipeline.batch.cluster import parcels
from probe_resume.pipeline.batch.cluster.account import RemoteAccount
from probe_resume.pipeline.batch.cluster.board import Board
from probe_resume.pipeline.batch.job import Job, Solver
from probe_resume.pipeline.batch.solver import check_models
from probe_resume.pipeline.batch.trial import run_trial
from probe_resume.pipeline.batch.workshop import Workshop
from probe_resume.pipeline.core.cache import default_cache
from probe_resume.pipeline.core.errors import BatchStopped, InputError
from probe_resume.pipeline.core.plain import digest
from probe_resume.pipeline.core.records import Result
from probe_resume.pipeline.sandbox.settings import SandboxSettings


@dataclass(frozen=True)
class Order:
    job: Job
    run_id: str
    coordinator: str
    edition: str
    sandbox: SandboxSettings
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
    return digest(__version__, code_digest(), prompts_digest())


def environment_name(job: Job) -> str:
    return digest(job.loaded.task.environment)


def cached_environments(sandbox: SandboxSettings) -> list[str]:
    return [marker.name for marker in (_cache(sandbox) / "served").glob("*")]


def carry_out(order: Order) -> Answer:
    job, cache = order.job, _cache(order.sandbox)
    try:
        if order.edition != edition():
            raise InputError("it has another version of probe-resume. Install the coordinator's.")
        if job.solver:
            check_models(job.solver, order.capped)
            _check_installed_agent(job.solver)
    except InputError as problem:
        return Answer(stopped=InputError(f"On the worker {get_worker().address}: {problem}"))
    if order.parcel_name:
        if not (unpacked := parcels.unpack(order.parcel_name, order.parcel, cache)):
            return Answer(needs="parcel")
        moved = parcels.relocated(job.loaded.task.environment, unpacked)
        job = replace(job, loaded=job.loaded.in_environment(moved))
    if job.solver and (name := parcels.agent_parcel_name(job.solver)):
        if not (unpacked := parcels.unpack(name, order.agent_parcel, cache)):
            return Answer(needs="agent_parcel")
        search = job.solver.search.model_copy(update={"agent": str(unpacked / parcels.AGENT_FILE)})
        job = replace(job, solver=job.solver.model_copy(update={"search": search}))
    # Dask clears this folder after a worker that was killed.
    with tempfile.TemporaryDirectory(dir=get_worker().local_directory) as scratch:
        answer = _run(order, job, cache, Path(scratch))
    (cache / "served").mkdir(parents=True, exist_ok=True)
    (cache / "served" / environment_name(order.job)).touch()
    return answer


def folder_files(folder: Path) -> dict[str, bytes]:
    return {path.name: path.read_bytes() for path in folder.glob("*") if path.is_file()}


def _run(order: Order, job: Job, cache: Path, folder: Path) -> Answer:
    for name, content in order.files.items():
        (folder / name).write_bytes(content)
    account = RemoteAccount(
        Board(get_client(), order.run_id), order.run_id, order.coordinator, job.folder, folder
    )
    with Workshop(order.sandbox.model_copy(update={"cache": cache})) as workshop:
        try:
            result = run_trial(job, folder, workshop, account)
        except BatchStopped as stop:
            return Answer(stopped=stop, files=folder_files(folder))
    if result.outcome != "error":
        discard_drafts(folder)
    return Answer(result, files=folder_files(folder))


def _check_installed_agent(solver: Solver) -> None:
    agent = solver.search.agent
    if agent and not parcels.agent_parcel_name(solver) and agent_content(agent) != solver.agent_content:
        raise InputError(f"it has another version of the agent {agent}. Install the coordinator's.")


def _cache(sandbox: SandboxSettings) -> Path:
    """The worker's own PROBE_RESUME_CACHE, else --cache, else its default."""
    given = "cache" in sandbox.model_fields_set and not os.environ.get("PROBE_RESUME_CACHE")
    return sandbox.cache.absolute() if given else default_cache()
