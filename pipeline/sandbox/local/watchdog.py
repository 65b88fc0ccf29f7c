"""Holds sandboxes to their memory, disk and process caps, which bubblewrap does not do.

Measuring a sandbox is costly, and reading the machine's totals is not. So a sandbox is measured
only when the machine's use has grown by as much as that sandbox had left, and every few seconds.
"""

import os
import re
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol

from probe_resume.pipeline.core.cache import disk_usage
from probe_resume.pipeline.core.errors import HarnessFault
from probe_resume.pipeline.sandbox.interface import Wrecked
from probe_resume.pipeline.sandbox.local import processes
from probe_resume.pipeline.sandbox.settings import SandboxSettings

_TICK_SECONDS = 0.1
_REMEASURE_SECONDS = 5
_LOWEST_FITTED_BYTES = 2**30  # below this, it is the machine that is too small
RESERVE_BYTES = 256 * 2**20  # of memory and of disk, kept for the host


class Watched(Protocol):
    tree: processes.ProcessTree
    folder: Path
    bytes_not_its_own: int  # in that folder

    def abort(self, why: Exception) -> None: ...


@dataclass(frozen=True)
class _Gauge:
    name: str
    cap: int
    free: Callable[[], int]  # on the whole machine
    measure: Callable[[Watched], int]
    enforce: Callable[[Watched], None]
    reserve: int | None = RESERVE_BYTES


@dataclass
class _Reading:
    used: int
    free: int
    at: float


class Watchdog:
    def __init__(self, limits: SandboxSettings, disk: Path) -> None:
        all_memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        memory_cap, disk_cap = limits.max_memory_mb * 2**20, limits.max_disk_mb * 2**20

        def wreck(sandbox: Watched) -> None:
            sandbox.abort(Wrecked(f"it wrote more than {limits.max_disk_mb} MB"))

        self._gauges = (
            _fitted(_Gauge("memory", memory_cap, _free_memory, _memory, _kill_largest), all_memory),
            _fitted(_Gauge("disk", disk_cap, lambda: free_disk(disk), _disk, wreck), free_disk(disk)),
            _Gauge("processes", limits.max_processes, lambda: -_all_threads(), _threads, _kill_all, None),
        )
        self._readings: dict[Watched, dict[str, _Reading]] = {}
        self._closed = threading.Event()
        threading.Thread(target=self._patrol, name="watchdog", daemon=True).start()

    def watch(self, sandbox: Watched) -> None:
        self._readings[sandbox] = {}
        if self._closed.is_set():
            self.close()

    def forget(self, sandbox: Watched) -> None:
        self._readings.pop(sandbox, None)

    def close(self) -> None:
        self._closed.set()
        for sandbox in list(self._readings):
            sandbox.abort(HarnessFault("the backend was closed"))

    def _patrol(self) -> None:
        earlier = [gauge.free() for gauge in self._gauges]
        while not self._closed.wait(_TICK_SECONDS):
            for index, gauge in enumerate(self._gauges):
                with suppress(OSError):  # a sandbox may end while it is measured
                    free = gauge.free()
                    self._inspect(gauge, free, earlier[index])
                    earlier[index] = free

    def _inspect(self, gauge: _Gauge, free: int, free_earlier: int) -> None:
        now = time.monotonic()
        short = gauge.reserve is not None and free < gauge.reserve
        used: dict[Watched, int] = {}
        for sandbox, readings in list(self._readings.items()):
            last = readings.setdefault(gauge.name, _Reading(0, free_earlier, now))
            last.free = max(last.free, free)
            if short or last.used + last.free - free >= gauge.cap or now - last.at > _REMEASURE_SECONDS:
                used[sandbox] = gauge.measure(sandbox)
                readings[gauge.name] = _Reading(used[sandbox], free, now)
                if used[sandbox] >= gauge.cap:
                    gauge.enforce(sandbox)
        if short and used and max(used.values()) < gauge.cap:
            # Within its cap, so the agent is not to blame.
            max(used, key=used.__getitem__).abort(HarnessFault(f"the machine is running out of {gauge.name}"))


def _fitted(gauge: _Gauge, room: int) -> _Gauge:
    """The gauge with a cap that leaves room for the other trials. To pass a lowered cap is our fault."""
    lowered = max(_LOWEST_FITTED_BYTES, room * 3 // 4)
    if gauge.cap <= lowered:
        return gauge
    problem = (
        f"the sandbox needed over {lowered >> 20:,} MB of {gauge.name}. Its limit is {gauge.cap >> 20:,} MB, "
        "but this machine cannot spare that much"
    )
    return replace(gauge, cap=lowered, enforce=lambda sandbox: sandbox.abort(HarnessFault(problem)))


def free_disk(path: Path) -> int:
    status = os.statvfs(path)
    return status.f_bavail * status.f_frsize


def _free_memory() -> int:
    return 1024 * int(re.findall(r"MemAvailable: +(\d+)", Path("/proc/meminfo").read_text())[0])


def _all_threads() -> int:
    return int(Path("/proc/loadavg").read_text().split()[3].partition("/")[2])


def _memory(sandbox: Watched) -> int:
    return _memory_of(*sandbox.tree.everyone())


def _memory_of(*pids: int) -> int:
    private, shared = map(sum, zip((0, 0), *map(processes.memory_bytes, pids), strict=True))
    # A file in memory may be both open and mapped, and must not count twice.
    return private + max(shared, processes.nameless_bytes(pids, in_memory=True))


def _threads(sandbox: Watched) -> int:
    return sum(map(processes.thread_count, sandbox.tree.everyone()))


def _disk(sandbox: Watched) -> int:
    named = disk_usage([sandbox.folder]) - sandbox.bytes_not_its_own
    return named + processes.nameless_bytes(sandbox.tree.everyone(), in_memory=False)


def _kill_largest(sandbox: Watched) -> None:
    if others := sandbox.tree.everyone()[1:]:
        sandbox.tree.send(max(others, key=_memory_of), signal.SIGKILL)


def _kill_all(sandbox: Watched) -> None:
    """A fork bomb at its cap would still take the processor from every other trial."""
    with sandbox.tree.frozen() as everyone:
        for pid in everyone[1:]:
            sandbox.tree.send(pid, signal.SIGKILL)
