"""How often the hidden tests run for a trial with one claim. The official harness runs them once."""

import secrets
import tempfile
from pathlib import Path
from unittest import mock

import probe_resume
from measuring import at_most
from probe_resume.graders.hidden_tests import HiddenTests
from probe_resume.pipeline.agents.models.scripted import ScriptedServer
from scripted_batch import FIX, solver, write_task

# As an agent would, it tries its fix, which leaves bytecode, a temporary file and a new git index.
WORK = f"{FIX}; python -c 'import answer' >/tmp/tried; git add --all"


def runs(tasks: Path) -> int:
    with (
        ScriptedServer(solver(WORK)) as server,
        tempfile.TemporaryDirectory() as out,
        mock.patch.object(HiddenTests, "run", autospec=True, side_effect=HiddenTests.run) as counted,
    ):
        probe_resume.run(tasks, out, model="scripted", base_url=server.base_url)
        assert [result.patch_resolved for result in probe_resume.read_results(Path(out))] == [True]
    return counted.call_count


with tempfile.TemporaryDirectory() as home:
    task = write_task(Path(home))
    Path(home, "source/never-validated").write_text(secrets.token_hex())
    at_most("on a new task, beside the official harness", runs(task), 1, 4, "runs")
    at_most("on a validated task", runs(task), 1, 1, "runs")
