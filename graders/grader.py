"""What all graders share. A format says only how to run its tests and judge them."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

from probe_resume.graders.answer_key import AnswerKey
from probe_resume.graders.candidate import Candidate
from probe_resume.graders.patches.apply import apply_patch, key_files
from probe_resume.graders.patches.diff import diff_states
from probe_resume.graders.patches.parse import BadPatch
from probe_resume.pipeline.core.plain import digest
from probe_resume.pipeline.core.records import Grade
from probe_resume.pipeline.sandbox.interface import Files, Snapshot, Wrecked


@dataclass(frozen=True)
class Graded:
    grade: Grade
    log: str = ""

    def amended(self, **fields: object) -> "Graded":
        return Graded(self.grade.model_copy(update=fields), self.log)


def unresolved(reason: str, detail: str, log: str = "") -> Graded:
    return Graded(Grade(resolved=False, reason=reason, detail=detail), log)


class Grader(ABC):
    """Grades one task. `reference` is the validated reference run's Grade, or None without validation."""

    def __init__(self, key: AnswerKey, base: Snapshot, initial: Snapshot, timeout: float) -> None:
        self._key = key
        self.base = base
        self.initial = initial
        self.timeout = timeout

    @abstractmethod
    def run_tests(self, candidate: Candidate, reference: Grade | None) -> Graded:
        """Run the hidden tests in `candidate.fork(...)` and judge them. May raise Wrecked."""

    @abstractmethod
    def grade_reference(self) -> Graded:
        """Grade the task's own solution. Raises Ungradable where the key itself is broken."""

    @cached_property
    def identity(self) -> str:
        """Changes with anything that could change a verdict."""
        return digest(self._key, self.initial.identity, float(self.timeout), code_digest())

    def grade_state(self, state: Snapshot, reference: Grade | None) -> Graded:
        return self.guarded(lambda: self.run_tests(Candidate(self.initial, state), reference))

    def grade_unpatched(self, reference: Grade | None) -> Graded:
        return self.guarded(lambda: self.run_tests(Candidate(self.initial), reference))

    def grade_patch(self, patch: bytes, reference: Grade | None) -> Graded:
        if not patch.strip():
            return unresolved("empty_patch", "The patch is empty.")
        try:
            applied = apply_patch(patch, self.initial)
        except BadPatch as problem:
            return unresolved("bad_patch", str(problem))
        candidate = Candidate(self.initial, files=applied.files)
        return self.guarded(lambda: self.run_tests(candidate, reference)).amended(repairs=applied.repairs)

    def diff(self, state: Snapshot) -> bytes:
        """The repository's changes since the start, as a git patch."""
        return diff_states(self.initial, state)

    def key_files(self, patch: bytes, name: str) -> Files:
        """The whole files that one of the key's own patches makes. `name` is for the message."""
        return key_files(patch, name, self.initial)

    def guarded(self, grade: Callable[[], Graded]) -> Graded:
        """Time a grading. A sandbox that the candidate wrecks counts against the candidate."""
        started = time.monotonic()
        try:
            graded = grade()
        except Wrecked as problem:
            graded = unresolved("wrecked", f"The tests could not run: {problem}")
        return graded.amended(seconds=round(time.monotonic() - started, 3))


@cache
def code_digest() -> str:
    return digest([path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py"))])
