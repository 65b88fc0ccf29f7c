"""The `probe-resume` command."""

import gc
import io
import sys
from typing import Annotated

from typer import Exit, Option, Typer

from probe_resume import __version__
from probe_resume.pipeline.cli.batches import demo, grade, run, validate
from probe_resume.pipeline.cli.clean import clean
from probe_resume.pipeline.cli.compare import compare
from probe_resume.pipeline.cli.doctor import doctor
from probe_resume.pipeline.cli.export import export
from probe_resume.pipeline.cli.make_task import make_task
from probe_resume.pipeline.cli.prepare import prepare
from probe_resume.pipeline.cli.report import report
from probe_resume.pipeline.cli.study import study
from probe_resume.pipeline.cli.tasks import tasks
from probe_resume.pipeline.cli.tiers import tiers
from probe_resume.pipeline.core.errors import HarnessFault, InputError

app = Typer(
    help="Batch-evaluate code agents with a critic that probes disposable forks. Start with `demo`.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,  # they would print local variables, keys among them
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
for command in (
    demo,
    doctor,
    prepare,
    validate,
    run,
    grade,
    tasks,
    make_task,
    report,
    compare,
    study,
    tiers,
    export,
    clean,
):
    app.command()(command)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"probe-resume {__version__}")
        raise Exit


@app.callback()
def _before_any_command(
    _: Annotated[bool, Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    pass


def main() -> None:
    gc.set_threshold(20_000)  # imports make many lasting objects, and the default would scan them often
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Ids can hold what the locale cannot show. By line, a closed pipe is met where Typer handles it.
        sys.stdout.reconfigure(errors="backslashreplace", line_buffering=True)
    try:
        app(prog_name="probe-resume")
    except (InputError, HarnessFault, OSError) as problem:
        from probe_resume.pipeline.report.figures import visible

        print("\n".join(map(visible, f"Error: {problem}".split("\n"))), file=sys.stderr)
        sys.exit(2 if isinstance(problem, InputError | PermissionError) else 1)
    finally:
        gc.freeze()  # a last collection would only delay the exit
