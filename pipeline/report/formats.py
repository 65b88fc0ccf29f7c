"""Reports and comparisons as JSON, Markdown and CSV."""

import csv
import io
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, fields

from probe_resume.pipeline.core.records import FORMAT
from probe_resume.pipeline.report.bootstrap import Estimate
from probe_resume.pipeline.report.comparison import Comparison
from probe_resume.pipeline.report.figures import SCRIPTED, visible
from probe_resume.pipeline.report.summary import Report, Summary
from probe_resume.pipeline.report.tables import Section

Cell = str | float | bool | None

# What starts markup, a link or a formula. A bracket that opens an interval, and an underscore
# between letters, start nothing.
_MARKDOWN = re.compile(r"[\\`*<>|&~$@#!]|\](?=[(\[:])|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.")


def report_json(report: Report) -> str:
    """One model's figures also stand at the top level. With several, those fields are null."""
    models = {name: asdict(summary) for name, summary in report.models.items()}
    if len(models) == 1:
        (top,) = models.values()
    else:
        top = dict.fromkeys(field.name for field in fields(Summary)) | {"notes": [SCRIPTED] * report.scripted}
    whole = {"scripted": report.scripted, "notes": top["notes"] + report.notes, "models": models}
    return json.dumps({"format": FORMAT} | top | whole, indent=2) + "\n"


def comparison_json(comparison: Comparison) -> str:
    return json.dumps({"format": FORMAT} | asdict(comparison), indent=2) + "\n"


def report_csv(report: Report) -> str:
    return _csv(
        {
            "model": model,
            "scripted": summary.scripted,
            "scope": scope,
            "tier": tier,
            "tasks": rates.tasks,
            "trials": rates.trials,
            "errors": rates.errors,
            "excluded_tasks": sum(rates.excluded_tasks.values()),
            **_interval("first_claim", rates.first_claim),
            **_interval("submitted", rates.submitted),
            **_interval("gain", rates.gain),
            **_interval("patch_only", rates.patch_only or Estimate()),
            "submitted_if_errors_failed": rates.submitted_if_errors_failed,
            "cost_usd_per_trial": rates.cost_usd.per_trial,
            "cost_usd_per_resolved": rates.cost_usd.per_resolved,
            "seconds_per_trial": rates.seconds.per_trial,
            "seconds_per_resolved": rates.seconds.per_resolved,
            "notes": " ".join([*summary.notes, *report.notes, *rates.notes]),
        }
        for model, summary in report.models.items()
        for scope, tiers in (("tier", summary.tiers), ("overall", {"": summary.overall}))
        for tier, rates in tiers.items()
    )


def comparison_csv(comparison: Comparison) -> str:
    return _csv(
        {
            "model_a": comparison.a.model,
            "model_b": comparison.b.model,
            "scripted": comparison.a.scripted or comparison.b.scripted,
            "scope": scope,
            "tier": tier,
            "tasks": row.tasks,
            "first_claim_a": row.first_claim.a,
            "first_claim_b": row.first_claim.b,
            **_interval("first_claim_difference", row.first_claim.difference),
            "submitted_a": row.submitted.a,
            "submitted_b": row.submitted.b,
            **_interval("submitted_difference", row.submitted.difference),
            "cost_usd_a": row.cost_usd_a,
            "cost_usd_b": row.cost_usd_b,
            "notes": " ".join([*comparison.notes, *row.notes]),
        }
        for scope, tiers in (("tier", comparison.tiers), ("overall", {"": comparison.overall}))
        for tier, row in tiers.items()
    )


def markdown(sections: Iterable[Section]) -> str:
    blocks = []
    for section in sections:
        blocks += [f"## {_literal(section.title)}", *(f"> {_literal(note)}" for note in section.notes)]
        for table in section.tables:
            rule = "|" + "".join(":--|" if n in table.words else "--:|" for n in range(len(table.header)))
            blocks += [f"### {table.title}", "\n".join([_row(table.header), rule, *map(_row, table.rows)])]
            if table.notes:
                blocks.append("\n".join(f"- {_literal(note)}" for note in table.notes))
    return "\n\n".join(blocks) + "\n"


def _row(cells: Sequence[str]) -> str:
    return f"| {' | '.join(map(_literal, cells))} |"


def _literal(text: str) -> str:
    return _MARKDOWN.sub(r"\\\g<0>", visible(text))


def _interval(name: str, estimate: Estimate) -> dict[str, Cell]:
    return {name: estimate.rate, f"{name}_low": estimate.low, f"{name}_high": estimate.high}


def _csv(rows: Iterable[Mapping[str, Cell]]) -> str:
    text = io.StringIO()
    # Quoted text stays one cell where a spreadsheet also splits at semicolons.
    writer = csv.writer(text, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
    for number, row in enumerate(rows):
        if not number:
            writer.writerow(row)
        writer.writerow(_inert(cell) if isinstance(cell, str) else cell for cell in row.values())
    return text.getvalue()


def _inert(text: str) -> str:
    """A spreadsheet runs a cell that starts like a formula, unless an apostrophe comes first."""
    text = visible(text)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
