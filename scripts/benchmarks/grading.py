"""The whole `grade` process beside the bare test commands. Usage: grading.py TASKS"""

import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from statistics import median

from measuring import COMMAND, SIX_TASKS, at_most, process, seconds
from probe_resume import read_results
from probe_resume.pipeline.sandbox.backends import open_backend
from probe_resume.pipeline.sandbox.prepare import prepare
from probe_resume.pipeline.sandbox.settings import SandboxSettings
from probe_resume.pipeline.tasks.load import load_tasks
from probe_resume.pipeline.tasks.selection import TaskOptions

ROUNDS = 7


def graded(tasks: str) -> float:
    flags = ["--predictions=gold", "--no-validate", "--workers=1", *(f"--only={name}" for name in SIX_TASKS)]
    with tempfile.TemporaryDirectory() as out:
        took = process(*COMMAND, "grade", tasks, *flags, "--out", out).seconds
        assert [result.outcome for result in read_results(Path(out))] == ["resolved"] * len(SIX_TASKS)
    return took


def main(tasks: str) -> None:
    with ExitStack() as held:
        # "Bare" still has no network: the command alone, in a shell that is already running.
        backend, bare = held.enter_context(open_backend(SandboxSettings(backend="local"))), []
        for loaded in load_tasks(tasks, TaskOptions(only=SIX_TASKS)):
            prepared, key = held.enter_context(prepare(loaded.task.environment, backend)), loaded.key
            grader = key.grader(prepared.base, prepared.initial, 600)
            files = {
                **grader.key_files(key.reference_patch, "fix"),
                **grader.key_files(key.test_patch, "tests"),
            }
            bare.append((held.enter_context(prepared.initial.fork(files)).shell, key.test_command))

        def run_bare() -> None:
            for shell, command in bare:
                assert "pass" in (log := shell.run(command, 600).output) or "OK" in log

        rounds = [(graded(tasks), seconds(run_bare)) for _ in range(1 + ROUNDS)][1:]  # the first warms both
    at_most("grade, beside the bare tests", *map(median, zip(*rounds, strict=True)), 1.25)


main(sys.argv[1])
