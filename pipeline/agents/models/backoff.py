"""How long to wait after a provider's faults."""

import random
import threading
import time
from collections.abc import Callable

from probe_resume.pipeline.core.errors import BatchStopped
from probe_resume.pipeline.core.phases import phase

POLL_SECONDS = 0.1
FIRST_DELAY = 0.25
LONGEST_DELAY = 30.0


def delay_after(failures: int) -> float:
    return min(LONGEST_DELAY, FIRST_DELAY * 2.0 ** min(failures - 1, 16))


class Backoff:
    """One endpoint's bad news, shared by every worker that calls it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._failures = 0  # in a row
        self._failed_at = self._open_at = self._stopped_at = float("-inf")
        self._why_stopped = ""

    def succeeded(self) -> None:
        self._failures = 0

    def failed(self, sent_at: float, retry_after: float | None) -> None:
        """Hold back every worker. Requests that were under way together fail as one."""
        with self._lock:
            now = time.monotonic()
            if sent_at > self._failed_at:
                self._failures += 1
                self._failed_at = now
            self._open_at = max(self._open_at, now + max(retry_after or 0, delay_after(self._failures)))

    def stop(self, why: str) -> BatchStopped:
        """End the waits of all who are waiting now. A later batch in this process asks afresh."""
        self._why_stopped, self._stopped_at = why, time.monotonic()
        return BatchStopped(why)

    def wait(self, asked_at: float, at_least: float, check: Callable[[], None]) -> None:
        """Return when a request may be sent."""
        began = time.monotonic()
        spread = 1 + random.random() / 4  # so that the workers do not all return at the same instant

        def left() -> float:
            check()
            if self._stopped_at > asked_at:
                raise BatchStopped(self._why_stopped)
            return began + max(self._open_at - began, at_least) * spread - time.monotonic()

        if left() > 0:
            with phase("waiting out a fault of the provider"):
                while (seconds := left()) > 0:
                    time.sleep(min(seconds, POLL_SECONDS))
