"""Whole runs with someone's own critic, strategy or prompts."""

import shutil
import sys
from pathlib import Path

import pytest

from probe_resume import InputError
from probe_resume.pipeline.agents.models.scripted import Say, ScriptedServer
from probe_resume.pipeline.agents.prompts import bundled_templates
from probe_resume.pipeline.runs.prompts import stored_prompts
from probe_resume.pipeline.study.command import study_run
from probe_resume.pipeline.study.options import StudyOptions
from support.shop_agents import repairing, rows

PARTS = """
from probe_resume import Verdict

class Mine:
    def __init__(self, job):
        self.job, self.rounds = job, 0

    def judge(self, candidate, initial):
        self.rounds += 1
        assert self.job.trajectory[-1].kind == "claim" and "bill" in self.job.statement
        bill = "python -c 'import shop; print(shop.bill(3, 5))'; rm shop.py"
        now, before = (shell.run(bill, 60).output.strip() for shell in (candidate, initial))
        return Verdict(accept=now == "15", feedback=f"Round {self.rounds}: {before} is now {now}.")

class Silent(Mine):
    def judge(self, candidate, initial):
        return True

def first_of_two(search):
    with search.initial.fork() as sandbox, search.open_actor(sandbox) as actor:
        first = search.claim(sandbox, actor.work(sandbox.shell, None))
        search.claim(sandbox, actor.work(sandbox.shell, "Look again."))
    search.submit(first)
    return "twice"
"""


@pytest.fixture
def parts(tmp_path, monkeypatch):
    (tmp_path / "parts.py").write_text(PARTS)
    monkeypatch.syspath_prepend(tmp_path)
    yield tmp_path / "parts.py"
    sys.modules.pop("parts", None)


def story(row):
    return [(claim["verdict"], claim["resolved"]) for claim in row["claims"]]


@pytest.mark.slow
def test_a_critic_judges_a_run_and_a_study_and_its_code_binds_the_run(run, out, server, parts):
    run(critic="parts:Mine")
    assert story(*rows(out)) == [("reject", False), ("accept", True)]
    assert "Round 1: 8 is now 8." in server.requests[2].messages[-1].text
    found = study_run(out, StudyOptions(critic=["parts:Mine"]))
    assert (found.errors, found.critics["parts:Mine"].accuracy.rate, len(server.requests)) == ({}, 1, 4)
    parts.write_text(PARTS + "# edited")
    with pytest.raises(InputError, match="the content of the critic"):
        run(critic="parts:Mine")


def test_a_critic_that_crashes_is_an_error(run, out, parts):
    assert run(critic="parts:Silent").outcomes == {"error": 1}
    assert "The critic crashed: TypeError: judge() must return a Verdict" in rows(out)[0]["detail"]


@pytest.mark.slow
def test_a_strategy_chooses_its_claim_and_its_code_binds_the_run(run, out, parts):
    run(strategy="parts:first_of_two", critic="none")
    [row] = rows(out)
    assert (row["stop"], row["outcome"]) == ("twice", "unresolved")
    assert story(row) == [("none", False), ("none", True)]
    parts.write_text(PARTS + "# edited")
    with pytest.raises(InputError, match="the content of the strategy"):
        run(strategy="parts:first_of_two", critic="none")


@pytest.mark.parametrize(
    ("option", "cause"),
    [
        ({"critic": "acts"}, r"Unknown critic 'acts'. Give act\+s0"),
        ({"critic": "parts:Absent"}, "Cannot import the critic"),
        ({"critic": "parts:Verdict"}, "no method judge"),
        ({"critic": "parts.py"}, "module:attribute"),
        ({"strategy": "resum"}, "Unknown strategy 'resum'"),
        ({"strategy": "parts:Mine"}, "must be a function"),
        ({"prompts": "absent"}, "no such folder"),
    ],
)
def test_what_cannot_work_is_refused_before_any_request(run, server, parts, option, cause):
    with pytest.raises(InputError, match=cause):
        run(**option)
    assert not server.requests


@pytest.mark.slow
def test_the_example_critic(run, out, monkeypatch):
    script = Say("```bash\npython -c 'import shop; assert shop.bill(3, 4) == 12'\n```")
    monkeypatch.syspath_prepend(Path(__file__).parents[2])
    with ScriptedServer(lambda request: repairing(request) if request.tools else script) as server:
        run(critic="examples.script_critic:ScriptCritic", base_url=server.base_url)
    [row] = rows(out)
    assert story(row) == [("reject", False), ("accept", True)]
    assert (row["claims"][0]["audit"], row["critic_usage"]["replies"]) == ("confirmed", 1)


@pytest.mark.slow
def test_a_run_keeps_its_prompts_and_goes_on_with_them(run, out, server, tmp_path):
    mine = tmp_path / "mine"
    mine.mkdir()
    (mine / "actor_system.jinja").write_text("Be brief.")
    run(prompts=mine, critic="none")
    assert stored_prompts(out) == {**bundled_templates(), "actor_system.jinja": "Be brief."}
    run(critic="none", trials=2)
    assert [request.messages[0].text for request in server.requests] == ["Be brief."] * 4
    (mine / "actor_system.jinja").write_text("Be thorough.")
    with pytest.raises(InputError, match="the content of the prompts"):
        run(prompts=mine, critic="none")
    assert stored_prompts(out)["actor_system.jinja"] == "Be brief."


@pytest.mark.slow
def test_a_run_that_has_lost_its_prompts_goes_on_once_they_are_back(run, out, tmp_path):
    (mine := tmp_path / "mine").mkdir()
    (mine / "actor_system.jinja").write_text("Be brief.")
    run(prompts=mine, critic="none")
    shutil.move(out / "prompts", tmp_path / "lost")
    with pytest.raises(InputError, match="holds no copy of them"):
        run(critic="none", trials=2)
    shutil.move(tmp_path / "lost", out / "prompts")
    assert run(critic="none", trials=2).outcomes.total() == 2


def test_someones_own_prompts_in_the_run_folder_are_not_replaced(run, out):
    (out / "prompts").mkdir(parents=True)
    (out / "prompts/nudge.jinja").write_text("Mine.")
    with pytest.raises(InputError, match="holds others"):
        run()
    assert stored_prompts(out) == {"nudge.jinja": "Mine."}
