"""Where the marks of each chart go, as fractions of its axes. templates/charts.html draws them."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import floor, log10

from probe_resume.pipeline.report.bootstrap import Estimate
from probe_resume.pipeline.report.figures import dollars, rate_with_interval
from probe_resume.pipeline.report.summary import Report, Summary


@dataclass(frozen=True)
class Mark:
    x: float
    rate: Estimate
    label: str  # drawn beside it
    meaning: str  # read aloud, and shown on hover


@dataclass(frozen=True)
class Plot:
    """Pass rate against something else."""

    title: str
    x_title: str
    ticks: Sequence[tuple[float, str]]
    marks: Sequence[Mark]
    joined: bool
    key: str = ""


def round_plot(summary: Summary) -> Plot | None:
    caps = summary.round_caps
    if not caps:
        return None
    ticks = [((row.cap - 0.5) / len(caps), str(row.cap)) for row in caps]
    marks = [
        Mark(x, row.submitted, "", f"Cap {row.cap}: {rate_with_interval(row.submitted)}")
        for (x, _), row in zip(ticks, caps, strict=True)
    ]
    return Plot("Pass rate by round", "Round cap", ticks, marks, joined=True)


def cost_plot(summary: Summary) -> Plot | None:
    """By round cap where each cap's cost is known, else by tier."""
    caps = summary.round_caps
    if len(caps) > 1 and all(row.cost_usd for row in caps):
        points = [(f"cap {row.cap}", row.cost_usd, row.submitted) for row in caps]
        return _against_cost(points, by_cap=True)
    return _against_cost([(name, r.cost_usd.per_trial, r.submitted) for name, r in summary.tiers.items()])


def models_plot(report: Report) -> Plot | None:
    return _against_cost(
        [
            (summary.label(name), summary.overall.cost_usd.per_trial, summary.overall.submitted)
            for name, summary in report.models.items()
        ]
    )


def _against_cost(points: Sequence[tuple[str, float | None, Estimate]], by_cap: bool = False) -> Plot | None:
    priced = [(name, cost, rate) for name, cost, rate in points if cost is not None]
    most = max((cost for _, cost, _ in priced), default=0)
    if most < 1e-9:
        return None
    unit = 10.0 ** floor(log10(most / 4))
    step = next(unit * factor for factor in (1, 2, 2.5, 5, 10, 20) if 4 * unit * factor > most * 1.02)
    marks: list[Mark] = []
    for number, (name, cost, rate) in enumerate(priced, 1):
        x = cost / (4 * step)
        crowded = by_cap and any(mark.label and abs(mark.x - x) < 0.04 for mark in marks)
        meaning = f"{name}: {dollars(cost)} a trial, {rate_with_interval(rate)}"
        marks.append(Mark(x, rate, "" if crowded else str(number), meaning))
    key = "Numbers are round caps."
    if not by_cap:
        key = ", ".join(f"{number}: {name}" for number, (name, _, _) in enumerate(priced, 1)) + "."
        if len(priced) < len(points):
            key += " Those of unknown cost are left out."
    ticks = [(index / 4, f"${index * step:g}") for index in range(5)]
    return Plot("Cost against pass rate", "Cost a trial", ticks, marks, joined=by_cap, key=key)
