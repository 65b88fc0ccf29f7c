"""probe-resume export"""

import sys
from pathlib import Path
from typing import Annotated

from typer import Option

from probe_resume.pipeline.cli import options
from probe_resume.pipeline.core.text import count, visible


def export(
    run: options.Run,
    out: Annotated[
        Path,
        Option(
            parser=options.path, metavar="DIR", help="Where to write. An earlier export there is replaced."
        ),
    ],
) -> None:
    """Write SWE-bench predictions and reports, ATIF trajectories, and checks that the hidden tests lack."""
    from probe_resume.pipeline.export.run import export_run

    exported = export_run(run, out)
    for group, summary in exported.summaries.items():
        label = " Scripted replies: this measures no model." if summary.scripted else ""
        totals = f"{len(summary.submitted)} submitted, {len(summary.resolved)} resolved"
        print(f"{group}: {count(len(summary.tasks), 'task')}, {totals}.{label}")
        for caution in summary.cautions():
            print(visible(f"Note: {group}: {caution}"), file=sys.stderr)
    if exported.checks:
        print(f"{count(len(exported.checks), 'check')} caught what the hidden tests missed; see checks/.")
    print(visible(f"Wrote predictions, reports and {exported.trajectories} trajectories to {out}"))
