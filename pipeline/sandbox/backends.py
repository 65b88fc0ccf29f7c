"""Opens the backend that the settings name, and chooses one for `auto`."""

import threading
from collections.abc import Callable
from contextlib import ExitStack

from probe_resume.pipeline.core.cache import hold_cache
from probe_resume.pipeline.core.errors import InputError
from probe_resume.pipeline.core.lookup import look_up
from probe_resume.pipeline.core.scratch import sweep_scratch_folders
from probe_resume.pipeline.environments.spec import Environment
from probe_resume.pipeline.sandbox.interface import Backend, Resource
from probe_resume.pipeline.sandbox.settings import BACKENDS, SandboxSettings


def open_backend(settings: SandboxSettings) -> Backend:
    """One named backend, proven to isolate here. Raises InputError, with the remedy, where it does not."""
    kind = look_up("backend", settings.backend, BACKENDS)
    if not (isinstance(kind, type) and issubclass(kind, Backend)):
        raise InputError(f"The backend {settings.backend} is not a subclass of probe_resume.Backend.")
    if lacking := sorted(kind.__abstractmethods__) + ["name"] * (not hasattr(kind, "name")):
        raise InputError(f"The backend {settings.backend} does not define {', '.join(lacking)}.")
    make: Callable[..., Backend] = kind
    try:
        with ExitStack() as on_failure:
            backend = make(settings)
            on_failure.enter_context(backend).check()
            on_failure.pop_all()
    except OSError as error:
        raise InputError(f"The {settings.backend} backend cannot start: {error}.") from error
    return backend


class Backends(Resource):
    """The backends of one batch, each opened and swept when a task first asks for it."""

    def __init__(self, settings: SandboxSettings) -> None:
        self.settings = settings
        self._opened: dict[tuple[str, int, int], Backend | InputError] = {}
        self._lock = threading.Lock()
        self._held = ExitStack()
        self._held.enter_context(hold_cache(settings.cache))
        sweep_scratch_folders()

    def choose(
        self, environment: Environment, may_need_services: bool = False, limits: SandboxSettings | None = None
    ) -> Backend:
        """`limits` are these settings, as `for_task` gives them."""
        names: tuple[str, ...] = (self.settings.backend,)
        if self.settings.backend == "auto":
            names = ("live", "local", "docker") if may_need_services else ("local", "docker")
        problems = []
        for name in names:
            backend = self._open(name, limits or self.settings)
            if isinstance(backend, InputError):
                problems.append(str(backend))
            elif obstacle := backend.obstacle(environment):
                problems.append(obstacle)
            else:
                return backend
        raise InputError("\n".join(dict.fromkeys(problems[-2:])))  # live is never the only remedy

    def _open(self, name: str, limits: SandboxSettings) -> Backend | InputError:
        key = (name, limits.max_memory_mb, limits.max_disk_mb)
        with self._lock:
            if key not in self._opened:
                try:
                    backend = open_backend(limits.model_copy(update={"backend": name}))
                    self._opened[key] = self._held.enter_context(backend)
                    backend.sweep()
                except InputError as problem:
                    self._opened[key] = problem
            return self._opened[key]

    def close(self) -> None:
        self._held.close()
