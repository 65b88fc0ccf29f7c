"""What a batch command says when it ends, and its exit status."""

import sys
from collections import Counter
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from threading import Timer

from typer import Exit

from probe_resume.pipeline.batch.execution import Batch, Interrupted
from probe_resume.pipeline.batch.run_folder import GRADABLE_TASKS, TASK_MANIFEST
from probe_resume.pipeline.cli.report import report
from probe_resume.pipeline.core.errors import CapReached
from probe_resume.pipeline.report.figures import count, visible
from probe_resume.pipeline.runs.results import read_results

_SECONDS_TO_GET_GOING = 0.5
_CAUSES_SHOWN = 3
_INTERRUPTED = 130  # as shells report Ctrl-C


def finish(batch: Batch, show: Callable[[Path], None]) -> None:
    """A stopped batch shows no rates: the trials that end first are not a fair sample."""
    if batch.stopped:
        done, left = count(batch.outcomes.total(), "trial"), count(batch.pending, "trial")
        _say(f"Stopped. {batch.stopped}")
        change = " with a higher --max-cost" if isinstance(batch.stopped, CapReached) else ""
        _say(f"Finished: {done}. Left: {left}. The same command continues the batch{change}.")
        raise Exit(_INTERRUPTED if isinstance(batch.stopped, Interrupted) else 1)
    show(batch.folder)
    if errors := batch.outcomes["error"]:
        _say(f"{count(errors, 'trial')} ended in an error, which the same command tries again:")
        causes = Counter(each.detail or "" for each in read_results(batch.folder) if each.outcome == "error")
        for cause, times in causes.most_common(_CAUSES_SHOWN):
            _say(f"  {times} x {' '.join(cause.split())[:600]}")
        raise Exit(1)


def finish_with_rates(carry_out: Callable[[], Batch]) -> None:
    loader = Timer(_SECONDS_TO_GET_GOING, _load_reporting)  # while the batch waits for its sandboxes
    loader.start()
    try:
        batch = carry_out()
    finally:
        loader.cancel()
    finish(batch, lambda folder: report([folder]))


def _load_reporting() -> None:
    for module in ("report.html", "report.runs", "report.terminal"):
        import_module(f"probe_resume.pipeline.{module}")
    import_module("probe_resume.pipeline.report.rendering").compile_templates()


def show_exclusions(folder: Path) -> None:
    results = sorted(read_results(folder), key=lambda result: result.instance_id)
    for result in results:
        if result.outcome == "excluded":
            print(visible(f"{result.instance_id}: excluded ({result.reason}). {result.detail}"))
    gradable = sum(result.outcome == "resolved" for result in results)
    print(f"Gradable offline: {gradable} of {count(len(results), 'task')}.")
    _say(f"Wrote {folder / GRADABLE_TASKS}, which `run` accepts and which holds the answers,")
    _say(f"and {folder / TASK_MANIFEST}, with ids, tiers and exclusions.")


def _say(text: str) -> None:
    print(visible(text), file=sys.stderr)
