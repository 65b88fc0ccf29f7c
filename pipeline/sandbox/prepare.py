"""The prepare stage: from an environment to the state that agents start in."""

from contextlib import ExitStack
from dataclasses import dataclass
from posixpath import basename

from probe_resume.pipeline.core.errors import Ungradable
from probe_resume.pipeline.environments.finishing import PROJECT_FILES, finishing_script
from probe_resume.pipeline.environments.history import pruning_script
from probe_resume.pipeline.environments.spec import BuiltEnvironment, Environment
from probe_resume.pipeline.sandbox.interface import Backend, Resource, Shell, Snapshot, Wrecked

_SECONDS_TO_SET_UP = 3600


@dataclass(frozen=True)
class Prepared(Resource):
    base: Snapshot  # may hold the answer, so it is for the grader alone
    initial: Snapshot

    def close(self) -> None:
        self.initial.close()
        self.base.close()


def prepare(environment: Environment, backend: Backend) -> Prepared:
    base = _base(environment, backend)
    try:
        if isinstance(environment, BuiltEnvironment):
            found = base.read(f"{base.workdir}/{name}" for name in PROJECT_FILES)
            script = finishing_script(environment, {basename(path): entry.data for path, entry in found})
            return Prepared(base, backend.derive(base, script, _SECONDS_TO_SET_UP))
        if environment.prune_history:
            return Prepared(base, backend.derive(base, pruning_script(), _SECONDS_TO_SET_UP))
        return Prepared(base, base)
    except BaseException:
        base.close()
        raise


def _base(environment: Environment, backend: Backend) -> Snapshot:
    if isinstance(environment, BuiltEnvironment) or not environment.start_script:
        return backend.base(environment)
    with ExitStack() as held:
        state = held.enter_context(backend.base(environment))
        if environment.source:
            state = held.enter_context(backend.derive(state, "rm -rf .git", _SECONDS_TO_SET_UP))
            state = held.enter_context(backend.add_source(state, environment.source))
        return backend.derive(state, f"set -e\n{environment.start_script}", _SECONDS_TO_SET_UP)


def run_setup_script(shell: Shell, script: str, timeout: float) -> None:
    """Runs the script behind Backend.derive."""
    try:
        result = shell.run(f"(\n{script}\n)", timeout, max_output=2000)
    except Wrecked as wreck:
        detail = f"setting up the environment broke it: {wreck}"
        raise Ungradable("invalid_task", detail, settled=False) from wreck
    if result.exit_code:
        how = f"took over {timeout:.0f} s" if result.timed_out else f"exited with {result.exit_code}"
        detail = f"setting up the environment {how}: {result.output.strip()}"
        raise Ungradable("invalid_task", detail, settled=False)
