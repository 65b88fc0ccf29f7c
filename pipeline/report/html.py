"""report.html: one file that needs no network."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from probe_resume.pipeline.report import charts, tables
from probe_resume.pipeline.report.figures import visible
from probe_resume.pipeline.report.rates import mean_if_known
from probe_resume.pipeline.report.rendering import write_page
from probe_resume.pipeline.report.summary import Report, summarize
from probe_resume.pipeline.report.trial_pages import TrialPages
from probe_resume.pipeline.report.trials import Trial, grouped
from probe_resume.pipeline.runs.results import read_results

MAX_TRIAL_PAGES = 5000


class TaskRow(NamedTuple):
    """Stored in the page as a JSON list, which templates/tasks.js reads in this order."""

    task: str
    model: str
    tier: str
    scored: int
    first_resolved: int
    resolved: int
    cost_usd: float | None
    seconds: float | None
    remark: str
    trials: list[tuple[int, str, str | None]]  # number, what happened, address of its page


def write_html(
    folder: Path, report: Report | None = None, *, page: Path | None = None, trial_pages: bool | None = None
) -> Path:
    """Write a run folder's report.html, or `page`, and return its path.

    Pass the report if it is at hand, to save reading the results again. Trials get pages of their own
    unless there are more than MAX_TRIAL_PAGES; `trial_pages` overrides that.
    """
    report = report or summarize(read_results(folder))
    page = page or folder / "report.html"
    if trial_pages is None:
        trial_pages = sum(bool(t.folder) for arm in report.trials.values() for t in arm) <= MAX_TRIAL_PAGES
    pages = TrialPages(page, folder)
    rows = list(_task_rows(report, pages.link if trial_pages else lambda _: None))
    write_page(
        page, "report.html", report=report, rows=rows, trial_pages=trial_pages, tables=tables, charts=charts
    )
    if trial_pages:
        pages.remove_stale()
    return page


def _task_rows(report: Report, link: Callable[[Trial], str | None]) -> Iterator[TaskRow]:
    for name, summary in report.models.items():
        model = visible(tables.labelled(name, summary.scripted))
        for task, trials in sorted(grouped(report.trials[name], lambda trial: trial.task).items()):
            trials.sort(key=lambda trial: trial.number)
            scored = [trial for trial in trials if trial.scored]
            cost = mean_if_known([trial.cost_usd for trial in scored])
            seconds = mean_if_known([trial.seconds for trial in scored])
            yield TaskRow(
                task=visible(task),
                model=model,
                tier=visible(trials[0].tier),
                scored=len(scored),
                first_resolved=sum(trial.first_resolved for trial in scored),
                resolved=sum(trial.resolved for trial in scored),
                cost_usd=cost and float(f"{cost:.6g}"),
                seconds=seconds and round(seconds, 2),
                remark=visible("; ".join(sorted(set(filter(None, map(_remark, trials)))))[:300]),
                trials=[(trial.number, _story(trial), link(trial)) for trial in trials],
            )


def _story(trial: Trial) -> str:
    if not trial.scored or trial.first_resolved == trial.resolved:
        return trial.outcome
    return "rescued" if trial.resolved else "lost"


def _remark(trial: Trial) -> str | None:
    if not trial.scored:
        return ": ".join(filter(None, (trial.reason, trial.detail)))
    if trial.patch_resolved not in (None, trial.resolved):
        return "patch alone differs"
    return trial.reason
