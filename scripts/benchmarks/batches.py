"""How a batch scales, in width and in length, with a scripted model and a trivial test."""

import re
import tempfile
from pathlib import Path

from measuring import at_most
from probe_resume.pipeline.sandbox.backends import open_backend
from probe_resume.pipeline.sandbox.prepare import prepare
from probe_resume.pipeline.sandbox.settings import SandboxSettings
from probe_resume.pipeline.tasks.load import load_tasks
from scripted_batch import FIX, TEST, UNITTEST, batch, write_task

WIDTH = 64
WRONG_FIX = "echo VALUE = 2 >answer.py"
GRADINGS = 2  # of each trial: one for each claim


def test_cpu_seconds(tasks: Path, runs: int) -> float:
    with (
        open_backend(SandboxSettings(backend="local")) as backend,
        prepare(load_tasks(str(tasks))[0].task.environment, backend) as prepared,
        prepared.initial.fork() as sandbox,
    ):
        sandbox.shell.run(f"{FIX}; cat >test_answer.py <<'END'\n{TEST}END\n{UNITTEST}", 60)
        loop = f"TIMEFORMAT='%U %S'; time for n in $(seq {runs}); do {UNITTEST} 2>/dev/null; done"
        return sum(map(float, re.findall(r"[\d.]+", sandbox.shell.run(loop, 600).output)))


with tempfile.TemporaryDirectory() as home:
    task = write_task(Path(home))
    batch(task)  # builds and validates
    alone, wide = batch(task, 1, 1, 1, first=WRONG_FIX), batch(task, WIDTH, WIDTH, 1, first=WRONG_FIX)
    ideal = alone.seconds + test_cpu_seconds(task, WIDTH * GRADINGS)
    at_most(f"{WIDTH} trials at once, beside one and the tests' CPU time", wide.seconds, ideal, 1.3)
    at_most("their coordinator's memory, beside its limit", wide.peak_mb, 500, 1, "MB")
    short, long = batch(task, 500, 4), batch(task, 5000, 4)
    at_most("5,000 trials, beside 500", long.seconds, short.seconds, 11)
    at_most("their memory", long.peak_mb, short.peak_mb, 1.2, "MB")
