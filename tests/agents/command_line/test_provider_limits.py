"""A limit that is the provider's, and not the model's, costs no kind of agent its score."""

import json

import pytest

from probe_resume.pipeline.agents.models.scripted import Delay, Raw, Say, api_error
from probe_resume.pipeline.core.errors import HarnessFault
from support.arms import SUBMIT, bash

TURNS = 6
UNKNOWN = api_error(400, "strange", "Zu lang.")
PROXY = Raw(413, "<html>413 Request Entity Too Large</html>")
PER_MINUTE = api_error(429, "rate_limit_exceeded", "Request too large for m on tokens per min (TPM).")

# Neither of these knows how to shorten its conversation.
IN_PYTHON = """
class Agent:
    def __init__(self, job):
        self.job = job

    def work(self, shell, feedback):
        messages = [{"role": "user", "text": self.job.statement}]
        while (said := self.job.ask(messages)).text != "Done.":
            messages += [said, {"role": "user", "text": "x" * 5000}]
        return "Done."
"""
FROM_A_SHELL = """
messages = [{"role": "user", "content": text}]
while True:
    status, body = call("/chat/completions", {"messages": messages})
    if status != 200 or "Done." in body:
        break
    messages += [json.loads(body)["choices"][0]["message"], {"role": "user", "content": "x" * 5000}]
"""


@pytest.fixture(params=["built-in", "python", "command-line"])
def run(request, play, python_agent, tmp_path, monkeypatch):
    """run(fault, strikes): a trial whose conversation grows by 5,000 characters a turn."""
    agent, steps = None, [bash("printf %05000d 0")] * TURNS + [SUBMIT]
    if request.param != "built-in":
        steps = [Say("Go on.")] * TURNS + [Say("Done.")]
        (tmp_path / "grows.py").write_text(IN_PYTHON)
        monkeypatch.syspath_prepend(tmp_path)
        agent = "grows:Agent" if request.param == "python" else python_agent(FROM_A_SHELL)

    def start(fault, strikes):
        left = list(steps)
        return play(agent, lambda asked: fault if strikes(asked, len(steps) - len(left)) else left.pop(0))

    return start


@pytest.mark.parametrize("fault", [UNKNOWN, PROXY, PER_MINUTE], ids=["unknown", "proxy", "per minute"])
def test_a_request_that_is_too_large_is_shortened(run, fault):
    played = run(fault, lambda asked, _: len(json.dumps(asked.body["messages"])) > 22_000)
    assert played.result.stop == "claimed" and TURNS + 1 < len(played.actor) <= TURNS + 3


@pytest.mark.parametrize(("fault", "turn", "requests"), [(UNKNOWN, 0, 1), (UNKNOWN, 3, 2), (PROXY, 3, None)])
def test_what_shortening_does_not_cure_is_an_error(run, fault, turn, requests):
    refused = []
    with pytest.raises(HarnessFault, match=f"HTTP {fault.status}"):
        run(fault, lambda asked, done: done == turn and not refused.append(asked))
    assert requests in (None, len(refused))


@pytest.mark.slow
def test_an_agent_that_gives_up_on_a_slow_provider_is_not_scored(play, python_agent):
    agent = python_agent("""
import socket
ask()
socket.setdefaulttimeout(0.2)
ask()
""")
    with pytest.raises(HarnessFault, match="gave up waiting"):
        play(agent, [Say("First."), Delay(3, Say("Late."))])
