"""`prepare`: builds every environment ahead of a batch."""

from tqdm import tqdm

from probe_resume.pipeline.batch.loading import keep_out_of_sandboxes
from probe_resume.pipeline.batch.options import DEFAULT_WORKERS, PrepareOptions
from probe_resume.pipeline.batch.schedule import task_order
from probe_resume.pipeline.batch.survey import Survey, announce
from probe_resume.pipeline.core.errors import BatchStopped, HarnessFault, InputError, Ungradable
from probe_resume.pipeline.core.paths import user_path
from probe_resume.pipeline.core.text import disk_size
from probe_resume.pipeline.core.threads import Stopper, on_threads
from probe_resume.pipeline.sandbox.interruption import interruptible
from probe_resume.pipeline.tasks.load import load_tasks
from probe_resume.pipeline.tasks.loaded import LoadedTask
from probe_resume.pipeline.trial.options import GradingOptions
from probe_resume.pipeline.trial.prepare import PreparedTasks

_OVER_THE_CAP = (
    "These tasks' images do not fit in {}. Raise --max-image-gb, or choose fewer tasks. "
    "`run` needs no `prepare`: it pulls images as it goes, and removes those whose trials are done."
)


def prepare_tasks(source: str, options: PrepareOptions) -> dict[str, Exception | None]:
    """Returns what went wrong, by task."""
    from probe_resume.pipeline.agents.actors.choose import prepare_agent

    def build(loaded: LoadedTask) -> tuple[str, Exception | None]:
        try:
            with (
                interruptible(stopper.check_running),
                prepared.use(loaded, options.part(GradingOptions)) as task,
            ):
                task.prepare()
                task.record_downloads()
        except (HarnessFault, InputError, Ungradable, OSError) as problem:
            return loaded.task.instance_id, problem
        finally:
            prepared.drop(loaded)
        return loaded.task.instance_id, None

    tasks = load_tasks(source, options)
    prepare_agent(options.agent, options.cache, {"TASKS": user_path(source)})
    keep_out_of_sandboxes(tasks, {"The cache": options.cache})
    stopper = Stopper()
    with PreparedTasks(options.sandbox) as prepared:
        prepared.require_a_backend(tasks)
        announce(survey := Survey(tasks, prepared.backends))
        by_id = {each.task.instance_id: each for each in tasks}
        ordered = [by_id[name] for name in task_order((each.task for each in tasks), survey)]
        built = filter(None, on_threads(build, ordered, options.workers or DEFAULT_WORKERS, stopper))
        found = {}
        for name, problem in tqdm(built, "Preparing", len(tasks), unit="task", disable=None):
            found[name] = problem
            if cap := survey.exceeded_cap():  # more pulls would only push out what has been prepared
                stopper.stop(BatchStopped(_OVER_THE_CAP.format(disk_size(cap))))
    if stopper.stopped:
        raise HarnessFault(str(stopper.stopped))
    return {loaded.task.instance_id: found[loaded.task.instance_id] for loaded in tasks}
