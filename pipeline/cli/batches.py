"""The commands that fill a run folder, and `status`, which watches one."""

import json as json_module
import time
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from probe_resume.pipeline.batch.options import (
    BatchOptions,
    GradeOptions,
    RegradeOptions,
    ReviewOptions,
    RunOptions,
)
from probe_resume.pipeline.cli import options
from probe_resume.pipeline.cli.ending import finish, show_exclusions
from probe_resume.pipeline.cli.options import with_flags
from probe_resume.pipeline.core.text import brief, visible

Predictions = Annotated[str, Option(metavar="FILE|gold", help="Patches, or the reference patches.")]


@with_flags(RunOptions)
def run(tasks: options.Tasks, out: options.Out, **flags: Any) -> None:
    """Have an agent solve the tasks under a critic, then grade every claim."""
    from probe_resume.pipeline import api

    finish(api.run(tasks, out, **flags))


@with_flags(GradeOptions)
def grade(tasks: options.Tasks, predictions: Predictions, out: options.Out, **flags: Any) -> None:
    """Grade existing patches."""
    from probe_resume.pipeline import api

    finish(api.grade(tasks, predictions, out, **flags))


@with_flags(ReviewOptions)
def review(tasks: options.Tasks, predictions: Predictions, out: options.Out, **flags: Any) -> None:
    """Have the critic judge existing patches, then grade them and audit its rejections."""
    from probe_resume.pipeline import api

    finish(api.review(tasks, predictions, out, **flags))


@with_flags(BatchOptions)
def validate(tasks: options.Tasks, out: options.Out, **flags: Any) -> None:
    """Find the tasks that can be graded with no network."""
    from probe_resume.pipeline import api

    finish(api.validate(tasks, out, **flags), show_exclusions)


@with_flags(RegradeOptions)
def regrade(run: options.Run, out: options.Out, **flags: Any) -> None:
    """Grade every stored claim of a run again, with today's grader. No model is called."""
    from probe_resume.pipeline import api

    finish(api.regrade(run, out, **flags))


@with_flags(RunOptions)
def demo(
    out: Annotated[
        Path | None, Option(parser=options.path, metavar="DIR", help="Default: a new folder under ./runs.")
    ] = None,
    **flags: Any,
) -> None:
    """Run the whole pipeline on the starter set. Without --model, the replies are scripted."""
    from probe_resume.pipeline import api

    finish(api.demo(out or Path("runs", time.strftime("demo-%Y%m%d-%H%M%S")), **flags))


def status(run: options.Run, json: options.Json = False) -> None:
    """Show what each running trial is doing, and the counts, spend and errors so far."""
    from probe_resume.pipeline.batch.progress import describe, spending
    from probe_resume.pipeline.runs.status import read_status

    found = read_status(run)
    finished = sum(found.outcomes.values())
    if json:
        shown = found.model_dump(include={"active", "total", "outcomes"}) | {
            "finished": finished,
            "cost_usd": found.spent.cost_usd,
            "running": [each.figures() for each in found.running],
            "errors": [{"detail": cause, "instance_ids": ids} for cause, ids in found.errors.items()],
        }
        print(json_module.dumps(shown, indent=2))
        return
    counts = [f"{number:,} {name}" for name, number in found.outcomes.items() if number]
    figures = ", ".join([f"{finished:,} of {found.total:,} trials finished", *counts, spending(found.spent)])
    print(f"{'Running' if found.active else 'Not running'}: {figures}.")
    for each in found.running:
        print(visible(f"  {describe(each)}"))
    for cause, ids in found.errors.items():
        more = f" and {len(ids) - 1:,} more" if len(ids) > 1 else ""
        print(visible(f"Error in {ids[0]}{more}: {brief(cause)}"))
