"""The `probe-resume` command."""

import functools
import io
import logging
import sys
from collections.abc import Callable
from typing import Annotated, Any

from typer import Exit, Option, Typer

from probe_resume import __version__
from probe_resume.pipeline.cli.batches import demo, grade, regrade, review, run, status, validate
from probe_resume.pipeline.cli.export import export
from probe_resume.pipeline.cli.machine import clean, doctor, prepare
from probe_resume.pipeline.cli.make_task import make_task, mine
from probe_resume.pipeline.cli.options import add_parameters
from probe_resume.pipeline.cli.report import compare, report
from probe_resume.pipeline.cli.shell import shell
from probe_resume.pipeline.cli.study import prompts, study
from probe_resume.pipeline.cli.tasks import tasks
from probe_resume.pipeline.cli.tiers import tiers
from probe_resume.pipeline.core.errors import HarnessFault, InputError
from probe_resume.pipeline.core.text import visible

COMMANDS: tuple[Callable[..., None], ...] = (
    demo,
    doctor,
    tasks,
    prepare,
    validate,
    run,
    grade,
    review,
    regrade,
    status,
    shell,
    report,
    compare,
    study,
    prompts,
    export,
    tiers,
    mine,
    make_task,
    clean,
)
Verbose = Annotated[bool | None, Option("--verbose", "-v", help="Say each step, and show tracebacks.")]
_log = logging.getLogger("probe_resume")

app = Typer(
    help="Batch-evaluate code agents with a critic that probes disposable forks. Start with `demo`.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,  # they would print local variables, keys among them
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)


class _ToStandardError(logging.Handler):
    """Looks the stream up each time, since the progress display takes it over while it is drawn."""

    def emit(self, record: logging.LogRecord) -> None:
        print("\n".join(map(visible, self.format(record).split("\n"))), file=sys.stderr)


def _with_verbose(command: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(command)
    def verbosely(verbose: bool | None, **given: Any) -> None:
        _before_any_command(verbose=verbose)
        command(**given)

    return add_parameters(verbosely, {"verbose": Verbose})


def _show_version(asked: bool) -> None:
    if asked:
        print(f"probe-resume {__version__}")
        raise Exit


@app.callback()
def _before_any_command(
    _: Annotated[bool, Option("--version", callback=_show_version, help="Show the version.")] = False,
    verbose: Verbose = None,
) -> None:
    if verbose:
        _log.setLevel(logging.DEBUG)


for each in COMMANDS:
    app.command()(_with_verbose(each))


def main() -> None:
    _log.addHandler(_ToStandardError())
    _log.setLevel(logging.INFO)
    _log.propagate = False
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Ids can hold what the locale cannot show. By line, a closed pipe is met where Typer handles it.
        sys.stdout.reconfigure(errors="backslashreplace", line_buffering=True)
    try:
        app(prog_name="probe-resume")
    except (InputError, HarnessFault, OSError) as problem:
        _log.error("Error: %s", problem, exc_info=_log.isEnabledFor(logging.DEBUG))
        sys.exit(2 if isinstance(problem, InputError | PermissionError) else 1)
