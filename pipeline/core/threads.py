"""The one way in which many items are worked on at once."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import Generic, TypeVar

from probe_resume.pipeline.core.errors import BatchStopped, CapReached

Item = TypeVar("Item")
Done = TypeVar("Done")
_SECONDS_BETWEEN_TICKS = 0.5


class Stopper:
    """Says whether a batch has stopped, and why. Any thread may stop it."""

    stopped: BatchStopped | None = None

    def stop(self, why: BatchStopped) -> None:
        """Takes no lock, since a signal handler calls it."""
        if self.stopped is None or (isinstance(self.stopped, CapReached) and not isinstance(why, CapReached)):
            self.stopped = why

    def check_running(self) -> None:
        """Raise where even work that costs nothing must end."""
        if self.stopped and not isinstance(self.stopped, CapReached):
            raise BatchStopped(str(self.stopped))


class Waiting(Generic[Item]):
    """The items that have not been started, first come, first served."""

    def __init__(self, items: Iterable[Item]) -> None:
        self._items = deque(items)

    def __bool__(self) -> bool:
        return bool(self._items)

    def take(self) -> Item | None:
        """None: none should start until one that is running has ended."""
        return self._items.popleft()

    def upcoming(self) -> Item | None:
        return self._items[0] if self._items else None


def on_threads(
    work: Callable[[Item], Done],
    items: Iterable[Item] | Waiting[Item],
    workers: int,
    batch: Stopper,
    get_ready: Callable[[Item], None] | None = None,
) -> Generator[Done | None]:
    """Yields what `work` returns, as it comes, and None now and then. Nothing starts once `batch` stops.

    BatchStopped from `work` stops the batch. So does any other exception, which is then raised here.
    `get_ready` is called on the next waiting item while every worker is busy.
    """
    waiting = items if isinstance(items, Waiting) else Waiting(items)
    running: set[Future[Done]] = set()
    ahead: Future[None] | None = None
    with ThreadPoolExecutor(workers + 1, "worker") as pool:
        try:
            while running or (waiting and not batch.stopped):
                while waiting and len(running) < workers and not batch.stopped:
                    if (item := waiting.take()) is None:
                        break
                    running.add(pool.submit(work, item))
                    is_time = len(running) == workers and (not ahead or ahead.done())
                    if get_ready and is_time and (upcoming := waiting.upcoming()) is not None:
                        ahead = pool.submit(get_ready, upcoming)
                done, running = wait(running, _SECONDS_BETWEEN_TICKS, FIRST_COMPLETED)
                for future in done:
                    if isinstance(stop := future.exception(), BatchStopped):
                        batch.stop(stop)
                    else:
                        yield future.result()
                yield None
        except BaseException:
            batch.stop(BatchStopped("The batch was abandoned."))  # or leaving the pool would wait for it
            raise
