"""Builds the environments of a task set ahead of a batch."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from tqdm import tqdm

from probe_resume.graders.answer_key import Unsupported
from probe_resume.pipeline.batch.checks import keep_out_of_sandboxes, require_a_backend
from probe_resume.pipeline.batch.options import DEFAULT_WORKERS, BatchOptions
from probe_resume.pipeline.core.errors import HarnessFault, InputError, Ungradable
from probe_resume.pipeline.sandbox.backends import Backends
from probe_resume.pipeline.sandbox.prepare import prepare
from probe_resume.pipeline.tasks.loaded import LoadedTask


def prepare_all(tasks: Sequence[LoadedTask], options: BatchOptions) -> dict[str, Exception]:
    """Returns what went wrong, by task."""

    def build(loaded: LoadedTask) -> Exception | None:
        task = loaded.task
        if isinstance(loaded.key, Unsupported):
            return Ungradable(loaded.key.reason, loaded.key.detail)
        try:
            prepare(task.environment, backends.choose(task.environment, task.may_need_services)).close()
        except (HarnessFault, InputError, Ungradable, OSError) as problem:
            return problem
        return None

    keep_out_of_sandboxes(tasks, {"The cache": options.cache})
    with (
        Backends(options.sandbox) as backends,
        ThreadPoolExecutor(options.workers or DEFAULT_WORKERS) as pool,
    ):
        require_a_backend(tasks, backends)
        found = list(tqdm(pool.map(build, tasks), "Preparing", len(tasks), unit="task"))
    return {each.task.instance_id: problem for each, problem in zip(tasks, found, strict=True) if problem}
