"""The order in which trials start."""

import threading
import time
from collections import Counter, OrderedDict, deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import islice

from probe_resume.pipeline.batch.survey import Survey
from probe_resume.pipeline.core.threads import Waiting
from probe_resume.pipeline.environments.spec import ImageEnvironment
from probe_resume.pipeline.tasks.task import Task
from probe_resume.pipeline.trial.plan import Trial

_IMAGES_IN_A_ROW = 3  # of one repository, where the cap cannot keep every repository's shared layers


def task_order(tasks: Iterable[Task], survey: Survey | None = None) -> list[str]:
    """Ids. One task of each repository comes first, and then each gets its share, so that a part is a sample.

    Tasks whose image is here go before the rest: they need no pull, and no pull will cost them their image.
    """
    by_repo: dict[str | None, list[Task]] = {}
    for task in tasks:
        by_repo.setdefault(task.repo, []).append(task)
    fitting = [plan.fitting for plan in (survey.image_plans() if survey else ()) if not plan.fits]
    in_a_row = _IMAGES_IN_A_ROW if fitting and min(fitting) < 2 * len(by_repo) else 1
    places: list[tuple[bool, float, str]] = []
    for own in by_repo.values():
        earlier = 0
        for row in _rows(own, in_a_row) if fitting else ([task] for task in own):
            for task in row:
                found = survey.found.get(task.instance_id) if survey else None
                lacks_image = bool(found and found.image and not found.is_cached)
                places.append((lacks_image, earlier / len(own), task.instance_id))
            earlier += len(row)
    return [name for *_, name in sorted(places, key=lambda place: place[:2])]


def _rows(tasks: list[Task], images: int) -> Iterator[list[Task]]:
    """Tasks that run one after another. Those of one version of a project share most of their layers."""
    versions: dict[str | None, dict[str, list[Task]]] = {}
    for task in tasks:
        image = task.environment.image if isinstance(task.environment, ImageEnvironment) else None
        by_image = versions.setdefault(task.labels.get("version"), {})
        by_image.setdefault(image or task.instance_id, []).append(task)
    for by_image in versions.values():
        groups = iter(by_image.values())
        while row := [task for group in islice(groups, images) for task in group]:
            yield row


def trial_order(trials: Sequence[Trial], last: Collection[str], survey: Survey | None = None) -> list[Trial]:
    """A task's trials stay together. The tasks in `last` go after all others."""
    tasks = {trial.key[0]: trial.loaded.task for trial in trials}
    places = {name: (name in last, place) for place, name in enumerate(task_order(tasks.values(), survey))}
    return sorted(trials, key=lambda trial: places[trial.key[0]])


class Schedule(Waiting[Trial]):
    """Keeps the given order, but passes over a trial whose pull is paused or whose image has no room yet."""

    def __init__(self, trials: Iterable[Trial], survey: Survey, *, measure_first: bool) -> None:
        """With `measure_first`, one image is fetched alone, to see how many the cap holds."""
        self._survey, self._measure_first = survey, measure_first
        self._trials: OrderedDict[str, deque[Trial]] = OrderedDict()  # by task
        for trial in trials:
            self._trials.setdefault(trial.key[0], deque()).append(trial)
        self._unfinished = {name: len(own) for name, own in self._trials.items()}
        self._images = {name: found.image for name, found in survey.found.items() if found.image}
        self._unasked = {x.image: x.registry for x in survey.found.values() if x.image and not x.is_cached}
        self._in_use: Counter[str] = Counter()  # trials, by image
        self._registry_resumes: dict[str | None, float] = {}
        self._task_resumes: dict[str, float] = {}
        self._lock = threading.Lock()

    def __bool__(self) -> bool:
        return bool(self._trials)

    def take(self) -> Trial | None:
        with self._lock:
            # With none ready, a paused one waits in its thread, where `status` shows it.
            if not (name := self._next(only_ready=True) or self._next(only_ready=False)):
                return None
            trial = self._trials[name].popleft()
            if not self._trials[name]:
                del self._trials[name]
            if image := self._images.get(name):
                self._unasked.pop(image, None)
                self._in_use[image] += 1
            return trial

    def upcoming(self) -> Trial | None:
        with self._lock:
            return self._trials[name][0] if (name := self._next(only_ready=True)) else None

    def has_other_work(self, trial: Trial, registry: str, resumes_at: float) -> bool:
        """`trial` waits for a pull limit. Could its thread do another meanwhile?"""
        with self._lock:
            self._registry_resumes[registry] = self._task_resumes[self._shared_by(trial.key[0])] = resumes_at
            return time.time() < resumes_at and self._next(only_ready=True) is not None

    def put_back(self, trial: Trial) -> None:
        with self._lock:
            self._leave(name := trial.key[0])
            self._trials.setdefault(name, deque()).appendleft(trial)
            self._trials.move_to_end(name, last=False)

    def finish(self, trial: Trial) -> bool:
        """True where it was its task's last."""
        with self._lock:
            self._leave(name := trial.key[0])
            self._unfinished[name] -= 1
            return not self._unfinished[name]

    def _leave(self, name: str) -> None:
        if image := self._images.get(name):
            self._in_use -= Counter([image])

    def _shared_by(self, name: str) -> str:
        """Tasks with one image wait for the same pull."""
        return self._images.get(name, name)

    def _next(self, *, only_ready: bool) -> str | None:
        now, has_room = time.time(), None
        for name in self._trials:
            image = self._shared_by(name)
            resumes = self._task_resumes.get(image, 0.0)
            if image in self._unasked:
                resumes = max(resumes, self._registry_resumes.get(self._unasked[image], 0.0))
            if only_ready and resumes > now:
                continue
            if image not in self._unasked or not self._in_use:
                return name
            if has_room is None:
                has_room = self._has_room_for(image)
            if has_room:
                return name
        return None

    def _has_room_for(self, image: str) -> bool:
        fitting = self._survey.images_fitting(image)
        return len(self._in_use) < fitting if fitting else not self._measure_first
