import pytest

from probe_resume.pipeline.agents.checkpoints.interface import GoBack
from probe_resume.pipeline.agents.meter import Meter
from probe_resume.pipeline.agents.models.scripted import Call, Say, in_order
from probe_resume.pipeline.core.errors import CapReached
from support.arms import ACCEPT, bash, output_in, reject, text_of
from support.interrupted import Allowance, with_pauses
from support.shop_agents import turn

NOISE = "head -c 9 /dev/urandom | base64"
# Keeps its conversation in a file, as agents with sessions do.
SESSIONS = """
session = "/opt/probe-resume-agent/notes/session.json"
messages = json.load(open(session)) if os.path.exists(session) else []
messages.append({"role": "user", "content": text})
while True:
    json.dump(messages, open(session, "w"))
    said = json.loads(call("/chat/completions", {"messages": messages})[1])["choices"][0]["message"]
    messages.append(said)
    if not said.get("tool_calls"):
        break
    [asked] = said["tool_calls"]
    output = subprocess.getoutput(json.loads(asked["function"]["arguments"])["command"])
    messages.append({"role": "tool", "tool_call_id": asked["id"], "content": output})
json.dump(messages, open(session, "w"))
"""


@pytest.mark.slow
def test_an_agent_with_a_session_pays_for_no_reply_twice(play, python_agent, tmp_path):
    def actor(request):
        first = bash(f"{NOISE} | tee answer.txt; sleep 777 >/dev/null 2>&1 &")
        return [first, bash("cat answer.txt"), Say("Done."), Say("Done now.")][turn(request)]

    def critic(request):
        return ACCEPT if "Done now." in text_of(request) else reject()

    played, billed = with_pauses(play, tmp_path / "checkpoint", python_agent(SESSIONS), actor, critic)
    assert (played.verdicts, billed) == (["reject", "accept"], 6)
    assert played.answers() == played.outputs("actor")
    told = [event.text for event in played.events if event.kind == "prompt" and "interrupted" in event.text]
    assert "- sleep 777" in told[0]
    assert "relay" not in told[0]
    for claim in played.result.claims:
        assert output_in(claim.state, "ls /opt/probe-resume-agent") == "notes"


@pytest.mark.slow
def test_an_agent_that_cannot_resume_repeats_the_round_and_is_not_scored_half_done(
    play, python_agent, tmp_path
):
    agent = python_agent("'interrupted' in text or [ask(), os.system('echo x >>answer.txt'), ask()]")
    scripts, folder = (agent, lambda _: Say("Fine.")), tmp_path / "checkpoint"
    with pytest.raises(CapReached):
        play(*scripts, meter=Meter(600, account=Allowance(1)), checkpoint=folder)
    with pytest.raises(GoBack):
        play(*scripts, checkpoint=folder)
    played = play(*scripts, checkpoint=folder)
    assert (played.answers(), len(played.actor)) == (["x"], 2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("agent", "api", "tool", "parameter"),
    [
        ("mini-swe-agent", "chat", "bash", "command"),
        pytest.param("claude-code", "messages", "Bash", "command", marks=pytest.mark.needs("npm")),
        pytest.param("codex", "responses", "exec_command", "cmd", marks=pytest.mark.needs("npm")),
    ],
)
def test_a_preset_keeps_its_conversation_through_a_pause(play, tmp_path, agent, api, tool, parameter):
    claim = bash("echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT") if agent == "mini-swe-agent" else Say("Done.")
    commands = (Call(tool, {parameter: each}) for each in ("echo first", f"{NOISE} | tee answer.txt"))
    played, billed = with_pauses(
        play, tmp_path / "checkpoint", agent, in_order(*commands, claim), every=2, api=api
    )
    [last], [token] = played.actor, played.answers()
    assert (played.result.stop, billed) == ("claimed", 3)
    assert "first" in text_of(last)
    assert token in text_of(last)
    assert token in played.outputs("actor")[1]
