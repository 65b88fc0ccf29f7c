"""A round of `open_task`, as reinforcement learning makes them, beside the task's test alone."""

import resource
import tempfile
from pathlib import Path
from statistics import median

import probe_resume
from measuring import at_most, seconds
from scripted_batch import FIX, TEST, write_task

ROUNDS = 1000
PAIRS = 50


def one_round(task: probe_resume.OpenTask) -> None:
    with task.initial.fork() as sandbox:
        sandbox.shell.run(FIX, 60)
        with sandbox.snapshot() as state:
            assert task.grade(state).resolved


def peak_mb() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def beside_the_test(task: probe_resume.OpenTask, runner: str) -> None:
    with task.initial.fork() as bare:
        bare.shell.run(f"{FIX}; cat >test_answer.py <<'END'\n{TEST}END", 60)

        def test_alone() -> None:
            assert bare.shell.run(f"python -m {runner} test_answer.py", 60).exit_code == 0

        pairs = [(seconds(lambda: one_round(task)), seconds(test_alone)) for _ in range(PAIRS)]
    ours, alone = (1000 * median(times) for times in zip(*pairs, strict=True))
    at_most(f"a round, beside its test under {runner}", ours, alone, 1.5, "ms")


with tempfile.TemporaryDirectory() as home:
    with probe_resume.open_task(write_task(Path(home)), "trivial") as opened:
        beside_the_test(opened, "unittest")
        early = peak_mb()
        for _ in range(ROUNDS - PAIRS):
            one_round(opened)
        at_most(f"memory after {ROUNDS:,} rounds, beside {PAIRS}", peak_mb(), early, 1.05, "MB")
    with probe_resume.open_task(write_task(Path(home), with_pytest=True), "trivial") as opened:
        beside_the_test(opened, "pytest")
