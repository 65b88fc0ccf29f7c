"""What the benchmarks share: timing, whole processes, and one way to print a ratio."""

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

COMMAND = [sys.executable, "-m", "probe_resume"]
SIX_TASKS = (
    "django__django-16595",
    "sympy__sympy-23950",
    "pallets__flask-5063",
    "pytest-dev__pytest-10051",
    "marshmallow-code__marshmallow-1359",
    "psf__requests-6028",
)


class Finished(NamedTuple):
    seconds: float
    peak_mb: float  # of the largest process, which is the coordinator
    processor_seconds: float  # of the whole machine, since a killed sandbox reports none to its parent


def seconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def median(measure: Callable[[], float], times: int) -> float:
    return statistics.median(measure() for _ in range(times))


def process(*argv: object) -> Finished:
    began, busy = time.perf_counter(), _busy_seconds()
    child = subprocess.Popen(list(map(str, argv)), stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)
    said = child.stderr.read()
    _, status, usage = os.wait4(child.pid, 0)
    child.returncode = os.waitstatus_to_exitcode(status)
    if child.returncode:
        sys.exit(f"{argv} failed: {said.decode()[-2000:]}")
    return Finished(time.perf_counter() - began, usage.ru_maxrss / 1024, _busy_seconds() - busy)


def _busy_seconds() -> float:
    user, nice, system = map(int, Path("/proc/stat").read_text().split()[1:4])
    return (user + nice + system) / os.sysconf("SC_CLK_TCK")


def at_most(what: str, ours: float, beside: float, limit: float, unit: str = "s") -> None:
    _say(
        what,
        ours,
        beside,
        unit,
        f"{ours / beside:.2f}x; the aim is at most {limit:g}x",
        ours <= beside * limit,
    )


def faster(what: str, ours: float, beside: float, aim: float) -> None:
    _say(
        what,
        ours * 1000,
        beside * 1000,
        "ms",
        f"{beside / ours:.0f}x faster; the aim is {aim:g}x",
        beside >= ours * aim,
    )


def _say(what: str, ours: float, beside: float, unit: str, ratio: str, reached: bool) -> None:
    print(
        f"{'ok  ' if reached else 'MISS'} {what}: {ours:.4g} {unit} beside {beside:.4g} {unit} ({ratio})",
        flush=True,
    )
