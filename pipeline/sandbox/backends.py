"""Opens the backend that the settings name, and chooses one for `auto`."""

import logging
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

_log = logging.getLogger(__name__)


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
        self._announced: set[tuple[str, ...]] = set()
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
        passed_over: dict[str, str] = {}
        for name in names:
            backend = self._open(name, limits or self.settings)
            if isinstance(backend, InputError):
                passed_over[name] = str(backend)
            elif obstacle := backend.obstacle(environment):
                passed_over[name] = obstacle
            else:
                if self.settings.backend == "auto":
                    self._announce(backend, passed_over)
                return backend
        problems = list(passed_over.values())[-2:]  # live is never the only remedy
        raise InputError("\n".join(dict.fromkeys(problems)))

    def _announce(self, chosen: Backend, passed_over: dict[str, str]) -> None:
        """Say what `auto` chose, once for each way of coming to it."""
        choice = (chosen.name, *passed_over)
        with self._lock:
            if choice in self._announced:
                return
            self._announced.add(choice)
        lines = [f"Sandboxes run on the {chosen.name} backend."]
        lines += [f"Not on {name}: {why}" for name, why in passed_over.items()]
        if chosen.one_user_remedy:
            lines.append(
                "They have one user, so `chown` and `su` fail. `probe-resume doctor` says how to get more."
            )
        _log.info("%s", "\n".join(lines))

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
