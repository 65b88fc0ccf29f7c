"""The `study` command."""

import json as json_module
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

from probe_resume.pipeline.cli import options
from probe_resume.pipeline.cli.batch_options import METHOD, MODELS, TASKS, with_flags
from probe_resume.pipeline.core.errors import BatchStopped

_ERRORS_SHOWN = 3


def _flag(kind: Any, metavar: str, text: str) -> Any:
    return Annotated[kind | None, Option(metavar=metavar, help=text, show_default=False)]


_STUDY = {
    "critic": _flag(
        list[str],
        "NAME",
        "act+s0, act, read, traj, traj:ledger, traj:checklist or tests; repeatable. Default: the run's.",
    ),
    "check": METHOD["check"],
    "continuations": _flag(
        int,
        "N",
        "Also rank unfinished states, paying for N continuations of the actor from each. Default: 0.",
    ),
    "max_cost": _flag(float, "DOLLARS", "Pause once the studies of this run have spent this much."),
    "base_url": _flag(str, "URL", "The run's endpoint. Needed unless it is the default or on this machine."),
    "critic_model": _flag(str, "NAME", "Default: the run's critic."),
    "critic_base_url": _flag(str, "URL", "Default: that of the run's critic."),
    **{name: MODELS[name] for name in ("critic_api", "critic_key_variable", "critic_price")},
    "tasks": _flag(str, "TASKS", "The run's tasks, if they have moved."),
    **TASKS,
    "backend": options.Backend,
    "cache": options.Cache,
}


@with_flags(_STUDY)
def study(
    run: Annotated[Path, Argument(parser=options.path, metavar="RUN", help="A folder made by `run`.")],
    json: options.Json = False,
    **flags: Any,
) -> None:
    """Judge critics on a finished run, without paying for its actor again."""
    from probe_resume.pipeline.batch.execution import Interrupted
    from probe_resume.pipeline.core.records import FORMAT
    from probe_resume.pipeline.report.figures import count, visible
    from probe_resume.pipeline.report.terminal import print_sections
    from probe_resume.pipeline.study.command import study_run
    from probe_resume.pipeline.study.plan import StudyOptions
    from probe_resume.pipeline.study.tables import study_section

    try:
        found = study_run(run, StudyOptions.gather(flags))
    except BatchStopped as stop:
        print(visible(f"Stopped. {stop} The same command continues the study."), file=sys.stderr)
        raise Exit(130 if isinstance(stop, Interrupted) else 1) from None
    if json:
        print(json_module.dumps({"format": FORMAT} | asdict(found), indent=2))
    else:
        print_sections([study_section(found)])
    if found.errors:
        failed = count(len(found.errors), "trial")
        print(f"{failed} ended in an error, which the same command tries again:", file=sys.stderr)
        for trial, cause in list(found.errors.items())[:_ERRORS_SHOWN]:
            print(visible(f"  {trial}: {' '.join(cause.split())[:600]}"), file=sys.stderr)
        raise Exit(1)
