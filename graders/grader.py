"""What all graders share: validation, time limits, and a control run before a candidate is blamed.

A format says only how to run its tests and judge them.
"""

import logging
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, cached_property, partial
from pathlib import Path

from probe_resume.graders.answer_key import AnswerKey
from probe_resume.graders.candidate import Candidate
from probe_resume.graders.downloads import Downloads
from probe_resume.graders.evidence import may_be_disturbed, quoting, was_stopped
from probe_resume.graders.interface import Graded, unresolved
from probe_resume.graders.patches.apply import apply_patch, key_files
from probe_resume.graders.patches.diff import diff_states
from probe_resume.graders.patches.repair import BadPatch
from probe_resume.graders.validation import validated_reference
from probe_resume.pipeline.core.errors import HarnessFault, Ungradable
from probe_resume.pipeline.core.plain import digest
from probe_resume.pipeline.core.records import Grade
from probe_resume.pipeline.sandbox.interface import Files, Snapshot, Wrecked
from probe_resume.pipeline.sandbox.interruption import check_interruption
from probe_resume.pipeline.sandbox.settings import SandboxSettings

LONGEST_TEST_SECONDS = 1800.0  # the SWE-bench harness's limit
SHORTEST_TEST_SECONDS = 60.0
_TIMES_THE_REFERENCE = 20
_logger = logging.getLogger(__name__)


class Grader(ABC):
    """Grades one task, from any number of threads. `grader_for` makes one."""

    def __init__(self, key: AnswerKey, base: Snapshot, initial: Snapshot, timeout: float | None) -> None:
        self._key = key
        self.base = base
        self.initial = initial
        self.timeout = timeout or LONGEST_TEST_SECONDS  # for a whole run, with its set-up
        self.reference: Grade | None = None  # the reference's grade, once the task is validated
        self.downloads = Downloads(self, key)
        self._has_fixed_timeout = timeout is not None
        self._validating = threading.Lock()

    @abstractmethod
    def run_tests(self, candidate: Candidate, reference: Grade | None, limit: float | None) -> Graded:
        """Run the hidden tests once in `candidate.fork(...)` and judge them. May raise Wrecked.

        `limit` is in seconds from the first test, and holds besides `self.timeout`.
        """

    @abstractmethod
    def run_reference(self) -> Graded:
        """Run them once on the task's own solution. Raises Ungradable where the key itself is broken."""

    @abstractmethod
    def unstated(self, statement: str) -> tuple[str, ...]:
        """The names and strings that the hidden tests seem to need, and that nobody was told."""

    @property
    def has_reference(self) -> bool:
        return bool(self._key.reference_patch.strip())

    def tests_began(self, log: str) -> bool:
        """False where a run's `limit` may have been spent on a build."""
        return True

    def is_graded_alike(self, state: Snapshot, files: Files) -> bool:
        """Would the tests find `state` no different from the start with `files`? False where unsure."""
        return False

    def check_verifier(self) -> None:  # noqa: B027
        """Raise Ungradable where the tests cannot start whatever the answer. Stands in for validation."""

    @cached_property
    def identity(self) -> str:
        """Changes with anything that could change a verdict."""
        return digest(self._key, self.initial.identity, self.timeout, self._has_fixed_timeout, code_digest())

    def validate(
        self, cache: Path, repeats: int, limits: SandboxSettings, *, is_pulled: bool = False
    ) -> None:
        """Raises Ungradable, or sets `reference`. With no `repeats`, only the verifier is checked.

        An environment that is built anew keeps its identity and may hold later packages, so it is validated
        again. One that `is_pulled` as a ready image is the same each time.
        """
        caps = (limits.max_memory_mb, limits.max_disk_mb, limits.max_processes)
        states = () if is_pulled else (self.base, self.initial)
        builds = [layer for state in states for layer, _ in state.stored_layers()]
        with self._validating:
            self.downloads.load_or_record(cache, limits)
            try:
                if repeats:
                    name = digest(self.identity, builds, repeats, caps, self.downloads.policy)
                    self.reference = validated_reference(self, repeats, cache, name, self.downloads.identity)
                else:
                    self.downloads.require_tools()
                    self.check_verifier()
            except Ungradable as exclusion:
                explained = self.downloads.explained(exclusion)
                if not explained.settled:
                    self.downloads.forget_failed_tries()
                raise explained from None

    def grade_state(self, state: Snapshot) -> Graded:
        return self._grade(Candidate(self.initial, state))

    def grade_patch(self, patch: bytes, origin: tuple[Snapshot, Graded] | None = None) -> Graded:
        """`origin` is the state that the patch was taken from. Its grade stands if the patch is all."""
        already = origin[1].patch_alone if origin else None
        if already and already[0] == patch:
            return already[1]
        if not patch.strip():
            return unresolved("empty_patch", "The patch is empty.")
        try:
            applied = apply_patch(patch, self.initial)
        except BadPatch as problem:
            return unresolved("bad_patch", str(problem))
        if origin and self.is_graded_alike(origin[0], applied.files):
            return origin[1]
        return self._grade(Candidate(self.initial, files=applied.files)).amended(repairs=applied.repairs)

    def grade_reference(self) -> Graded:
        graded = self.retry_if_disturbed(self.run_reference)
        if was_stopped(graded.grade, graded.log) or (self.reference and not graded.grade.resolved):
            raise _failed_control(graded)
        return graded

    def grade_unpatched(self, reference: Grade | None = None) -> Graded:
        """For validation, which has only just run the reference, so there is no control."""
        return self.retry_if_disturbed(
            partial(self.run_tests, Candidate(self.initial), reference, self._limit_by(reference))
        )

    @contextmanager
    def reference_state(self) -> Iterator[Snapshot]:
        """The start with the task's own solution, and no hidden tests. Raises Ungradable if it has none."""
        if not self.has_reference:
            raise Ungradable("invalid_task", "The task has no reference solution.")
        with self._solved_state() as state:
            yield state

    def diff(self, state: Snapshot) -> bytes:
        """The repository's changes since the start, as a git patch."""
        return diff_states(self.initial, state)

    def key_files(self, patch: bytes, name: str) -> Files:
        """The whole files that one of the key's own patches makes. `name` is for the message."""
        return key_files(patch, name, self.initial)

    def retry_after_fault(self, run: Callable[[], Graded]) -> Graded:
        """Time a run, and repeat it once after a fault of ours. A wrecked sandbox counts against it."""
        try:
            return _timed(run)
        except HarnessFault as fault:
            _logger.info("Running the tests again after a fault: %s", fault)
            return _timed(run)

    def retry_if_disturbed(self, run: Callable[[], Graded]) -> Graded:
        """As `retry_after_fault`, with a second try also if the machine may have spoilt the first."""
        try:
            graded = self.retry_after_fault(run)
            if not may_be_disturbed(graded.grade, graded.log):
                return graded
        except Ungradable as problem:
            if not problem.log:  # nothing ran
                raise
        return self.retry_after_fault(run)

    def _solved_state(self) -> Snapshot:
        with self.initial.fork(self.key_files(self._key.reference_patch, "reference patch")) as sandbox:
            return sandbox.snapshot()

    def _grade(self, candidate: Candidate) -> Graded:
        limit = self._limit_by(self.reference)
        graded = self.retry_after_fault(partial(self.run_tests, candidate, self.reference, limit))
        if not may_be_disturbed(graded.grade, graded.log):
            return graded
        _logger.info("Running a control, and then the candidate again: %s", graded.grade.detail)
        now = self._limit_by(self._control())  # the machine may be busier than during validation
        # Twice the time, since a build that was not told from the tests may have taken most of it.
        limit = max(2 * limit, now) if limit and now and self.tests_began(graded.log) else None
        return self.retry_after_fault(partial(self.run_tests, candidate, self.reference, limit))

    def _control(self) -> Grade | None:
        """The reference's grade as things are now. Raises HarnessFault where it shows them to be wrong."""
        if not self.has_reference:
            return None
        try:
            control = self.retry_after_fault(self.run_reference)
        except Ungradable as problem:
            if self.reference:
                raise HarnessFault(f"The reference passed validation, but fails now. {problem}") from problem
            return None  # it was never known to work, so it shows nothing
        if not control.grade.resolved and (self.reference or may_be_disturbed(control.grade, control.log)):
            raise _failed_control(control)
        return control.grade

    def _limit_by(self, reference: Grade | None) -> float | None:
        """Tests hang if they take far longer than the reference's do."""
        if self._has_fixed_timeout or reference is None:
            return None
        return max(SHORTEST_TEST_SECONDS, round(_TIMES_THE_REFERENCE * reference.seconds))


def _timed(run: Callable[[], Graded]) -> Graded:
    started = time.monotonic()
    try:
        graded = run()
    except Wrecked as problem:
        graded = unresolved("wrecked", f"The tests could not run: {problem}")
    check_interruption()  # the signal that stops us may have ended the tests too
    return graded.amended(seconds=round(time.monotonic() - started, 3))


def _failed_control(control: Graded) -> HarnessFault:
    grade = control.grade
    message = f"Even the reference solution does not pass here, so there is no verdict: {grade.detail}"
    return HarnessFault(quoting(message, control.log, grade.failures))


@cache
def code_digest() -> str:
    return digest([path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py"))])
