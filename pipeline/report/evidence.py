"""What one trial left in its folder, cut to a size that a page can hold."""

from dataclasses import dataclass
from pathlib import Path

from pydantic import ValidationError

from probe_resume.pipeline.core.records import Event, Grade
from probe_resume.pipeline.report.trials import Claim, Trial

TEXT_LIMIT = 20_000  # characters of one message or output
FILE_LIMIT = 200_000  # bytes of one diff or log
TRANSCRIPT_LIMIT = 20_000_000  # bytes


@dataclass(frozen=True)
class Tested:
    grade: Grade | None
    log: str | None


@dataclass(frozen=True)
class ClaimEvidence:
    number: int
    claim: Claim
    submitted: bool
    patch: str | None
    tested: Tested
    patch_alone: Tested | None  # where it was judged unlike the submitted state


@dataclass(frozen=True)
class Timeline:
    steps: list[Event | ClaimEvidence]
    notes: list[str]


def trial_files(run: Path, folder: str | None) -> dict[str, Path]:
    """The trial's files by name. A results file can name any path, so only those inside the run count."""
    if not folder:
        return {}
    try:
        root = run.resolve()
        place = (root / folder).resolve()
        if not place.is_relative_to(root):
            return {}
        return {file.name: file for file in place.iterdir() if file.is_file() and not file.is_symlink()}
    except (OSError, ValueError, RuntimeError):  # missing, too long, holding a NUL, or a loop of links
        return {}


def timeline(trial: Trial, files: dict[str, Path]) -> Timeline:
    """Events in order, with each claim's diff and test results after the event that made it."""
    events, notes = _events(files.get("transcript.jsonl"))
    claims = (_claim(trial, number, files) for number in range(1, len(trial.claims) + 1))
    steps: list[Event | ClaimEvidence] = []
    for event in events:
        steps.append(event)
        if event.kind == "claim" and (claim := next(claims, None)):
            steps.append(claim)
    return Timeline([*steps, *claims], notes)


def clipped(text: str) -> str:
    half = TEXT_LIMIT // 2
    if len(text) <= TEXT_LIMIT:
        return text
    return f"{text[:half]}\n[{len(text) - TEXT_LIMIT:,} characters left out of this page]\n{text[-half:]}"


def _events(file: Path | None) -> tuple[list[Event], list[str]]:
    if file is None:
        return [], []
    with file.open("rb") as stream:
        lines = stream.read(TRANSCRIPT_LIMIT).splitlines()
        cut = bool(stream.read(1))
    events, broken = [], 0
    for line in filter(bytes.strip, lines[:-1] if cut else lines):
        try:
            events.append(Event.model_validate_json(line))
        except ValidationError:
            broken += 1
    notes = [f"Lines of transcript.jsonl that could not be read: {broken:,}."] if broken else []
    if cut:
        notes.append("The transcript is too long to show whole. The rest is in transcript.jsonl.")
    return events, notes


def _claim(trial: Trial, number: int, files: dict[str, Path]) -> ClaimEvidence:
    submitted = len(trial.claims) - 1 if trial.submitted is None else trial.submitted
    differs = number - 1 == submitted and trial.patch_resolved not in (None, trial.resolved)
    return ClaimEvidence(
        number=number,
        claim=trial.claims[number - 1],
        submitted=number - 1 == submitted,
        patch=_ends(files.get(f"claim-{number}.patch")),
        tested=_tested(files, f"claim-{number}"),
        patch_alone=_tested(files, "patch-alone") if differs else None,
    )


def _tested(files: dict[str, Path], name: str) -> Tested:
    return Tested(_grade(files.get(f"{name}.grade.json")), _ends(files.get(f"{name}.log")))


def _ends(file: Path | None) -> str | None:
    if file is None:
        return None
    surplus = file.stat().st_size - FILE_LIMIT
    with file.open("rb") as stream:
        data = stream.read(FILE_LIMIT // 2)
        if surplus > 0:
            stream.seek(surplus, 1)
            data += f"\n[{surplus:,} bytes left out of this page; see {file.name}]\n".encode()
        data += stream.read(FILE_LIMIT // 2)
    return data.decode(errors="replace")


def _grade(file: Path | None) -> Grade | None:
    try:
        return Grade.model_validate_json(file.read_bytes()) if file else None
    except ValidationError:
        return None  # the page says that there is no list of tests
