"""Reading results.jsonl, one line at a time."""

import codecs
import logging
import math
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

from pydantic import ValidationError
from pydantic_core import from_json

from probe_resume.pipeline.core.errors import InputError
from probe_resume.pipeline.core.paths import user_path
from probe_resume.pipeline.core.records import FORMAT, Result, TrialKey

_log = logging.getLogger(__name__)
RESULTS = "results.jsonl"
MAX_LINE_BYTES = 16 * 2**20  # a real line has about a thousand
_FORMATS = range(1, FORMAT + 1)  # a result's fields have only been added to


def results_file(path: Path) -> Path:
    return path / RESULTS if path.is_dir() else path


def read_results(path: str | Path) -> Iterator[Result]:
    """The results in a run folder or a results file, which a run may still be writing."""
    return (result for result, _ in results_with_lines(results_file(user_path(path))))


def results_with_lines(file: Path) -> Iterator[tuple[Result, bytes]]:
    """A line also holds any column that the user added."""
    first_seen: dict[TrialKey, int] = {}
    for number, line in _lines(file):
        try:
            result = _parse(line)
        except _CutShort as cause:
            if line.endswith(b"\n"):
                raise InputError(f"{file}, line {number}: {cause}") from None
            _log.warning("%s, line %d: skipped, since it is only partly written.", file, number)
            return
        except ValueError as cause:
            raise InputError(f"{file}, line {number}: {cause}") from None
        earlier = first_seen.setdefault(result.key, number)
        if earlier != number:
            raise InputError(
                f"{file}, line {number}: trial {result.trial} of task {result.instance_id!r} by model "
                f"{result.model!r} is already on line {earlier}. Keep separate runs in separate files."
            )
        yield result, line


class _CutShort(ValueError):
    """The line ends inside its JSON."""


def _lines(file: Path) -> Iterator[tuple[int, bytes]]:
    # Bytes, because a line that is still being written may end inside a character.
    try:
        with file.open("rb") as stream:
            for number, line in enumerate(iter(partial(stream.readline, MAX_LINE_BYTES + 1), b""), 1):
                if len(line) > MAX_LINE_BYTES:
                    raise InputError(f"{file}, line {number}: longer than {MAX_LINE_BYTES >> 20} MB.")
                if (line := line.removeprefix(codecs.BOM_UTF8)).strip():
                    yield number, line
    except OSError as error:
        raise InputError(f"Cannot read results from {file}: {error.strerror}.") from None


def _parse(line: bytes) -> Result:
    try:
        result = Result.model_validate_json(line.rstrip())
    except ValidationError as error:
        raise _explain(line, error) from None
    if result.format not in _FORMATS:
        raise _other_format(result.format)
    if result.reward is not None and not math.isfinite(result.reward):
        raise ValueError(f"the reward is {result.reward}. It must be a number, or null.")
    amounts = [result.cost_usd, result.seconds, result.paid_twice.cost_usd]
    for claim in result.claims:
        amounts += claim.cost_usd, claim.seconds, claim.probe_cost_usd, claim.probe_seconds
    for amount in amounts:
        if amount is not None and not 0 <= amount < math.inf:
            raise ValueError(f"a cost or time is {amount}. It must be zero or more, or null if unknown.")
    if result.submitted is not None and not 0 <= result.submitted < len(result.claims):
        raise ValueError(f"submitted is {result.submitted}, which is not an index into claims.")
    return result


def _explain(line: bytes, error: ValidationError) -> ValueError:
    problem = error.errors()[0]
    if problem["type"] == "json_invalid":
        kind = _CutShort if "EOF while parsing" in problem["msg"] else ValueError
        cause = problem["msg"].replace("line 1 ", "")
        return kind(f"{cause}. Each line must be one JSON object, in UTF-8.")
    if not problem["loc"]:
        return ValueError("not a JSON object. Each line must be one result.")
    with suppress(KeyError):  # another format's fields may differ, and that is the cause to name
        if (stated := from_json(line)["format"]) not in _FORMATS:
            return _other_format(stated)
    field = ".".join(map(str, problem["loc"]))
    if problem["type"] == "missing":
        return ValueError(f"the field {field} is missing.")
    return ValueError(f"{field} is {problem['input']!r:.60}. {problem['msg']}.")


def _other_format(stated: object) -> ValueError:
    advice = " Upgrade probe-resume." if isinstance(stated, int) and stated > FORMAT else ""
    return ValueError(f"it has format {stated!r:.20}, and this version reads formats up to {FORMAT}.{advice}")
