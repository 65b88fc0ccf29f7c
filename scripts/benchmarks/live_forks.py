#!/usr/bin/env python3
"""How long a live snapshot pauses the original, and how long a fork takes to answer. Run as root."""

import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from shlex import quote

from probe_resume.pipeline.core.errors import InputError
from probe_resume.pipeline.environments.spec import BuiltEnvironment, FolderSource
from probe_resume.pipeline.sandbox.backends import open_backend
from probe_resume.pipeline.sandbox.interface import Sandbox, Snapshot
from probe_resume.pipeline.sandbox.prepare import prepare
from probe_resume.pipeline.sandbox.settings import SandboxSettings

REPEATS = 9
MEGABYTES = (0, 500)
SERVER = """
import os, socket, sys
ballast = os.urandom(int(sys.argv[1]) * 2**20)
server = socket.create_server(("127.0.0.1", 8000))
while True:
    with server.accept()[0] as client:
        client.send(b"%d" % (len(ballast) >> 20))
"""
ASK = "cat </dev/tcp/127.0.0.1/8000"


def seconds_until_answer(fork: Callable[[], Sandbox], megabytes: int) -> float:
    started = time.perf_counter()
    with fork() as sandbox:
        answer = sandbox.shell.run(ASK, 60).output
        seconds = time.perf_counter() - started
    if answer != str(megabytes):
        sys.exit(f"The server in the fork answered {answer!r}.")
    return seconds


def measure(initial: Snapshot, megabytes: int) -> list[tuple[float, float, float]]:
    """The pause is all of snapshot(), a little of which the original spends running."""
    rounds = []
    with initial.fork() as sandbox:
        sandbox.shell.run(f"python -c {quote(SERVER)} {megabytes} & until {ASK}; do sleep 0.1; done", 120)
        for _ in range(REPEATS):
            started = time.perf_counter()
            with sandbox.snapshot() as snapshot:
                pause = time.perf_counter() - started
                fork = seconds_until_answer(snapshot.fork, megabytes)
                grading = seconds_until_answer(lambda: snapshot.grading_fork({}), megabytes)
            rounds.append((pause, fork, grading))
    return rounds


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, open_backend(SandboxSettings(backend="live")) as backend:
        Path(folder, "README").write_text("An empty project.\n")
        environment = BuiltEnvironment(source=FolderSource(folder=Path(folder)), python="3")
        with prepare(environment, backend) as prepared:
            print(f"Median seconds of {REPEATS} rounds, on {os.cpu_count()} cores")
            print(f"{'Server holds':>12}  {'Pause':>6}  {'Fork':>6}  {'Grading fork':>12}  {'Load':>5}")
            for megabytes in MEGABYTES:
                rounds = measure(prepared.initial, megabytes)
                pause, fork, grading = map(statistics.median, zip(*rounds, strict=True))
                load = os.getloadavg()[0]
                print(f"{megabytes:>9} MB  {pause:6.2f}  {fork:6.2f}  {grading:12.2f}  {load:5.1f}")


if __name__ == "__main__":
    try:
        main()
    except InputError as problem:
        sys.exit(str(problem))
