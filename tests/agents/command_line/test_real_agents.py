"""Real packages against a scripted server. That proves the mechanics, and measures no agent."""

import json
import os
import re
from pathlib import Path

import pytest

from probe_resume.pipeline.agents.models.scripted import Call, Say, ScriptedServer, in_order
from support.arms import ACCEPT, bash, reject, text_of

SUBMIT = bash("echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT")


def changed_in_repository(claim):
    return {path for path in claim.state.changes() if path.startswith("/testbed/")}


@pytest.mark.parametrize("api", ["chat", "responses"])
def test_mini_swe_agent_resumes_its_conversation(play, api):
    look = "python -c 'import minisweagent'; env | grep -c 'MSWEA\\|OPENAI'"
    actor = [bash(f"echo wrong >answer.txt; {look}"), SUBMIT, bash("echo right >answer.txt"), SUBMIT]
    played = play("mini-swe-agent", actor, [reject("Nope."), ACCEPT], api=api)
    assert played.answers() == ["wrong", "right"]
    assert "No module named" in played.outputs("actor")[0] and '\\n0\\n"' in played.outputs("actor")[0]
    assert changed_in_repository(played.episode.claims[-1]) == {"/testbed/answer.txt"}

    before, after = played.actor[1].messages, played.actor[2].messages
    assert after[: len(before)] == before
    submit, answer, feedback = after[len(before) :]
    assert answer.call_id == submit.calls[0].id and "Nope." in feedback.text


def test_mini_swe_agent_repairs_a_real_task_after_a_rejection(cli, shared_data, tmp_path):
    def edit(old, new):
        return bash(f"sed -i 's/{old}/{new}/' src/marshmallow/fields.py")

    # This ends the crash, but a nested field then ignores its schema's format.
    hasty = edit(
        "schema.opts, self.SCHEMA_OPTS_VAR_NAME", 'getattr(schema, "opts", 0), self.SCHEMA_OPTS_VAR_NAME, 0'
    )
    right = edit('getattr(schema, "opts", 0)', "self.root.opts")
    probe = """python - <<'END'
from marshmallow import Schema, fields
class Log(Schema):
    times = fields.List(fields.DateTime())
    class Meta:
        datetimeformat = "%Y"
print("format:", Log().fields["times"].inner.format)
END"""
    actor = in_order(hasty, SUBMIT, right, SUBMIT)

    def script(request):
        if "verdict" not in request.tools:
            return actor(request)
        last = request.messages[-1]
        if last.role != "tool":
            return bash(probe, "candidate")
        return ACCEPT if "format: %Y" in last.text else reject("A nested field ignores datetimeformat.")

    with ScriptedServer(script) as server:
        done = cli(
            *("run", shared_data / "real_tasks/tasks.jsonl", "--only", "marshmallow-code__marshmallow-1359"),
            *("--agent", "mini-swe-agent", "--model", "scripted", "--base-url", server.base_url),
            *("--price", "1,1", "--backend", "local", "--no-validate", "--out", tmp_path / "run"),
        )
    assert done.returncode == 0, done.stderr
    result = json.loads((tmp_path / "run/results.jsonl").read_text())
    claims = [(claim["verdict"], claim["resolved"]) for claim in result["claims"]]
    assert (result["outcome"], claims) == ("resolved", [("reject", False), ("accept", True)])
    assert result["actor_usage"]["replies"] == 4
    patch = (tmp_path / "run" / result["folder"] / "claim-2.patch").read_text()
    assert re.findall(r"^diff --git a/(\S+)", patch, re.MULTILINE) == ["src/marshmallow/fields.py"]


def test_codex_as_the_manual_has_it(play, tmp_path):
    if not (installed := os.environ.get("PROBE_RESUME_TEST_CODEX")):
        pytest.skip("PROBE_RESUME_TEST_CODEX does not name a folder where npm installed @openai/codex")
    manual = (Path(__file__).parents[3] / "docs/command-line-agents.md").read_text()
    [recipe] = [block for block in re.findall(r"```toml\n(.*?)```", manual, re.DOTALL) if "CODEX" in block]
    (tmp_path / "codex.toml").write_text(recipe)
    (tmp_path / "node_modules").symlink_to(Path(installed, "node_modules"))
    actor = [
        *(Call("exec_command", {"cmd": "echo wrong >answer.txt; which python"}), Say("Done.")),
        *(Call("exec_command", {"cmd": "echo right >answer.txt"}), Say("Mended.")),
    ]
    played = play(str(tmp_path / "codex.toml"), actor, [reject("Nope."), ACCEPT], api="responses")
    assert played.answers() == ["wrong", "right"]
    assert played.outputs("actor")[0].endswith("/opt/venv/bin/python")
    assert "Done." in text_of(played.actor[2]) and "Nope." in text_of(played.actor[2])
    assert changed_in_repository(played.episode.claims[-1]) == {"/testbed/answer.txt"}
