"""What a grader gives back, and the part of it that validation and the recording of downloads use."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Protocol

from probe_resume.graders.candidate import Candidate
from probe_resume.pipeline.core.records import Grade
from probe_resume.pipeline.sandbox.interface import Snapshot


@dataclass(frozen=True)
class Graded:
    """A grade, with the log of the run that gave it."""

    grade: Grade
    log: str = ""
    patch_alone: "tuple[bytes, Graded] | None" = None  # a state's own patch, if that was graded on the way

    def amended(self, **fields: object) -> "Graded":
        return replace(self, grade=self.grade.model_copy(update=fields))


def unresolved(reason: str, detail: str, log: str = "") -> Graded:
    """The grade of work whose hidden tests did not pass, or could not run."""
    return Graded(Grade(resolved=False, verifier_passed=False, reason=reason, detail=detail), log)


class RunsTests(Protocol):
    """Runs one task's hidden tests. `Grader` does, and says what each method means."""

    base: Snapshot
    initial: Snapshot

    @property
    def has_reference(self) -> bool: ...

    def run_tests(self, candidate: Candidate, reference: Grade | None, limit: float | None) -> Graded: ...

    def run_reference(self) -> Graded: ...

    def grade_unpatched(self, reference: Grade | None = None) -> Graded: ...

    def retry_after_fault(self, run: Callable[[], Graded]) -> Graded: ...

    def retry_if_disturbed(self, run: Callable[[], Graded]) -> Graded: ...
