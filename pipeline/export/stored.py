"""One trial's files in a run folder."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self, TypeVar

from pydantic import ValidationError

from probe_resume.pipeline.core.errors import InputError
from probe_resume.pipeline.core.records import Event, Grade, Record, Result
from probe_resume.pipeline.report.evidence import trial_files

R = TypeVar("R", bound=Record)


@dataclass(frozen=True)
class StoredTrial:
    run: Path
    result: Result
    files: dict[str, Path]

    @classmethod
    def of(cls, run: Path, result: Result) -> Self:
        return cls(run, result, trial_files(run, result.folder))

    def patch(self) -> bytes:
        """Of the submitted claim. With no claim it is empty."""
        return self._needed(f"{self._claim}.patch").read_bytes() if self.result.claims else b""

    def patch_grade(self) -> Grade:
        path = self._needed(f"{self._graded_patch}.grade.json")
        return _parse(Grade, path.read_bytes(), str(path))

    def patch_log(self) -> Path | None:
        return self.files.get(f"{self._graded_patch}.log")

    def events(self) -> Iterator[Event]:
        if path := self.files.get("transcript.jsonl"):
            with path.open("rb") as lines:
                for number, line in enumerate(lines, 1):
                    if line.strip():
                        yield _parse(Event, line, f"{path}, line {number}")

    @property
    def _claim(self) -> str:
        submitted = self.result.submitted
        return f"claim-{len(self.result.claims) if submitted is None else submitted + 1}"

    @property
    def _graded_patch(self) -> str:
        """An agent's claim is graded as a whole state, and its patch apart. A prediction is only a patch."""
        return self._claim if self.result.patch_resolved is None else "patch-alone"

    def _needed(self, name: str) -> Path:
        if path := self.files.get(name):
            return path
        raise InputError(
            f"{self.run}: {name} is missing for trial {self.result.trial} of task "
            f"{self.result.instance_id!r}. Exporting needs the whole run folder, not only results.jsonl."
        )


def _parse(kind: type[R], data: bytes, place: str) -> R:
    try:
        return kind.model_validate_json(data)
    except ValidationError as error:
        problem = error.errors()[0]
        raise InputError(": ".join([place, *map(str, problem["loc"]), problem["msg"]])) from None
