"""The pipeline as functions. Keywords are named like the command's flags; bad input raises InputError."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from probe_resume.pipeline.batch import commands
from probe_resume.pipeline.batch.execution import Batch
from probe_resume.pipeline.batch.options import BatchOptions, RunOptions
from probe_resume.pipeline.core.errors import InputError
from probe_resume.pipeline.core.paths import user_path
from probe_resume.pipeline.tasks.load import list_tasks
from probe_resume.pipeline.tasks.task import Task

if TYPE_CHECKING:
    from probe_resume.pipeline.report.summary import Report

SCRIPTED_MODEL = "scripted"


def load(tasks: str | Path, only: Sequence[str] = (), tiers: str | Path | None = None) -> list[Task]:
    """The tasks, without their answer keys."""
    return [loaded.task for loaded in list_tasks(str(tasks), only, user_path(tiers) if tiers else None)]


def validate(tasks: str | Path, out: str | Path, **options: Any) -> Batch:
    """Find the tasks that can be graded with no network, and write them to `out`/tasks.jsonl."""
    return commands.validate(str(tasks), user_path(out), BatchOptions.gather(options))


def run(tasks: str | Path, out: str | Path, **options: Any) -> Batch:
    """Have `model` solve the tasks under a critic, then grade every claim."""
    return commands.run(str(tasks), user_path(out), RunOptions.gather(options))


def grade(tasks: str | Path, predictions: str | Path, out: str | Path, **options: Any) -> Batch:
    """Grade the patches in a file, or with "gold", the reference patches."""
    return commands.grade(str(tasks), str(predictions), user_path(out), BatchOptions.gather(options))


def report(*runs: str | Path, tiers: str | Path | None = None) -> "Report":
    """The figures that `probe-resume report` shows."""
    from probe_resume.pipeline.report.runs import report_on

    return report_on([user_path(each) for each in runs], user_path(tiers) if tiers else None)


def demo(out: str | Path, **options: Any) -> Batch:
    """Run the starter set. Without a `model`, the replies are scripted, and measure none."""
    from probe_resume.pipeline.agents.models.scripted import ScriptedServer
    from probe_resume.pipeline.demo import starter_script

    if RunOptions.gather(options, model=SCRIPTED_MODEL).model != SCRIPTED_MODEL:
        return run("starter", out, **options)
    with ScriptedServer(starter_script(), keep_requests=False) as server:
        chosen = RunOptions.gather(options, model=SCRIPTED_MODEL, base_url=server.base_url, price="0,0")
        if chosen.base_url != server.base_url or chosen.critic_model or chosen.critic_base_url:
            raise InputError("To use an endpoint or a critic's model in the demo, give --model too.")
        return commands.run("starter", user_path(out), chosen, scripted=True)
