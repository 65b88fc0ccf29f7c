"""What checkpoints add to a long trial. The model answers at once, which is the worst case for them."""

import tempfile
from pathlib import Path

from measuring import at_most, seconds
from probe_resume.pipeline.agents.checkpoints.interface import Checkpoints
from probe_resume.pipeline.agents.checkpoints.stored import StoredCheckpoints
from probe_resume.pipeline.agents.context import TrialContext
from probe_resume.pipeline.agents.meter import Meter
from probe_resume.pipeline.agents.models.metered import connect
from probe_resume.pipeline.agents.models.scripted import Call, ScriptedServer, in_order
from probe_resume.pipeline.agents.models.settings import ModelSettings
from probe_resume.pipeline.agents.settings import AgentSettings
from probe_resume.pipeline.agents.transcript import Transcript
from probe_resume.pipeline.runs.trial_folder import TrialFolder
from probe_resume.pipeline.sandbox.backends import open_backend
from probe_resume.pipeline.sandbox.interface import Snapshot
from probe_resume.pipeline.sandbox.prepare import prepare
from probe_resume.pipeline.sandbox.settings import SandboxSettings
from probe_resume.pipeline.strategies.solve import solve
from probe_resume.pipeline.tasks.load import load_tasks

TURNS = 300


def trial(initial: Snapshot, turns: int, keeps: bool) -> tuple[float, float]:
    """Its seconds, and its checkpoint's MB. Each turn writes a new file, and prints 1 kB."""
    work = [Call("bash", {"command": f"head -c 750 /dev/urandom | base64 | tee {n}"}) for n in range(turns)]
    script = in_order(*work, Call("submit", {"summary": "Done."}))
    with ScriptedServer(script, keep_requests=False) as server, tempfile.TemporaryDirectory() as place:
        model, folder = ModelSettings(name="scripted", base_url=server.base_url), TrialFolder(Path(place))
        settings = AgentSettings(actor_model=model, critic_model=model, critic="none")
        models, meter = {"actor": connect(model)}, Meter(3000)
        transcript = Transcript(folder.transcript, meter)
        checkpoints = StoredCheckpoints(folder.checkpoint, meter, transcript) if keeps else Checkpoints()
        context = TrialContext("", initial.workdir, settings, models, meter, transcript, (), checkpoints)
        took = seconds(lambda: solve(context, initial).close())
        assert meter.usage["actor"].replies == turns + 1
        return took, (folder.checkpoint.length() + folder.states.size(folder.states.names())) / 2**20


with (
    open_backend(SandboxSettings(backend="local")) as backend,
    prepare(load_tasks("starter")[0].task.environment, backend) as prepared,
):
    _, short = trial(prepared.initial, TURNS // 3, keeps=True)
    pairs = [[trial(prepared.initial, TURNS, keeps) for keeps in (True, False)] for _ in range(5)]
    kept, bare = sorted(pairs, key=lambda pair: pair[0][0] / pair[1][0])[len(pairs) // 2]
    at_most(f"a trial of {TURNS} turns, beside one with no checkpoints", kept[0], bare[0], 1.15)
    at_most(f"its checkpoint, beside that of {TURNS // 3} turns", kept[1], short, 3.3, "MB")
