"""The `prepare` command."""

from typing import Any

from typer import Exit

from probe_resume.pipeline.cli import options
from probe_resume.pipeline.cli.batch_options import METHOD, SANDBOX, TASKS, with_flags


@with_flags(TASKS, {"agent": METHOD["agent"]}, SANDBOX)
def prepare(tasks: options.Tasks, **flags: Any) -> None:
    """Build and cache every environment. After this, only the model needs a network."""
    from probe_resume.pipeline.agents.choose_actor import prepare_agent
    from probe_resume.pipeline.batch.options import PrepareOptions
    from probe_resume.pipeline.batch.preparing import prepare_all
    from probe_resume.pipeline.core.errors import Ungradable
    from probe_resume.pipeline.report.figures import count, visible
    from probe_resume.pipeline.tasks.load import load_tasks

    chosen = PrepareOptions.gather(flags)
    loaded = load_tasks(tasks, chosen.only)
    prepare_agent(chosen.agent, chosen.cache, {"TASKS": options.path(tasks)})
    problems = prepare_all(loaded, chosen)
    for name, problem in problems.items():
        kind = "excluded" if isinstance(problem, Ungradable) else "error"
        print(visible(f"{name}: {kind}: {' '.join(str(problem).split())}"))
    print(
        visible(f"Prepared {len(loaded) - len(problems)} of {count(len(loaded), 'task')} in {chosen.cache}")
    )
    if not all(isinstance(problem, Ungradable) for problem in problems.values()):
        raise Exit(1)
