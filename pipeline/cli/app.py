"""The `probe-resume` command."""

import functools
import gc
import io
import logging
import sys
from collections.abc import Callable, Iterator, Mapping
from importlib import import_module
from typing import Annotated, Any

from typer import Exit, Option, Typer
from typer.core import TyperGroup
from typer.main import get_command

from probe_resume import __version__
from probe_resume.pipeline.cli.options import add_parameters
from probe_resume.pipeline.core.errors import HarnessFault, InputError
from probe_resume.pipeline.core.text import visible

# Each command, and the module in this folder that has a function of its name.
COMMANDS = {
    "demo": "batches",
    "doctor": "machine",
    "tasks": "tasks",
    "prepare": "machine",
    "validate": "batches",
    "run": "batches",
    "grade": "batches",
    "review": "batches",
    "regrade": "batches",
    "status": "batches",
    "shell": "shell",
    "report": "report",
    "compare": "report",
    "study": "study",
    "prompts": "study",
    "export": "export",
    "tiers": "tiers",
    "mine": "make_task",
    "make-task": "make_task",
    "clean": "machine",
}
Verbose = Annotated[bool | None, Option("--verbose", "-v", help="Say each step, and show tracebacks.")]
_log = logging.getLogger("probe_resume")


class _CommandsOnDemand(Mapping[str, Any]):
    """Imports a command when it is looked up, so that none waits for the options of all the others."""

    def __getitem__(self, name: str) -> Any:
        module = import_module(f"{__package__}.{COMMANDS[name]}")
        alone = Typer(add_completion=False, rich_markup_mode=None)
        alone.command(name)(_with_verbose(getattr(module, name.replace("-", "_"))))
        return get_command(alone)

    def __iter__(self) -> Iterator[str]:
        return iter(COMMANDS)

    def __len__(self) -> int:
        return len(COMMANDS)


class _Group(TyperGroup):
    def __init__(self, **settings: Any) -> None:
        settings["commands"] = _CommandsOnDemand()
        super().__init__(**settings)

    def list_commands(self, ctx: object) -> list[str]:
        return list(COMMANDS)


app = Typer(
    cls=_Group,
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


def main() -> None:
    # Imports and results are many lasting objects, which the default would scan again and again.
    gc.set_threshold(50_000)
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
    finally:
        gc.freeze()  # a last collection would only delay the exit
