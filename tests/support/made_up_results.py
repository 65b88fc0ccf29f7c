"""Result rows with only the fields that `report` needs."""

from probe_resume.pipeline.core.records import Result
from probe_resume.pipeline.report.formats import as_data
from probe_resume.pipeline.report.summary import summarize

VERDICTS = {"a": "accept", "r": "reject", "n": "none"}


def row(task, claims="a+", trial=0, **fields):
    """`claims` such as "r- a+": rejected and failing, then accepted and passing."""
    return {
        "format": 1,
        "instance_id": str(task),
        "model": "m",
        "trial": trial,
        "tier": "medium",
        "outcome": "resolved" if claims.endswith("+") else "unresolved",
        "reason": None,
        "cost_usd": 0.02,
        "seconds": 40.0,
        "claims": [{"verdict": VERDICTS[c[0]], "resolved": c[1] == "+"} for c in claims.split()],
        **fields,
    }


def paper_rows():
    """The paper's counts. It does not say which task each trial belongs to, so like trials share tasks."""
    counts = {"a+": 222, "r+ a+": 57, "r+ a-": 3, "r- a+": 43, "r- r-": 60, "a-": 33, "": 27}
    stories = [claims for claims, times in counts.items() for _ in range(times)]
    return [row(index // 5, claims, index % 5) for index, claims in enumerate(stories)]


def report_from(rows):
    return summarize(map(Result.model_validate, rows))


def figures(rows):
    return as_data(report_from(rows))
