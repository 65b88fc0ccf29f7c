"""What a task says about itself: its tier, its repository and its labels.

These reach results and manifests, which users publish, so nothing here may come from the answer.
"""

import re
import unicodedata
from collections.abc import Mapping, Set
from contextlib import suppress
from datetime import UTC, date, datetime
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, StringConstraints

from probe_resume.pipeline.tasks.columns import Word, is_blank, structure
from probe_resume.pipeline.tasks.files import Row, by_column
from probe_resume.pipeline.tasks.loaded import UNTIERED

MAX_LABEL_CHARS = 60

_DURATION = re.compile(r"(\d{1,6}(?:\.\d{1,6})?) ?(m(?:in(?:ute)?s?)?|h(?:(?:ou)?rs?)?|d(?:ays?)?)(?![a-z])")
_MINUTES = {"m": 1, "h": 60, "d": 24 * 60}
# A row's other columns may hold anything, the answer included.
_ROW_LABELS = {
    "difficulty": "difficulty",
    "category": "category",
    "repo_language": "language",
    "language": "language",
    "version": "version",
}
# Keys of Harbor's [metadata] that tell of the answer, or of a person.
_NO_LABEL = re.compile(r"solution|answer|hint|explanation|patch|commit|test|flag|secret|author|mail|url|repo")
_OWNER_AND_NAME = re.compile(r"(?:^|[/:])([\w.-]+/[\w.-]+?)(?:\.git)?/?$")


def _usual_case(tier: str) -> str:
    """Easy and easy are one tier. Other names keep their case."""
    return tier.lower() if tier.lower() in ("easy", "medium", "hard", UNTIERED) else tier


def _label_text(cell: object) -> str:
    """An accent can be spelt in two ways, which would make two groups."""
    return unicodedata.normalize("NFC", str(cell).strip())


Tier = Annotated[Word, AfterValidator(_usual_case)]
_Label = Annotated[
    str,
    StringConstraints(max_length=MAX_LABEL_CHARS, pattern=r"^.*$"),
    BeforeValidator(lambda cell: _label_text(cell) if isinstance(cell, str | int) else cell),
]
Labels = dict[_Label, _Label]


def tier_of(tier: str | None, difficulty: str | None) -> str:
    """Under 15 minutes is easy, up to an hour is medium, and longer is hard. Other words name a tier."""
    if tier:
        return _usual_case(tier)
    words = " ".join((difficulty or UNTIERED).lower().split())
    if not _DURATION.search(words):
        return words
    longest = max(map(_minutes, re.split(r"[-/\N{EN DASH}]| to | or ", words)))
    if words.startswith(("<", "under", "less")):
        longest -= 0.5
    elif words.startswith((">", "over", "more")):
        longest += 0.5
    return "easy" if longest < 15 else "medium" if longest <= 60 else "hard"


def _minutes(duration: str) -> float:
    return sum(float(count) * _MINUTES[unit[0]] for count, unit in _DURATION.findall(duration))


def is_label(cell: object) -> bool:
    if is_blank(cell) or not isinstance(cell, str | int | float | date):
        return False
    return len(text := str(cell).strip()) <= MAX_LABEL_CHARS and "\n" not in text


def row_labels(row: Row) -> Labels:
    columns = by_column(row)
    labels = {
        name: columns.get(column) for column, name in _ROW_LABELS.items() if is_label(columns.get(column))
    }
    labels |= _date_labels(str(columns.get("created_at") or "").strip())
    with suppress(ValueError):  # some sets have a column of that name for their issues' labels
        if isinstance(own := structure(columns.get("labels")), dict):
            labels |= by_column({str(name): cell for name, cell in own.items()})
    return _as_text(labels)


def metadata_labels(metadata: Mapping[str, object]) -> Labels:
    return _as_text({name: cell for name, cell in by_column(metadata).items() if not _NO_LABEL.search(name)})


def metadata_repo(metadata: Mapping[str, object]) -> str | None:
    """OWNER/NAME, also from a URL, which as a whole may hold a token."""
    named = (str(metadata.get(key)) for key in ("repo", "repository", "repo_url", "repository_url"))
    return next((found[1] for text in named if (found := _OWNER_AND_NAME.search(text[-200:]))), None)


def _as_text(cells: Mapping[str, object]) -> Labels:
    return {name: _label_text(cell) for name, cell in cells.items() if is_label(name) and is_label(cell)}


def _date_labels(text: str) -> dict[str, object]:
    """Only what the text settles: 01/02/2024 has a year and no date."""
    days: set[date] = set()
    with suppress(ValueError, OverflowError):
        if re.fullmatch(r"\d{12,13}", text):  # pandas writes milliseconds
            days = {datetime.fromtimestamp(int(text) / 1000, UTC).date()}
        elif re.match(r"\d{4}[-/.]\d\d[-/.]\d\d", text):
            days = {date(int(text[:4]), int(text[5:7]), int(text[8:10]))}
        elif is_label(text):
            from dateutil.parser import parse

            readings = ((False, datetime(1, 1, 1)), (True, datetime(2, 3, 3)))  # a missing part differs too
            days = {
                parse(text, default=gaps, dayfirst=first, ignoretz=True).date() for first, gaps in readings
            }
    found: dict[str, Set[object]] = {"date": days, "year": {day.year for day in days}}
    return {name: next(iter(values)) for name, values in found.items() if len(values) == 1}
