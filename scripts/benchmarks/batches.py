"""How a batch scales, in width and in length, with a scripted model and a trivial test."""

import json
import re
import tempfile
from pathlib import Path

from measuring import COMMAND, Finished, at_most, process
from probe_resume import read_results
from probe_resume.pipeline.agents.models.scripted import Call, Delay, Request, ScriptedServer, Step
from probe_resume.pipeline.sandbox.backends import open_backend
from probe_resume.pipeline.sandbox.prepare import prepare
from probe_resume.pipeline.sandbox.settings import SandboxSettings
from probe_resume.pipeline.tasks.load import load_tasks

TEST = "import unittest, answer\nclass T(unittest.TestCase):\n def test_it(self): assert answer.VALUE == 1\n"
TEST_COMMAND = "python -m unittest -v test_answer"
FIX = "echo VALUE = 1 >answer.py"
WIDTH = 64
GRADINGS = 3  # of each trial: two claims, and the submitted patch alone


def write_task(folder: Path) -> Path:
    (folder / "source").mkdir()
    (folder / "source/answer.py").write_text("VALUE = 0\n")
    added = "".join(f"+{line}" for line in TEST.splitlines(keepends=True))
    row = {
        "instance_id": "trivial",
        "problem_statement": "Make VALUE 1.",
        "patch": "--- a/answer.py\n+++ b/answer.py\n@@ -1 +1 @@\n-VALUE = 0\n+VALUE = 1\n",
        "test_patch": f"--- /dev/null\n+++ b/test_answer.py\n@@ -0,0 +1,3 @@\n{added}",
        "FAIL_TO_PASS": ["test_it (test_answer.T)"],
        "PASS_TO_PASS": [],
        "environment": {"source": {"folder": "source"}, "python": "3", "test_command": TEST_COMMAND},
    }
    (folder / "tasks.jsonl").write_text(json.dumps(row))
    return folder / "tasks.jsonl"


def reply(request: Request, errs: bool) -> Step:
    """Four replies to a round: a command, a claim, a probe and a verdict. `errs` makes two rounds."""
    turn = sum(message.role == "assistant" for message in request.messages)
    if "verdict" not in request.tools:
        command = {"command": FIX if turn or not errs else "echo VALUE = 2 >answer.py"}
        return Call("submit", {"summary": "Done."}) if turn % 2 else Call("bash", command)
    if not turn:
        return Call("bash", {"command": "cat answer.py", "fork": "candidate"})
    met = "VALUE = 1" in request.messages[-1].text
    found = [{"requirement": "VALUE is 1", "met": met, "evidence": "cat answer.py"}]
    return Call("verdict", {"accept": met, "requirements": found, "feedback": "VALUE must be 1."})


def batch(tasks: Path, trials: int, workers: int, reply_seconds: float = 0, errs: bool = False) -> Finished:
    with (
        ScriptedServer(
            lambda request: Delay(reply_seconds, reply(request, errs)), keep_requests=False
        ) as server,
        tempfile.TemporaryDirectory() as out,
    ):
        flags = [
            f"--trials={trials}",
            f"--workers={workers}",
            f"--base-url={server.base_url}",
            f"--out={out}",
        ]
        finished = process(*COMMAND, "run", tasks, "--model=scripted", *flags)
        assert [result.outcome for result in read_results(Path(out))] == ["resolved"] * trials
    return finished


def test_cpu_seconds(tasks: Path, runs: int) -> float:
    with (
        open_backend(SandboxSettings(backend="local")) as backend,
        prepare(load_tasks(str(tasks))[0].task.environment, backend) as prepared,
        prepared.initial.fork() as sandbox,
    ):
        sandbox.shell.run(f"{FIX}; cat >test_answer.py <<'END'\n{TEST}END\n{TEST_COMMAND}", 60)
        loop = f"TIMEFORMAT='%U %S'; time for n in $(seq {runs}); do {TEST_COMMAND} 2>/dev/null; done"
        return sum(map(float, re.findall(r"[\d.]+", sandbox.shell.run(loop, 600).output)))


with tempfile.TemporaryDirectory() as home:
    task = write_task(Path(home))
    batch(task, 1, 1)  # builds and validates
    alone, wide = batch(task, 1, 1, 1, errs=True), batch(task, WIDTH, WIDTH, 1, errs=True)
    ideal = alone.seconds + test_cpu_seconds(task, WIDTH * GRADINGS)
    at_most(f"{WIDTH} trials at once, beside one and the tests' CPU time", wide.seconds, ideal, 1.3)
    at_most("their coordinator's memory, beside its limit", wide.peak_mb, 500, 1, "MB")
    short, long = batch(task, 500, 4), batch(task, 5000, 4)
    at_most("5,000 trials, beside 500", long.seconds, short.seconds, 11)
    at_most("their memory", long.peak_mb, short.peak_mb, 1.2, "MB")
