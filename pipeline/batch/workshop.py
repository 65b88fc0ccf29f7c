"""Tasks made ready for their trials: prepared and validated once, and kept while trials use them."""

import copy
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

from probe_resume.graders.answer_key import Unsupported
from probe_resume.graders.choose import grader_for
from probe_resume.graders.grader import Graded, Grader
from probe_resume.graders.validation import validate
from probe_resume.pipeline.batch.job import Grading
from probe_resume.pipeline.core.errors import Ungradable
from probe_resume.pipeline.core.records import Grade
from probe_resume.pipeline.sandbox.backends import Backends
from probe_resume.pipeline.sandbox.interface import Resource
from probe_resume.pipeline.sandbox.prepare import prepare
from probe_resume.pipeline.sandbox.settings import SandboxSettings
from probe_resume.pipeline.tasks.loaded import LoadedTask

LONGEST_TEST_SECONDS = 1800.0  # the SWE-bench harness's limit
_SHORTEST_TEST_SECONDS = 60.0
_TIMES_THE_REFERENCE = 20
_KEPT_IDLE = 3


@dataclass(frozen=True)
class ReadyTask:
    backend: str
    grader: Grader
    reference: Grade | None  # None without validation
    fixed_timeout: bool

    def grade(self, run: Callable[[Grader, Grade | None], Graded]) -> Graded:
        """Tests hang if they take far longer than the reference patch's do."""
        if self.fixed_timeout or self.reference is None:
            return run(self.grader, self.reference)
        impatient = self._limited_by(self.reference)
        graded = run(impatient, self.reference)
        if graded.grade.reason == "tests_timed_out" and impatient.timeout < self.grader.timeout:
            # The machine may be busier now than it was during validation, and that is not the agent's doing.
            patient = self._limited_by(self.grader.grade_reference().grade)
            if patient.timeout > 1.5 * impatient.timeout:
                return run(patient, self.reference)
        return graded

    def _limited_by(self, reference: Grade) -> Grader:
        grader = copy.copy(self.grader)
        enough = max(_SHORTEST_TEST_SECONDS, round(_TIMES_THE_REFERENCE * reference.seconds))
        grader.timeout = min(grader.timeout, enough)
        return grader


@dataclass
class _Slot:
    users: int = 0
    ready: ReadyTask | Ungradable | None = None
    lock: threading.Lock = field(default_factory=threading.Lock)
    held: ExitStack = field(default_factory=ExitStack)


class Workshop(Resource):
    def __init__(self, settings: SandboxSettings) -> None:
        self.backends = Backends(settings)
        self._slots: dict[str, _Slot] = {}
        self._lock = threading.Lock()

    @contextmanager
    def ready(self, loaded: LoadedTask, grading: Grading) -> Iterator[ReadyTask]:
        """Raises Ungradable where the task is excluded."""
        with self._lock:
            slot = self._slots.setdefault(loaded.task.instance_id, _Slot())
            slot.users += 1
        try:
            with slot.lock:
                if slot.ready is None:
                    try:
                        slot.ready = self._make_ready(loaded, grading, slot.held)
                    except Ungradable as problem:
                        slot.ready = problem
            if isinstance(slot.ready, Ungradable):
                raise Ungradable(slot.ready.reason, slot.ready.detail)
            yield slot.ready
        finally:
            with self._lock:
                slot.users -= 1
            self._drop_idle(_KEPT_IDLE)

    def close(self) -> None:
        self._drop_idle(0)
        self.backends.close()

    def _make_ready(self, loaded: LoadedTask, grading: Grading, held: ExitStack) -> ReadyTask:
        task, key = loaded.task, loaded.key
        if isinstance(key, Unsupported):  # not worth a build
            raise Ungradable(key.reason, key.detail)
        backend = self.backends.choose(task.environment, task.may_need_services)
        prepared = held.enter_context(prepare(task.environment, backend))
        grader = grader_for(
            key, prepared.base, prepared.initial, grading.test_timeout or LONGEST_TEST_SECONDS
        )
        reference = None
        if grading.repeats:
            validation = validate(grader, self.backends.settings.cache, grading.repeats)
            if validation.reason:
                raise Ungradable(validation.reason, validation.detail or "")
            reference = validation.reference
        return ReadyTask(backend.name, grader, reference, grading.test_timeout is not None)

    def _drop_idle(self, keep: int) -> None:
        with self._lock:
            idle = [name for name, slot in self._slots.items() if not slot.users]
            dropped = [self._slots.pop(name) for name in idle[: max(0, len(idle) - keep)]]
        for slot in dropped:
            slot.held.close()
