"""The `report` command."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from probe_resume.pipeline.cli import options
from probe_resume.pipeline.core.errors import InputError

Markdown = Annotated[bool, Option("--markdown", help="Print Markdown.")]
Csv = Annotated[bool, Option("--csv", help="Print CSV, one row for each tier.")]


def report(
    paths: Annotated[
        list[Path],
        Argument(parser=options.path, metavar="PATH...", help="Run folders or results.jsonl files."),
    ],
    json: options.Json = False,
    markdown: Markdown = False,
    csv: Csv = False,
    tiers: options.Tiers = None,
    html: Annotated[
        Path | None,
        Option(
            parser=options.path,
            metavar="FILE",
            help="Write the page here, not beside the first PATH's results.",
        ),
    ] = None,
    trial_pages: Annotated[
        bool | None, Option(help="Write a page for each trial. By default, up to 5,000 trials get them.")
    ] = None,
) -> None:
    """Show pass rates by tier, the critic's effect and the cost, and write report.html."""
    from probe_resume.pipeline.report import formats
    from probe_resume.pipeline.report.figures import visible
    from probe_resume.pipeline.report.html import write_html
    from probe_resume.pipeline.report.runs import report_on
    from probe_resume.pipeline.report.tables import report_sections
    from probe_resume.pipeline.runs.results import results_file

    require_one_format(json, markdown, csv)
    if html and html.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"--html needs a file name that ends in .html, not {html}.")
    found = report_on(paths, tiers)

    # The page comes first, since a reader such as `head` may close the output early.
    folder = results_file(paths[0]).parent
    try:
        ending = f"Wrote {write_html(folder, found, page=html, trial_pages=trial_pages)}"
    except OSError as error:
        problem = f"Cannot write {html or folder / 'report.html'}: {error.strerror}."
        if html:
            raise InputError(visible(problem)) from None
        ending = f"{problem} Choose another place with --html."  # read-only results still get their figures

    if json:
        sys.stdout.write(formats.report_json(found))
    elif csv:
        sys.stdout.write(formats.report_csv(found))
    elif markdown:
        sys.stdout.write(formats.markdown(report_sections(found)))
    else:
        from probe_resume.pipeline.report.terminal import print_report

        print_report(found)
    print(visible(ending), file=sys.stderr)


def require_one_format(*chosen: bool) -> None:
    if sum(chosen) > 1:
        raise InputError("Choose one of --json, --markdown and --csv.")
