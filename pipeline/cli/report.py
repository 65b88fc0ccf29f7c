"""The `report` and `compare` commands."""

import sys
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from probe_resume.pipeline.cli import options
from probe_resume.pipeline.core.errors import InputError
from probe_resume.pipeline.core.text import visible

if TYPE_CHECKING:
    from probe_resume.pipeline.report.arms import Relabel
    from probe_resume.pipeline.report.comparison import Comparison
    from probe_resume.pipeline.report.formats import Format
    from probe_resume.pipeline.report.pages import Place
    from probe_resume.pipeline.report.summary import Report

Markdown = Annotated[bool, Option("--markdown", help="Print Markdown.")]
Csv = Annotated[bool, Option("--csv", help="Print CSV, one row for each tier and group.")]
Model = Annotated[str | None, Option(metavar="NAME", help="The model to take, where that run holds several.")]
Html = Annotated[
    Path | None,
    Option(parser=options.path, metavar="FILE", help="Write the page here, not beside the results."),
]
TrialPages = Annotated[
    bool | None, Option(help="Write a page for each trial. By default, up to 5,000 trials get them.")
]
SingleFile = Annotated[
    bool, Option("--single-file", help="Put the trials' pages inside the page, to send it.")
]


def report(
    paths: Annotated[
        list[Path],
        Argument(parser=options.path, metavar="PATH...", help="Run folders or results.jsonl files."),
    ],
    json: options.Json = False,
    markdown: Markdown = False,
    csv: Csv = False,
    tiers: options.Tiers = None,
    by: options.By = None,
    html: Html = None,
    trial_pages: TrialPages = None,
    single_file: SingleFile = False,
) -> None:
    """Show pass rates by tier, the critic's effect and the cost, and write report.html."""
    from probe_resume.pipeline.report.pages import report_place
    from probe_resume.pipeline.report.summary import report_on

    form = _format(json=json, markdown=markdown, csv=csv)
    found = report_on(paths, _relabel(tiers), by or ())
    _deliver(found, form, report_place(paths, html), bool(html), trial_pages, single_file)


def compare(
    run_a: Annotated[
        Path,
        Argument(parser=options.path, metavar="RUN_A", help="The baseline: a run folder or results.jsonl."),
    ],
    run_b: Annotated[
        Path, Argument(parser=options.path, metavar="RUN_B", help="The run to measure against it.")
    ],
    model_a: Model = None,
    model_b: Model = None,
    json: options.Json = False,
    markdown: Markdown = False,
    csv: Csv = False,
    tiers: options.Tiers = None,
    by: options.By = None,
    html: Html = None,
    trial_pages: TrialPages = None,
    single_file: SingleFile = False,
) -> None:
    """Show paired differences between two runs and the tasks that went up and down, and write a page."""
    from probe_resume.pipeline.report.comparison import compare_runs
    from probe_resume.pipeline.report.pages import comparison_place

    form = _format(json=json, markdown=markdown, csv=csv)
    found = compare_runs(run_a, run_b, model_a, model_b, _relabel(tiers), by or ())
    _deliver(found, form, comparison_place(found, html), bool(html), trial_pages, single_file)


def _format(*, json: bool, markdown: bool, csv: bool) -> "Format":
    if json + markdown + csv > 1:
        raise InputError("Choose one of --json, --markdown and --csv.")
    return "json" if json else "markdown" if markdown else "csv" if csv else "text"


def _relabel(manifest: Path | None) -> "Relabel | None":
    if not manifest:
        return None
    from probe_resume.pipeline.tasks.manifest import relabel

    return partial(relabel, manifest)


def _deliver(
    found: "Report | Comparison",
    form: "Format",
    place: "Place",
    place_was_given: bool,
    trial_pages: bool | None,
    single_file: bool,
) -> None:
    from probe_resume.pipeline.report.formats import show
    from probe_resume.pipeline.report.pages import write_page

    # The page comes first, since a reader such as `head` may close the output early.
    try:
        write_page(found, place, trial_pages=trial_pages, single_file=single_file)
        ending = f"Wrote {place.page}"
    except OSError as error:
        problem = f"Cannot write {place.page}: {error.strerror}."
        if place_was_given:
            raise InputError(problem) from None
        ending = f"{problem} Choose another place with --html."  # read-only results still get their figures
    show(found, form)
    print(visible(ending), file=sys.stderr)
