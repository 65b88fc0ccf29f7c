"""Tasks made ready for their trials: prepared and validated once, and kept while trials use them."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

from probe_resume.graders.answer_key import Unsupported
from probe_resume.graders.grader import Grader
from probe_resume.pipeline.batch.job import Grading
from probe_resume.pipeline.core.errors import Ungradable
from probe_resume.pipeline.sandbox.backends import Backends
from probe_resume.pipeline.sandbox.interface import Resource
from probe_resume.pipeline.sandbox.prepare import prepare
from probe_resume.pipeline.sandbox.settings import SandboxSettings
from probe_resume.pipeline.tasks.loaded import LoadedTask

_KEPT_IDLE = 3


@dataclass(frozen=True)
class ReadyTask:
    backend: str
    grader: Grader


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
                raise Ungradable(slot.ready.reason, slot.ready.detail, slot.ready.log)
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
        grader, settings = (
            key.grader(prepared.base, prepared.initial, grading.test_timeout),
            self.backends.settings,
        )
        grader.validate(settings.cache, grading.repeats, settings)
        return ReadyTask(backend.name, grader)

    def _drop_idle(self, keep: int) -> None:
        with self._lock:
            idle = [name for name, slot in self._slots.items() if not slot.users]
            dropped = [self._slots.pop(name) for name in idle[: max(0, len(idle) - keep)]]
        for slot in dropped:
            slot.held.close()
